/*
 * The job that runs a command.
 *
 *	running ---- EXIT ----> draining ---- its output is written ----> ended
 *
 * In either state the timeout, vmm_sandbox_terminate or a reader's leaving can start the grace period. When that is
 * over, the job ends and closes its connection, at which the agent kills the command.
 */
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <vmm_fork.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/file.h"
#include "base/sized.h"
#include "sandbox/container.h"

#define GRACE_OVER ETIME
#define MAX_TIMEOUT_MS (UINT64_C(1) << 42)

struct spawn {
	struct vmm_job job;
	struct vmm_command command;
	struct items container;
	bool is_inherited; /* from a fork's parent, and so already running */

	/* The caller's wishes. */
	_Atomic uint64_t signals;     /* bit n: signal n + 1 */
	_Atomic uint64_t termination; /* the signal, plus 256 times the grace period */
	_Atomic uint32_t new_size;    /* rows, plus 65536 times the columns */
	_Atomic bool is_resized;

	uint16_t terminating_signal; /* yet to be sent */
	uint32_t status_if_killed;
	bool has_started, has_exited;
	bool is_device[STREAM_COUNT];
	bool is_duplex; /* stdin and stdout are one file, such as a client's connection */
	struct stream streams[STREAM_COUNT];
};

static struct spawn *spawn_of(struct vmm_job *job)
{
	return CONTAINER_OF(job, struct spawn, job);
}

static void start_grace(struct spawn *spawn, int signal, uint64_t grace_ms)
{
	if (spawn->job.outcome.cut_short)
		return;
	spawn->job.outcome.cut_short = true;
	spawn->job.deadline = clock_now() + grace_ms * NS_PER_MS;
	spawn->status_if_killed = VMM_STATUS_SIGNALLED + (uint32_t)signal;
}

static int attend(struct vmm_job *job)
{
	struct spawn *spawn = spawn_of(job);
	uint64_t termination = atomic_exchange(&spawn->termination, 0);

	if (job->deadline && clock_now() >= job->deadline) {
		if (job->outcome.cut_short)
			return -GRACE_OVER;
		job->outcome.timed_out = true;
		termination = SIGTERM | (uint64_t)spawn->command.grace_ms << 8;
	}
	if (termination) {
		spawn->terminating_signal = termination & UINT8_MAX;
		start_grace(spawn, spawn->terminating_signal, termination >> 8);
	}
	return 0;
}

static int send_size(struct spawn *spawn, enum frame_type type, uint16_t value)
{
	uint32_t packed = spawn->new_size;
	struct winsize size = { .ws_row = packed & UINT16_MAX, .ws_col = (uint16_t)(packed >> 16) };

	return channel_send(&spawn->job.channel, type, value, &size, sizeof(size));
}

static int pass_on_wishes(struct spawn *spawn)
{
	struct channel *channel = &spawn->job.channel;
	enum frame_type terminate = channel->features & FEATURE_SERVICES ? FRAME_TERMINATE : FRAME_SIGNAL;
	int result = 0;

	if (!channel_has_room(channel))
		return 0;
	for (uint64_t signals = atomic_exchange(&spawn->signals, 0); signals && !result; signals &= signals - 1)
		result = channel_send(channel, FRAME_SIGNAL, (uint16_t)(__builtin_ctzll(signals) + 1), NULL, 0);
	if (!result && spawn->terminating_signal)
		result = channel_send(channel, terminate, spawn->terminating_signal, NULL, 0);
	spawn->terminating_signal = 0;
	if (!result && atomic_exchange(&spawn->is_resized, false) && spawn->command.tty)
		result = send_size(spawn, FRAME_RESIZE, 0);
	return result;
}

/* Acts on a frame that belongs to no stream. */
static int take_news(struct spawn *spawn, const struct frame *frame)
{
	int result;

	if (spawn->has_exited)
		return -EPROTO;
	if (frame->type == FRAME_STARTED && !spawn->has_started) {
		spawn->has_started = true;
		if (spawn->command.started)
			spawn->command.started(spawn->command.context);
		return 0;
	}
	result = job_take_end(&spawn->job, frame);
	spawn->has_exited = true;
	fd_close(&spawn->streams[STDIN_FILENO].fd);
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++)
		spawn->streams[i].ending = true;
	return result;
}

/* A reader that has gone is the command's to notice, by SIGPIPE. A terminal that has hung up gives EIO, and is such a
 * reader. Data that is lost in any other way is our failure. */
