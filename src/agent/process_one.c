/*
 * Many images count on their command being process 1: they log to /proc/1/fd/1, or it is an init such as s6. Such a
 * command gets a PID namespace, and a mount namespace for the /proc that goes with it. Commands that start while it
 * runs join both, so that they can use its pid files. They end when it does.
 */
#include <sched.h>
#include <sys/mount.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

uint64_t process_one_begin(struct process_one *one, bool is_wanted, const struct shared *shared)
{
	one->is_wanted = is_wanted;
	one->fd = is_wanted || !shared->process_one ? -1 : pidfd_open(shared->process_one, 0);
	if (one->fd >= 0 && (!getcwd(one->workdir, sizeof(one->workdir)) || setns(one->fd, CLONE_NEWPID) < 0))
		fd_close(&one->fd);
	return is_wanted ? CLONE_NEWPID | CLONE_NEWNS : 0;
}

bool process_one_enter(const struct process_one *one)
{
	if (one->is_wanted)
		return !mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
	return one->fd < 0 || (!setns(one->fd, CLONE_NEWNS) && !chdir(one->workdir));
}

void process_one_end(struct process_one *one, pid_t child, struct shared *shared)
{
	AUTO_CLOSE int init = one->fd < 0 ? -1 : pidfd_open(1, 0);

	if (init >= 0)
		setns(init, CLONE_NEWPID);
	if (one->is_wanted && child > 0)
		shared->process_one = child;
	fd_close(&one->fd);
}
