#include "cli/run/session.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "cli/terminal.h"

static int open_source(struct place *place, const char *path, struct vmm_error *error)
{
	struct stat status;
	int result = place_open(place, path, 0, error);

	if (!result && fstatat(place->parent, place->name, &status, AT_SYMLINK_NOFOLLOW) < 0)
		return error_errno(error, "cannot read \"%s\"", path);
	if (!result && S_ISLNK(status.st_mode))
		return error_set(error, ELOOP, "\"%s\" is a symbolic link; name the real path", path);
	return result;
}

/* What is there would be replaced, which nobody wants for /dev/null or a link of their own. */
static int open_destination(struct place *place, const char *path, struct vmm_error *error)
{
	struct stat status;
	int result = place_open(place, path, PLACE_CREATE, error);

	if (!result && !fstatat(place->parent, place->name, &status, AT_SYMLINK_NOFOLLOW) && !S_ISDIR(status.st_mode) &&
	    !S_ISREG(status.st_mode))
		return error_set(error, EINVAL, "\"%s\" is a symbolic link or a special file; name the real path",
				 path);
	return result;
}

int session_open(struct session *session, struct watch *watch, struct vmm_error *error)
{
	const struct run_options *options = watch->options;
	int result = 0;

	session->options = options;
	session->watch = watch;
	session->channel.fd = -1;
	session->channel.wait = watch_wait;
	session->channel.context = watch;
	for (int i = 0; i < STREAM_COUNT; i++) {
		session->streams[i].fd = -1;
		session->streams[i].is_sink = i != STDIN_FILENO;
	}

	session->sources = calloc((options->copy_in.count + options->copy_out.count) / 2 + 1, sizeof(struct place));
	if (!session->sources)
		return error_no_memory(error);
	session->destinations = session->sources + options->copy_in.count / 2;
	for (size_t i = 0; i < options->copy_in.count / 2 && !result; i++)
		result = error_prefix(error, open_source(&session->sources[i], options->copy_in.items[2 * i], error),
				      "--copy-in");
	for (size_t i = 0; i < options->copy_out.count / 2 && !result; i++)
		result = error_prefix(
			error, open_destination(&session->destinations[i], options->copy_out.items[2 * i + 1], error),
			"--copy-out");
	return result;
}

static int send_machine(struct session *session)
{
	struct agent_machine machine = { .time_ns = clock_read(CLOCK_REALTIME),
					 .network = session->watch->machine->network.guest };

	snprintf(machine.hostname, sizeof(machine.hostname), "%s", session->options->name);
	if (getrandom(machine.seed, sizeof(machine.seed), 0) != sizeof(machine.seed))
		return error_errno(&session->error, "cannot get random bytes for the guest");
	return channel_send(&session->channel, FRAME_MACHINE, 0, &machine, sizeof(machine));
}

static int send_settings(struct channel *channel, const struct run_options *options)
{
	int result = options->tty ? channel_send_string(channel, FRAME_ENV, 0, "TERM=xterm") : 0;

	if (!result && options->user)
		result = channel_send_string(channel, FRAME_USER, 0, options->user);
	if (!result && options->workdir)
		result = channel_send_string(channel, FRAME_WORKDIR, 0, options->workdir);
	for (size_t i = 0; i < options->environment.count && !result; i++)
		result = channel_send_string(channel, FRAME_ENV, 0, options->environment.items[i]);
	for (char **word = options->command; *word && !result; word++)
		result = channel_send_string(channel, FRAME_ARGUMENT, 0, *word);
	return result;
}

static int prepare(struct session *session)
{
	const struct strings *copies = &session->options->copy_in;
	int result = channel_greet(&session->channel);

	session->watch->phase = PHASE_PREPARING;
	if (!result && session->watch->machine)
		result = send_machine(session);
	if (!result)
		result = send_settings(&session->channel, session->options);
	for (size_t i = 0; i < copies->count && !result; i += 2) {
		result = channel_send_string(&session->channel, FRAME_COPY_IN, 0, copies->items[i + 1])
				 ?: tree_send(&session->channel, &session->sources[i / 2], &session->error);
		error_prefix(&session->error, result, "--copy-in");
	}
	return result;
}

static int send_window_size(struct session *session, enum frame_type type, uint16_t value)
{
	struct winsize size = { .ws_row = 24, .ws_col = 80 };

	if (session->options->tty && ioctl(STDIN_FILENO, TIOCGWINSZ, &size) < 0)
		ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
	session->watch->resized = false;
	return channel_send(&session->channel, type, value, &size, sizeof(size));
}

static int pass_on_signals(struct session *session)
{
	struct watch *watch = session->watch;
	int result = 0;

	if (!channel_has_room(&session->channel))
		return 0;
	while (watch->pending_signals && !result) {
		uint16_t number = (uint16_t)__builtin_ctzll(watch->pending_signals);

		watch->pending_signals &= ~BIT(number);
		result = channel_send(&session->channel, FRAME_SIGNAL, number, NULL, 0);
	}
	if (!result && watch->resized && session->options->tty)
		result = send_window_size(session, FRAME_RESIZE, 0);
	return result;
}

