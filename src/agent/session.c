#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

#define DEFAULT_WORKDIR "/work"

struct session {
	struct defaults *defaults;
	bool sets_defaults;
	bool settled; /* the user is known and the working directory entered */
	const char *user;
	const char *workdir;
	struct command command;
	size_t argument_count;
	uint16_t failure_status;
	struct vmm_error error;
	struct channel channel;
};

static void adopt_defaults(struct session *session, struct defaults *defaults)
{
	session->defaults = defaults;
	session->user = *defaults->user ? defaults->user : "0";
	session->workdir = *defaults->workdir ? defaults->workdir : DEFAULT_WORKDIR;
	for (size_t at = 0; at < defaults->environment_size; at += strlen(defaults->environment + at) + 1)
		putenv(defaults->environment + at);
}

static int keep(struct session *session, char *kept, size_t room, const char *text)
{
	if (strlen(text) >= room)
		return error_set(&session->error, E2BIG, "\"%.40s...\" is too long", text);
	if (session->sets_defaults)
		memcpy(kept, text, strlen(text) + 1);
	return 0;
}

static int add_variable(struct session *session, char *text)
{
	struct defaults *defaults = session->defaults;
	size_t used = defaults->environment_size;
	int result = keep(session, defaults->environment + used, sizeof(defaults->environment) - used, text);

	if (!result && session->sets_defaults)
		defaults->environment_size += strlen(text) + 1;
	return putenv(text) ? error_no_memory(&session->error) : result;
}

static int add_argument(struct session *session, char *text)
{
	char **argv = reallocarray(session->command.argv, session->argument_count + 2, sizeof(*argv));

	if (!argv) {
		free(text);
		return error_no_memory(&session->error);
	}
	argv[session->argument_count++] = text;
	argv[session->argument_count] = NULL;
	session->command.argv = argv;
	return 0;
}

/* The strings last as long as the process. */
static int take_setting(struct session *session, const struct frame *frame)
{
	struct defaults *defaults = session->defaults;
	char *text = strndup(frame->payload, frame->length);

	if (!text)
		return error_no_memory(&session->error);
	switch (frame->type) {
	case FRAME_USER:
		session->user = text;
		return keep(session, defaults->user, sizeof(defaults->user), text);
	case FRAME_WORKDIR:
		session->workdir = text;
		return keep(session, defaults->workdir, sizeof(defaults->workdir), text);
	case FRAME_ENV:
		return add_variable(session, text);
	default:
		return add_argument(session, text);
	}
}

/* The working directory is the user's if it is made for them, or is the one that we chose. */
static int settle(struct session *session)
{
	const struct user *user = &session->command.user;
	struct place place;
	bool is_ours;
	int result;

	if (session->settled)
		return 0;
	session->settled = true;
	result = user_find(session->user, &session->command.user, &session->error)
			 ?: place_open(&place, session->workdir, PLACE_CREATE | PLACE_FOLLOW, &session->error);
	if (result)
		return result;
	is_ours = !mkdirat(place.parent, place.name, 0755) || !strcmp(session->workdir, DEFAULT_WORKDIR);
	close(place.parent);
	if (chdir(session->workdir) < 0 || (is_ours && user->uid && chown(".", user->uid, user->gid) < 0))
		return error_errno(&session->error, "--workdir: the guest cannot enter \"%s\"", session->workdir);
	return 0;
}

static int copy_in(struct session *session, const struct frame *frame)
{
	AUTO_FREE char *path = strndup(frame->payload, frame->length);
	const struct user *user = &session->command.user;
	struct tree_rules rules = { UINT64_MAX, ACCESSPERMS, user->uid, user->gid };
	struct place place;
	int result = path ? place_open(&place, path, PLACE_CREATE | PLACE_FOLLOW, &session->error)
			  : error_no_memory(&session->error);

	if (!result) {
		result = tree_receive(&session->channel, &place, &rules, &session->error);
		close(place.parent);
	}
	return error_prefix(&session->error, result, "--copy-in: %sin the guest",
			    result == -ENOSPC ? "--disk-size is too small: " : "");
}

static int copy_out(struct session *session, const struct frame *frame)
{
	AUTO_FREE char *path = strndup(frame->payload, frame->length);
	struct place place;
	int result = path ? place_open(&place, path, PLACE_FOLLOW, &session->error) : error_no_memory(&session->error);

	if (!result) {
		result = tree_send(&session->channel, &place, &session->error);
		close(place.parent);
	}
	return result < 0 ? channel_send_string(&session->channel, FRAME_FAILURE, RUN_FAILED, session->error.message)
			  : 0;
}

static int start(struct session *session, const struct frame *frame)
{
	struct command *command = &session->command;

	if (!frame_copy(frame, &command->size, sizeof(command->size)))
		return -EPROTO;
	if (!command->argv)
		return channel_send(&session->channel, FRAME_EXIT, 0, NULL, 0);
	command->mode = frame->value;
	return command_run(command, &session->channel, &session->failure_status, &session->error);
}

/* Returns 1 when the session is over. */
static int obey(struct session *session, const struct frame *frame)
{
	struct agent_machine machine;

	switch (frame->type) {
	case FRAME_MACHINE:
		session->sets_defaults = true;
		return frame_copy(frame, &machine, sizeof(machine)) ? machine_prepare(&machine, &session->error)
								    : -EPROTO;
	case FRAME_ENV:
	case FRAME_USER:
	case FRAME_WORKDIR:
	case FRAME_ARGUMENT:
		return take_setting(session, frame);
	case FRAME_COPY_IN:
		return settle(session) ?: copy_in(session, frame);
	case FRAME_START:
		return settle(session) ?: start(session, frame);
	case FRAME_COPY_OUT:
		return settle(session) ?: copy_out(session, frame);
	case FRAME_SYNC:
		/* Or each clone would write the same dirty pages again. */
		sync();
		return 1;
	default:
		/* Input and signals that crossed the command's exit. */
		return frame->type >= FRAME_DATA && frame->type <= FRAME_RESIZE ? 0 : -EPROTO;
	}
}

static void report_failure(struct session *session, const char *message)
{
	struct frame frame;
	int result = channel_send_string(&session->channel, FRAME_FAILURE, session->failure_status, message);

	/* The host reads only when it has sent everything. */
	while (!result)
		result = channel_receive(&session->channel, &frame);
}

void session_serve(int fd, struct defaults *defaults, const struct vmm_error *boot_error)
{
	static struct session session;
	struct frame frame;
	int result;

	session.channel.fd = fd;
	session.failure_status = RUN_FAILED;
	adopt_defaults(&session, defaults);
	result = channel_greet(&session.channel);
	if (boot_error)
		report_failure(&session, boot_error->message);
	while (!result) {
		*session.error.message = '\0';
		result = channel_receive(&session.channel, &frame) ?: obey(&session, &frame);
	}
	if (result < 0)
		report_failure(&session, *session.error.message ? session.error.message : error_text(-result));
	close(fd);
	command_linger();
}
