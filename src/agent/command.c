/* A command from its start to its exit: streams, signals and the status. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

struct running {
	struct channel *channel;
	struct lineage *lineage;
	bool is_contained;
	pid_t pid;
	pid_t signalled; /* as kill takes it: a container's command alone, or any other's process group */
	int terminal;    /* or -1 */
	bool typed_end;
	bool is_terminated;
	uint16_t status;
};

/* A session is a process, and runs one command at a time. */
static struct stream streams[STREAM_COUNT];
static int lingering[STREAM_COUNT] = { -1, -1, -1 };

static int obey(struct running *running)
{
	struct frame frame;
	struct winsize size;
	int result;

	while ((result = streams_next(streams, running->channel, &frame)) > 0) {
		running->is_terminated |= frame.type == FRAME_TERMINATE;
		if (frame.type == FRAME_SIGNAL || frame.type == FRAME_TERMINATE)
			kill(running->signalled, frame.value);
		else if (frame.type == FRAME_RESIZE && frame_copy(&frame, &size, sizeof(size)))
			ioctl(running->terminal, TIOCSWINSZ, &size);
		else
			return -EPROTO;
	}
	return result;
}

/* Children that the command leaves behind are not waited for, but what has been written so far is sent. */
static void reap(struct running *running)
{
	int status = 0;

	waitpid(running->pid, &status, 0);
	running->status =
		(uint16_t)(WIFSIGNALED(status) ? VMM_STATUS_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status));
	if (running->is_terminated)
		cgroup_kill();
	container_end();
	fd_close(&streams[STDIN_FILENO].fd);
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++) {
		lingering[i] = fcntl(streams[i].fd, F_DUPFD_CLOEXEC, 0);
		stream_drain(&streams[i]);
	}
}

/* A terminal has no end of file but the key for it, which the second time ends a line that was left open. */
static void type_end_of_file(struct running *running)
{
	if (running->terminal >= 0 && !running->typed_end && streams[STDIN_FILENO].ending &&
	    streams[STDIN_FILENO].fd < 0)
		running->typed_end = write(running->terminal, "\4\4", 2) > 0;
}

static int serve(struct running *running, struct pollfd *process)
{
	int result = obey(running);

	while (!result && (process->fd >= 0 || streams[STDOUT_FILENO].fd >= 0 || streams[STDERR_FILENO].fd >= 0)) {
		result = streams_serve(streams, running->channel, process) ?: obey(running);
		type_end_of_file(running);
		if (process->revents) {
			reap(running);
			fd_close(&process->fd);
		}
	}
	return result;
}

/* The new host knows nothing of what was in flight. */
static int serve_anew(struct running *running, struct pollfd *process)
{
	fd_close(&streams[STDIN_FILENO].fd);
	stream_init(&streams[STDIN_FILENO], -1, true);
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++)
		streams[i].owed = 0;
	return channel_send(running->channel, FRAME_STARTED, 0, NULL, 0) ?: serve(running, process);
}

static void leave_running(void)
{
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++)
		if (lingering[i] < 0)
			lingering[i] = fd_take(&streams[i].fd);
}

static int relay(struct running *running)
{
	struct pollfd process = { .fd = pidfd_open(running->pid, 0), .events = POLLIN };
	int result = process.fd < 0 ? -error_number() : serve(running, &process);

	/* A command that has been told to end gets no second life. */
	while (result == -ECONNRESET && !running->is_contained && !running->is_terminated) {
		enum fate fate = lineage_await_fate(running->lineage, running->channel);

		if (fate == FATE_KILLED)
			break;
		if (fate == FATE_LEFT_RUNNING) {
			leave_running();
			return result;
		}
		result = serve_anew(running, &process);
	}
	if (result < 0)
		killpg(running->pid, SIGKILL);
	if (result < 0 || running->is_terminated)
		cgroup_kill();
	return result;
}