/* Acts on a frame that belongs to no stream. */
static int take_outcome(struct session *session, const struct frame *frame)
{
	if (frame->type == FRAME_FAILURE && frame_string(frame) && frame->value >= RUN_FAILED &&
	    frame->value <= RUN_NOT_FOUND) {
		session->status = frame->value;
		return error_set(&session->error, EREMOTE, "%s", frame->payload);
	}
	if (frame->type != FRAME_EXIT || frame->value > UINT8_MAX || session->watch->phase != PHASE_RUNNING)
		return -EPROTO;
	session->status = frame->value;
	fd_close(&session->streams[STDIN_FILENO].fd);
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++)
		session->streams[i].ending = true;
	watch_command_ended(session->watch);
	return 0;
}

/* A reader that has gone is the command's to notice, by SIGPIPE. Output that is lost in any other way is our failure.
 */
static int check_output(struct session *session)
{
	for (int i = STDOUT_FILENO; i < STREAM_COUNT; i++) {
		int code = session->streams[i].error;

		if (code == EPIPE || code == ECONNRESET || code == EIO)
			watch_ask_end(session->watch, RUN_SIGNALLED + SIGPIPE);
		else if (code)
			return error_set(&session->error, code, "cannot write the command's output: %s",
					 error_text(code));
	}
	return 0;
}

static bool is_relaying(const struct session *session)
{
	return session->watch->phase == PHASE_RUNNING || queue_length(&session->streams[STDOUT_FILENO].queue) ||
	       queue_length(&session->streams[STDERR_FILENO].queue);
}

static int relay(struct session *session)
{
	struct frame frame;
	int result = 0;

	session->watch->moves_streams = true;
	while (!result && is_relaying(session)) {
		result = streams_next(session->streams, &session->channel, &frame);
		if (result > 0)
			result = take_outcome(session, &frame);
		else if (!result)
			result = pass_on_signals(session) ?: streams_serve(session->streams, &session->channel, NULL) ?: check_output(session);
	}
	session->watch->moves_streams = false;
	interrupt_blocking_calls(false);
	return result;
}

static int run_command(struct session *session)
{
	const struct run_options *options = session->options;
	bool in_background = options->detach || !*options->command;
	int result = send_window_size(session, FRAME_START,
				      in_background  ? START_BACKGROUND
				      : options->tty ? START_TERMINAL
						     : START_PIPES);

	for (int i = 0; i < STREAM_COUNT && !in_background && !result; i++) {
		session->streams[i].fd = fd_duplicate(i, &session->error);
		result = session->streams[i].fd < 0 ? session->streams[i].fd : 0;
	}
	if (options->tty)
		terminal_take(TERMINAL_RAW);
	session->watch->phase = PHASE_RUNNING;
	result = result ?: relay(session);
	terminal_restore();
	return result;
}

/* One that is missing does not keep the others in, nor hide the status of a command that failed. */
static int copy_out(struct session *session)
{
	struct tree_rules rules = { session->options->copy_out_limit, ACCESSPERMS & ~S_IWOTH, (uid_t)-1, (gid_t)-1 };

	for (size_t i = 0; i < session->options->copy_out.count / 2; i++) {
		int result =
			channel_send_string(&session->channel, FRAME_COPY_OUT, 0,
					    session->options->copy_out.items[2 * i])
				?: tree_receive(&session->channel, &session->destinations[i], &rules, &session->error);

		if (result == -EMSGSIZE)
			error_format(&session->error, NULL, 0, "there is more than %luM; raise --copy-out-limit",
				     session->options->copy_out_limit / MIB);
		if (result < 0 && result != -EREMOTE)
			return error_prefix(&session->error, result, "--copy-out");
		if (result < 0) {
			report("--copy-out: in the guest: %s", session->error.message);
			session->status = session->status ?: RUN_FAILED;
		}
	}
	return 0;
}

static int conclude(struct session *session, int result)
{
	struct watch *watch = session->watch;

	if (result == -ECONNRESET)
		watch_connection_lost(watch);
	if (watch->has_given_up && *watch->error.message)
		report("%s", watch->error.message);
	if (watch->has_given_up)
		return watch->status;

	if (result == -EPROTO)
		report("the guest has broken the agent's protocol");
	else if (result == -EPROTONOSUPPORT)
		report("the agent in this guest is from another release of vmm; make the template or the VM again");
	else if (result < 0)
		report("%s", *session->error.message ? session->error.message : error_text(-result));
	if (watch->status == RUN_TIMED_OUT || watch->killed)
		return watch->status;
	return result < 0 && result != -EREMOTE ? RUN_FAILED : session->status;
}

int session_run(struct session *session, int fd)
{
	session->channel.fd = fd;
	return conclude(session, prepare(session) ?: run_command(session) ?: copy_out(session));
}

int session_settle(struct session *session)
{
	struct frame frame;
	int result = channel_send(&session->channel, FRAME_SYNC, 0, NULL, 0) ?: channel_receive(&session->channel, &frame) ?: -EPROTO;

	fd_close(&session->channel.fd);
	return conclude(session, result == -ECONNRESET ? 0 : result);
}