static int check_streams(struct spawn *spawn)
{
	struct vmm_error *error = &spawn->job.error;
	int input = spawn->streams[STDIN_FILENO].error;
	/* These say that it was never meant for reading, as under nohup. */
	bool is_no_input = input == EBADF || input == EISDIR || input == EINVAL;
	bool reader_has_gone = spawn->is_device[STDIN_FILENO] || (input == ECONNRESET && spawn->is_duplex);

	if (input && !is_no_input && !reader_has_gone)
		return error_set(error, input, "cannot read the command's input: %s", error_text(input));
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++) {
		int code = spawn->streams[i].error;

		if (code == EPIPE || code == ECONNRESET || (code == EIO && spawn->is_device[i]))
			start_grace(spawn, SIGPIPE, spawn->command.grace_ms);
		else if (code)
			return error_set(error, code, "cannot write the command's output: %s", error_text(code));
	}
	return 0;
}

static bool is_relaying(const struct spawn *spawn)
{
	return !spawn->has_exited || queue_length(&spawn->streams[STDOUT_FILENO].queue) ||
	       queue_length(&spawn->streams[STDERR_FILENO].queue);
}

static int move_data(struct spawn *spawn)
{
	int result = pass_on_wishes(spawn);

	if (!result)
		result = streams_serve(spawn->streams, &spawn->job.channel, NULL);
	return result ?: check_streams(spawn);
}

static int relay(struct spawn *spawn)
{
	struct channel *channel = &spawn->job.channel;
	struct frame frame;
	int result = 0;

	while (!result && is_relaying(spawn)) {
		result = streams_next(spawn->streams, channel, &frame);
		if (result > 0)
			result = take_news(spawn, &frame);
		else if (!result)
			result = move_data(spawn);
	}
	for (int i = STDOUT_FILENO; i < STREAM_COUNT && !result; i++)
		stream_close(&spawn->streams[i]);
	return result ?: check_streams(spawn);
}

static int ask_for_process_one(struct vmm_job *job)
{
	int result = job_require(job, FEATURE_PROCESS_ONE, "a command that is process 1");

	return result ?: channel_send(&job->channel, FRAME_PROCESS_ONE, 0, NULL, 0);
}

/* Until STARTED, the connection may be with a session of the agent that would lose what else we sent. */
static int take_over(struct spawn *spawn)
{
	struct vmm_job *job = &spawn->job;
	struct frame frame;
	int result = job_require(job, FEATURE_FORKS, "keeping a command across a fork");

	if (!result)
		result =
			channel_send(&job->channel, FRAME_FOLLOW, 0, NULL, 0) ?: channel_receive(&job->channel, &frame);
	if (!result)
		result = take_news(spawn, &frame);
	return result ?: relay(spawn);
}

static int start_and_relay(struct vmm_job *job)
{
	struct spawn *spawn = spawn_of(job);
	const struct vmm_command *command = &spawn->command;
	enum start_mode mode = command->tty ? START_TERMINAL : START_PIPES;
	int result = command->started ? job_require(job, FEATURE_SERVICES, "following a command's start") : 0;

	if (command->background || !*job->argv)
		mode = START_BACKGROUND;
	if (!result && command->process_one)
		result = ask_for_process_one(job);
	if (!result)
		result = container_send(job, &spawn->container);
	if (!result && command->tty && !spawn->container.length)
		result = channel_send_string(&job->channel, FRAME_ENV, 0, "TERM=xterm");
	if (!result)
		result = job_send_settings(job) ?: send_size(spawn, FRAME_START, mode);
	if (!result && mode != START_BACKGROUND && spawn->streams[STDIN_FILENO].fd < 0)
		result = channel_send(&job->channel, FRAME_END_OF_DATA, STDIN_FILENO, NULL, 0);
	return result ?: relay(spawn);
}

static int run(struct vmm_job *job)
{
	return spawn_of(job)->is_inherited ? take_over(spawn_of(job)) : start_and_relay(job);
}

static int conclude(struct vmm_job *job, int result)
{
	if (result == -GRACE_OVER) {
		job->outcome.status = spawn_of(job)->status_if_killed;
		result = 0;
	}
	if (!result && job->outcome.timed_out)
		job->outcome.status = VMM_STATUS_TIMED_OUT;
	return result;
}

static void close_spawn(struct vmm_job *job)
{
	for (int i = 0; i < STREAM_COUNT; i++)
		fd_close(&spawn_of(job)->streams[i].fd);
	container_forget(&spawn_of(job)->container);
}

static const struct job_kind spawn_kind = {
	.size = sizeof(struct spawn), .run = run, .attend = attend, .conclude = conclude, .close = close_spawn
};

