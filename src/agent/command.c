#include <fcntl.h>
#include <grp.h>
#include <pty.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

struct launch {
	const struct command *command;
	int fds[STREAM_COUNT]; /* the command's ends */
	int error;             /* set by the child, which shares our memory until it executes */
};

/* A session is a process, and runs one command. */
static struct stream streams[STREAM_COUNT];
static int lingering[STREAM_COUNT] = { -1, -1, -1 };

static bool open_pipes(struct launch *launch)
{
	for (int i = 0; i < STREAM_COUNT; i++) {
		int ends[2];

		if (pipe2(ends, O_CLOEXEC) < 0)
			return false;
		streams[i].fd = ends[i == STDIN_FILENO];
		launch->fds[i] = ends[i != STDIN_FILENO];
	}
	return true;
}

static bool open_terminal(struct launch *launch)
{
	int master, slave;

	if (openpty(&master, &slave, NULL, NULL, &launch->command->size) < 0)
		return false;
	for (int i = 0; i < STREAM_COUNT; i++) {
		streams[i].fd = i == STDERR_FILENO ? -1 : fcntl(master, F_DUPFD_CLOEXEC, 0);
		launch->fds[i] = fcntl(slave, F_DUPFD_CLOEXEC, 0);
	}
	/* The master stays open: closing it would hang up. */
	return !close(slave) && !fcntl(master, F_SETFD, FD_CLOEXEC);
}

static bool open_nothing(struct launch *launch)
{
	for (int i = 0; i < STREAM_COUNT; i++) {
		streams[i].fd = -1;
		launch->fds[i] = open("/dev/null", O_RDWR | O_CLOEXEC);
	}
	return launch->fds[STDERR_FILENO] >= 0;
}

static bool open_streams(struct launch *launch)
{
	const struct user *user = &launch->command->user;

	streams[STDIN_FILENO].is_sink = true;
	if (launch->command->mode == START_BACKGROUND)
		return open_nothing(launch);
	if (!(launch->command->mode == START_TERMINAL ? open_terminal : open_pipes)(launch))
		return false;
	for (int i = 0; i < STREAM_COUNT; i++) {
		fcntl(streams[i].fd, F_SETFL, O_NONBLOCK);
		/* So that the user can open /dev/stdout. */
		if (user->uid && fchown(launch->fds[i], user->uid, (gid_t)-1) < 0)
			return false;
	}
	return true;
}

static int become_command(void *argument)
{
	struct launch *launch = argument;
	const struct command *command = launch->command;
	int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

	(void)!write(score, "0", 1);
	signal(SIGPIPE, SIG_DFL);
	setsid();
	for (int i = 0; i < STREAM_COUNT; i++)
		dup2(launch->fds[i], i);
	if (command->mode == START_TERMINAL)
		ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	if (!setgroups(command->user.group_count, command->user.groups) && !setgid(command->user.gid) &&
	    !setuid(command->user.uid))
		execvp(command->argv[0], command->argv);
	launch->error = errno;
	return RUN_CANNOT_EXECUTE;
}

/* Returns the pid, once the command has replaced the child. */
static int launch_command(const struct command *command, uint16_t *status, struct vmm_error *error)
{
	static _Alignas(16) char stack[4 * MIB]; /* execvp copies a script's arguments onto it */
	struct launch launch = { .command = command };
	pid_t pid;

	signal(SIGCHLD, SIG_DFL);
	if (!open_streams(&launch))
		return error_errno(error, "the guest cannot open the command's streams");
	pid = clone(become_command, stack + sizeof(stack), CLONE_VM | CLONE_VFORK | SIGCHLD, &launch);
	if (pid < 0)
		return error_errno(error, "the guest cannot start a process");
	for (int i = 0; i < STREAM_COUNT; i++)
		close(launch.fds[i]);
	if (!launch.error)
		return pid;
	waitpid(pid, NULL, 0);
	*status = launch.error == ENOENT ? RUN_NOT_FOUND : RUN_CANNOT_EXECUTE;
	if (launch.error == ENOENT && !strchr(command->argv[0], '/'))
		return error_set(error, ENOEXEC, "%s: command not found in the guest", command->argv[0]);
	return error_set(error, ENOEXEC, "%s: %s", command->argv[0], error_text(launch.error));
}

static int obey(struct channel *channel, pid_t pid, int terminal)
{
	struct frame frame;
	struct winsize size;
	int result;

	while ((result = streams_next(streams, channel, &frame)) > 0) {
		if (frame.type == FRAME_SIGNAL)
			killpg(pid, frame.value);
		else if (frame.type == FRAME_RESIZE && frame_copy(&frame, &size, sizeof(size)))
			ioctl(terminal, TIOCSWINSZ, &size);
		else
			return -EPROTO;
	}
	return result;
}

/* Children that the command leaves behind are not waited for, but what has been written so far is sent. */
static uint16_t reap(pid_t pid)
{
	int status = 0;

	waitpid(pid, &status, 0);
	fd_close(&streams[STDIN_FILENO].fd);
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++) {
		lingering[i] = dup(streams[i].fd);
		stream_drain(&streams[i]);
	}
	return (uint16_t)(WIFSIGNALED(status) ? RUN_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status));
}

/* A terminal has no end of file but the key for it, which the second time ends a line that was left open. */
static void type_end_of_file(int terminal, bool *typed)
{
	if (!*typed && streams[STDIN_FILENO].ending && streams[STDIN_FILENO].fd < 0)
		*typed = write(terminal, "\4\4", 2) > 0;
}

static int relay(const struct command *command, struct channel *channel, pid_t pid)
{
	AUTO_CLOSE int terminal = command->mode == START_TERMINAL ? dup(streams[STDOUT_FILENO].fd) : -1;
	struct pollfd process = { .fd = pidfd_open(pid, 0), .events = POLLIN };
	int result = process.fd < 0 ? -error_number() : obey(channel, pid, terminal);
	bool typed = terminal < 0;
	uint16_t status = RUN_FAILED;

	while (!result && (process.fd >= 0 || streams[STDOUT_FILENO].fd >= 0 || streams[STDERR_FILENO].fd >= 0)) {
		result = streams_serve(streams, channel, &process) ?: obey(channel, pid, terminal);
		type_end_of_file(terminal, &typed);
		if (process.revents) {
			status = reap(pid);
			fd_close(&process.fd);
		}
	}
	if (result < 0)
		killpg(pid, SIGKILL);
	return result ?: channel_send(channel, FRAME_EXIT, status, NULL, 0);
}

int command_run(const struct command *command, struct channel *channel, uint16_t *status, struct vmm_error *error)
{
	int pid = launch_command(command, status, error);

	if (pid < 0)
		return pid;
	return command->mode == START_BACKGROUND ? channel_send(channel, FRAME_EXIT, 0, NULL, 0)
						 : relay(command, channel, pid);
}

void command_linger(void)
{
	struct pollfd fds[] = { { lingering[STDOUT_FILENO], POLLIN, 0 }, { lingering[STDERR_FILENO], POLLIN, 0 } };
	char dropped[4 * KIB];

	while ((fds[0].fd >= 0 || fds[1].fd >= 0) && poll(fds, ARRAY_SIZE(fds), -1) > 0)
		for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
			if (fds[i].revents && read(fds[i].fd, dropped, sizeof(dropped)) <= 0)
				fd_close(&fds[i].fd);
}
