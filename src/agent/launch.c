/* Making a command's process: its streams, cgroup, session and user. */
#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <pty.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

struct child {
	const struct command *command;
	struct process_one one;
	int fds[STREAM_COUNT]; /* its ends */
	int error;             /* set by the child, which shares our memory until it executes */
};

static bool open_pipes(int *theirs, int *ours)
{
	for (int i = 0; i < STREAM_COUNT; i++) {
		int ends[2];

		if (pipe2(ends, O_CLOEXEC) < 0)
			return false;
		ours[i] = ends[i == STDIN_FILENO];
		theirs[i] = ends[i != STDIN_FILENO];
	}
	return true;
}

static bool open_terminal(const struct winsize *size, int *theirs, int *ours)
{
	AUTO_CLOSE int master = -1;
	AUTO_CLOSE int slave = -1;

	if (openpty(&master, &slave, NULL, NULL, size) < 0)
		return false;
	for (int i = 0; i < STREAM_COUNT; i++) {
		ours[i] = i == STDERR_FILENO ? -1 : fcntl(master, F_DUPFD_CLOEXEC, 0);
		theirs[i] = fcntl(slave, F_DUPFD_CLOEXEC, 0);
	}
	return theirs[STDERR_FILENO] >= 0;
}

static bool open_nothing(int *theirs, int *ours)
{
	for (int i = 0; i < STREAM_COUNT; i++) {
		ours[i] = -1;
		theirs[i] = open("/dev/null", O_RDWR | O_CLOEXEC);
	}
	return theirs[STDERR_FILENO] >= 0;
}

bool launch_streams(const struct command *command, uid_t uid, int *theirs, int *ours)
{
	if (command->mode == START_BACKGROUND)
		return open_nothing(theirs, ours);
	if (!(command->mode == START_TERMINAL ? open_terminal(&command->size, theirs, ours) : open_pipes(theirs, ours)))
		return false;
	for (int i = 0; i < STREAM_COUNT; i++) {
		fcntl(ours[i], F_SETFL, O_NONBLOCK);
		/* So that the user can open /dev/stdout. */
		if (uid && fchown(theirs[i], uid, (gid_t)-1) < 0)
			return false;
	}
	return true;
}

static void become_command(struct child *child)
{
	const struct settings *settings = child->command->settings;
	const struct user *user = &settings->user;

	knob_set_oom_score("0");
	signal(SIGPIPE, SIG_DFL);
	setsid();
	for (int i = 0; i < STREAM_COUNT; i++)
		dup2(child->fds[i], i);
	if (child->command->mode == START_TERMINAL)
		ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	if (process_one_enter(&child->one) && !setgroups(user->group_count, user->groups) && !setgid(user->id.gid) &&
	    !setuid(user->id.uid))
		execvp(settings->arguments.items[0], settings->arguments.items);
	child->error = errno;
	_exit(VMM_STATUS_CANNOT_EXECUTE);
}

/* Moving a process into a cgroup waits for an RCU grace period, so the child is born there. That takes clone3, which
 * the C library does not wrap. Returns the pid or a negative errno. */
static long clone_into_cgroup(struct child *child, uint64_t flags)
{
	static _Alignas(16) char stack[4 * MIB]; /* execvp copies a script's arguments onto it */
	int cgroup = cgroup_directory();
	struct clone_args arguments = {
		.flags = flags | CLONE_VM | CLONE_VFORK | (cgroup < 0 ? 0 : CLONE_INTO_CGROUP),
		.exit_signal = SIGCHLD,
		.stack = (uintptr_t)stack,
		.stack_size = sizeof(stack),
		.cgroup = (uint32_t)(cgroup < 0 ? 0 : cgroup),
	};
	long result = SYS_clone3;

	__asm__ volatile("syscall; test %%rax, %%rax; jnz 1f; mov %%rdx, %%rdi; call *%%rbx; 1:"
			 : "+a"(result)
			 : "D"(&arguments), "S"(sizeof(arguments)), "d"(child), "b"(become_command)
			 : "rcx", "r11", "memory", "cc");
	return result;
}

int launch(const struct command *command, int *fds, uint16_t *status, struct vmm_error *error)
{
	const char *program = command->settings->arguments.items[0];
	struct child child = { .command = command };
	uint64_t flags;
	int pid;

	signal(SIGCHLD, SIG_DFL);
	if (!launch_streams(command, command->settings->user.id.uid, child.fds, fds))
		return error_errno(error, "the guest cannot open the command's streams");
	flags = process_one_begin(&child.one, command->settings->is_process_one, command->shared);
	pid = (int)clone_into_cgroup(&child, flags);
	process_one_end(&child.one, pid, command->shared);
	if (pid < 0)
		return error_set(error, -pid, "the guest cannot start a process: %s", error_text(-pid));
	for (int i = 0; i < STREAM_COUNT; i++)
		close(child.fds[i]);
	if (!child.error)
		return pid;
	waitpid(pid, NULL, 0);
	*status = child.error == ENOENT ? VMM_STATUS_NOT_FOUND : VMM_STATUS_CANNOT_EXECUTE;
	if (child.error == ENOENT && !strchr(program, '/'))
		return error_set(error, ENOEXEC, "%s: command not found in the guest", program);
	return error_set(error, ENOEXEC, "%s: %s", program, error_text(child.error));
}