static int adopt_streams(struct spawn *spawn, struct vmm_error *error)
{
	static const char names[STREAM_COUNT][12] = { "stdin_fd", "stdout_fd", "stderr_fd" };
	const int given[STREAM_COUNT] = { spawn->command.stdin_fd, spawn->command.stdout_fd, spawn->command.stderr_fd };

	for (int i = 0; i < STREAM_COUNT; i++) {
		struct stat status;
		int fd;

		if (given[i] < 0)
			continue;
		fd = fd_duplicate(given[i], error);
		if (fd < 0)
			return error_blame(error, fd, names[i]);
		stream_init(&spawn->streams[i], fd, i != STDIN_FILENO);
		spawn->is_device[i] = !fstat(fd, &status) && S_ISCHR(status.st_mode);
		spawn->job.uses_callers_fds = true;
	}
	spawn->is_duplex = given[STDIN_FILENO] >= 0 && file_same(given[STDIN_FILENO], given[STDOUT_FILENO]);
	return 0;
}

static int fill_in(struct spawn *spawn, const struct vmm_command *given, struct vmm_error *error)
{
	struct vmm_command *command = &spawn->command;
	struct vmm_job *job = &spawn->job;
	int result = sized_copy(command, sizeof(*command), given, "vmm_command", error);

	for (int i = 0; i < STREAM_COUNT; i++)
		stream_init(&spawn->streams[i], -1, i != STDIN_FILENO);
	if (!result)
		result = job_set_context(job, command->user, command->workdir, command->env, error);
	if (!result)
		result = job_copy_words(&job->argv, command->argv, "argv", error);
	if (!result && command->container && command->background)
		result = error_field(error, "background", EINVAL, "a container lasts only as long as its job");
	if (!result && command->container)
		result = container_describe(&spawn->container, command->container, error);
	if (result < 0)
		return result;
	spawn->new_size = command->rows | (uint32_t)command->columns << 16;
	if (command->timeout_ms)
		job->deadline = clock_now() + min_u64(command->timeout_ms, MAX_TIMEOUT_MS) * NS_PER_MS;
	return command->background || !*job->argv ? 0 : adopt_streams(spawn, error);
}

int vmm_sandbox_spawn(struct vmm_sandbox *sandbox, const struct vmm_command *command, struct vmm_job **job,
		      struct vmm_error *error)
{
	struct vmm_job *made = job_create(sandbox, &spawn_kind);

	return job_submit(made, made ? fill_in(spawn_of(made), command, error) : 0, job, error);
}

int vmm_sandbox_follow(struct vmm_sandbox *sandbox, const struct vmm_command *command, struct vmm_job **job,
		       struct vmm_error *error)
{
	struct vmm_command own;
	struct vmm_job *made;
	int result = sized_copy(&own, sizeof(own), command, "vmm_command", error);

	if (result < 0)
		return result;
	if (!sandbox->will_follow)
		return error_set(error, EINVAL,
				 "only a fork that was made with will_follow has a command to follow, once");
	own = (struct vmm_command){ .size = sizeof(own),
				    .argv = (const char *const[]){ "inherited", NULL },
				    .stdin_fd = -1,
				    .stdout_fd = own.stdout_fd,
				    .stderr_fd = own.stderr_fd,
				    .grace_ms = own.grace_ms,
				    .timeout_ms = own.timeout_ms,
				    .started = own.started,
				    .context = own.context };
	made = job_create(sandbox, &spawn_kind);
	if (made)
		spawn_of(made)->is_inherited = true;
	result = job_submit(made, made ? fill_in(spawn_of(made), &own, error) : 0, job, error);
	sandbox->will_follow = job && result < 0;
	return result;
}

static int check_signal(const struct vmm_job *job, int signal, struct vmm_error *error)
{
	if (job->kind != &spawn_kind)
		return error_set(error, EINVAL, "only a command can get a signal");
	if (signal < 1 || signal > MAX_SIGNAL)
		return error_set(error, EINVAL, "%d is not a signal from 1 to %d", signal, MAX_SIGNAL);
	return 0;
}

int vmm_sandbox_signal(struct vmm_job *job, int signal, struct vmm_error *error)
{
	int result = check_signal(job, signal, error);

	if (result < 0)
		return result;
	spawn_of(job)->signals |= BIT(signal - 1);
	fd_signal(job->doorbell);
	return 0;
}

int vmm_sandbox_terminate(struct vmm_job *job, int signal, uint32_t grace_ms, struct vmm_error *error)
{
	int result = check_signal(job, signal, error);

	if (result < 0)
		return result;
	spawn_of(job)->termination = (uint64_t)signal | (uint64_t)grace_ms << 8;
	fd_signal(job->doorbell);
	return 0;
}

void vmm_sandbox_resize(struct vmm_job *job, uint16_t rows, uint16_t columns)
{
	if (job->kind != &spawn_kind)
		return;
	spawn_of(job)->new_size = rows | (uint32_t)columns << 16;
	spawn_of(job)->is_resized = true;
	fd_signal(job->doorbell);
}