/* Reads on from where the kernel's log stood when the command started. */
static bool logs_a_kill_for_memory(int log, struct item *container, pid_t pid)
{
	char record[2 * KIB + 1];
	ssize_t length;

	while ((length = read(log, record, sizeof(record) - 1)) > 0 || errno == EPIPE) {
		record[length > 0 ? length : 0] = '\0';
		if (container ? container_is_victim(container, pid, record) : strstr(record, LOG_OF_KILL) != NULL)
			return true;
	}
	return false;
}

static bool has_left_something(void)
{
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++) {
		struct pollfd output = { .fd = lingering[i] };

		if (output.fd >= 0 && poll(&output, 1, 0) > 0 && (output.revents & POLLHUP))
			fd_close(&lingering[i]);
	}
	return lingering[STDOUT_FILENO] >= 0 || lingering[STDERR_FILENO] >= 0 || cgroup_watch() >= 0;
}

static int follow(struct running *running, const struct command *command, const int *fds)
{
	int result = 0;

	for (int i = 0; i < STREAM_COUNT; i++)
		stream_init(&streams[i], fds[i], i == STDIN_FILENO);
	running->terminal = command->mode == START_TERMINAL ? fcntl(fds[STDOUT_FILENO], F_DUPFD_CLOEXEC, 0) : -1;
	if (running->channel->features & FEATURE_SERVICES)
		result = channel_send(running->channel, FRAME_STARTED, 0, NULL, 0);
	if (!result && command->mode != START_BACKGROUND)
		result = relay(running);
	fd_close(&running->terminal);
	return result;
}

int command_run(const struct command *command, struct channel *channel, uint16_t *status, struct vmm_error *error)
{
	struct shared *shared = command->shared;
	AUTO_CLOSE int log = open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	bool is_contained = command->settings->items;
	struct running running = { .channel = channel, .lineage = &shared->lineage, .is_contained = is_contained };
	int fds[STREAM_COUNT], result;
	uint32_t details = 0;

	lseek(log, 0, SEEK_END);
	running.pid = (is_contained ? container_launch : launch)(command, fds, status, error);
	running.signalled = is_contained ? running.pid : -running.pid;
	if (running.pid >= 0)
		lineage_note_start(&shared->lineage);
	result = running.pid < 0 ? running.pid : follow(&running, command, fds);
	if (result < 0 || command->mode == START_BACKGROUND)
		lineage_note_end(&shared->lineage, FIRST_LOST, 0, 0);
	if (result < 0) {
		container_end();
		return result;
	}
	/* A session that has joined a container's namespaces is fit for nothing else. */
	if (command->mode == START_BACKGROUND || has_left_something() || is_contained)
		details |= EXIT_LAST;
	if (running.status && logs_a_kill_for_memory(log, command->settings->items, running.pid))
		details |= EXIT_OUT_OF_MEMORY;
	if (shared->is_stopping)
		details |= EXIT_STOPPED;
	lineage_note_end(&shared->lineage, FIRST_EXITED, running.status, details);
	result = channel_send(channel, FRAME_EXIT, running.status, &details, sizeof(details));
	return result < 0 ? result : (details & EXIT_LAST) != 0;
}

void command_linger(void)
{
	struct pollfd fds[] = { { cgroup_watch(), POLLPRI, 0 },
				{ lingering[STDOUT_FILENO], POLLIN, 0 },
				{ lingering[STDERR_FILENO], POLLIN, 0 } };
	char dropped[4 * KIB];

	signal(SIGCHLD, SIG_IGN);
	waitpid(-1, NULL, WNOHANG);
	for (int i = 0; i < STREAM_COUNT; i++)
		if (streams[i].fd > STDERR_FILENO)
			close(streams[i].fd);
	while ((fds[0].fd >= 0 || fds[1].fd >= 0 || fds[2].fd >= 0) && poll(fds, ARRAY_SIZE(fds), -1) > 0) {
		fds[0].fd = cgroup_watch();
		for (size_t i = 1; i < ARRAY_SIZE(fds); i++)
			if (fds[i].revents && read(fds[i].fd, dropped, sizeof(dropped)) <= 0)
				fd_close(&fds[i].fd);
	}
	cgroup_remove();
}
