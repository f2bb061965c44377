/* The requests on one connection. Each function that serves one returns 0, a negative errno, or SESSION_OVER. */
#include <string.h>
#include <unistd.h>

#include "agent/agent.h"
#include "agent/tree.h"

#define SESSION_OVER 1

struct session {
	struct shared *shared;
	struct settings settings;
	uint16_t failure_status;
	bool is_fork; /* by the last MACHINE frame */
	bool is_greeted;
	struct vmm_error error;
	struct channel channel;
};

static struct session current;

static int send_exit(struct session *session)
{
	const uint32_t details = 0;

	return channel_send(&session->channel, FRAME_EXIT, 0, &details, sizeof(details));
}

static int prepare(struct session *session, const struct frame *frame)
{
	struct agent_machine machine;

	session->settings.become_defaults = true;
	session->is_fork = frame->value & MACHINE_IS_FORK;
	/* The files that are written there must not be those of a template's share. */
	if (!session->is_fork || mounts_cover_identity(&session->shared->mounts))
		mounts_uncover(&session->shared->mounts, "/etc");
	lineage_advance(&session->shared->lineage, frame->value);
	if (!frame_copy(frame, &machine, sizeof(machine)))
		return -EPROTO;
	if (frame->value & MACHINE_DROP_WORKDIR)
		rmdir(DEFAULT_WORKDIR);
	if (frame->value & MACHINE_NEW_INTERFACE)
		devices_probe();
	return identity_set(&machine, &session->shared->machine, &session->error);
}

static int set_mounts(struct session *session, const struct frame *frame)
{
	const char *name = session->settings.user_name ? session->settings.user_name : session->shared->user;
	struct user user = { 0 };

	/* A user who is unknown is reported with the other settings, by when /etc/passwd may be a share. */
	if (*name && user_find(name, session->shared->is_container, &user, NULL) < 0)
		user.id = (struct owner){ 0 };
	return mounts_set(&session->shared->mounts, frame, session->is_fork, user.id, &session->error);
}

static int copy(struct session *session, const struct frame *frame)
{
	const struct settings *settings = &session->settings;
	AUTO_FREE char *path = strndup(frame->payload, frame->length);
	bool is_put = frame->type == FRAME_COPY_IN;
	struct tree_rules rules = {
		.budget = UINT64_MAX,
		.permissions = ACCESSPERMS,
		.owner = settings->user.id,
		.filter.patterns = (const char *const *)settings->patterns.items,
		.mirror = settings->mirror,
	};
	struct place place;
	int result;

	if (!path)
		return error_no_memory(&session->error);
	result = place_open(&place, path, PLACE_FOLLOW | (is_put ? PLACE_CREATE : 0), rules.owner, &session->error);
	if (result < 0)
		return result;
	if (is_put)
		result = tree_receive(&session->channel, &place, &rules, &session->error);
	else
		result = tree_send(&session->channel, &place, &rules.filter, &session->error);
	close(place.parent);
	return result;
}

static int start(struct session *session, const struct frame *frame)
{
	struct command command = { .settings = &session->settings, .shared = session->shared, .mode = frame->value };

	if (!frame_copy(frame, &command.size, sizeof(command.size)))
		return -EPROTO;
	if (!session->settings.arguments.count)
		return send_exit(session);
	return command_run(&command, &session->channel, &session->failure_status, &session->error);
}

static int change(struct session *session)
{
	int result = container_change(session->settings.items, &session->error);

	settings_clear(&session->settings);
	return result < 0 ? result : send_exit(session);
}

static int stop(struct session *session, const struct frame *frame)
{
	uint32_t grace_ms;
	int result;

	if (!frame_copy(frame, &grace_ms, sizeof(grace_ms)))
		return -EPROTO;
	session->shared->is_stopping = true;
	stop_processes(grace_ms);
	result = mounts_close(&session->shared->mounts, &session->error);
	return result < 0 ? result : send_exit(session);
}

static int serve_with_settings(struct session *session, const struct frame *frame)
{
	int result = settings_apply(&session->settings, session->shared, &session->error);

	if (result < 0)
		return result;
	result = frame->type == FRAME_START ? start(session, frame) : copy(session, frame);
	if (frame->type == FRAME_COPY_IN)
		return result;
	settings_clear(&session->settings);
	/* An idle session must not keep a filesystem busy. */
	return chdir("/") < 0 ? -error_number() : result;
}

static int obey(struct session *session, const struct frame *frame)
{
	int result = settings_take(&session->settings, frame, &session->error);

	if (result <= 0)
		return result;
	switch (frame->type) {
	case FRAME_MACHINE:
		return prepare(session, frame);
	case FRAME_COPY_IN:
	case FRAME_COPY_OUT:
	case FRAME_START:
		return serve_with_settings(session, frame);
	case FRAME_MOUNTS:
		return set_mounts(session, frame);
	case FRAME_CHANGE:
		return change(session);
	case FRAME_FOLLOW:
		return lineage_follow(&session->shared->lineage, &session->channel, &session->error);
	case FRAME_STOP:
		return stop(session, frame);
	case FRAME_SYNC:
		sync();
		return SESSION_OVER;
	case FRAME_TERMINATE:
		/* It crossed the command's exit, as input and signals can. */
		cgroup_kill();
		return 0;
	default:
		return frame->type >= FRAME_DATA && frame->type <= FRAME_RESIZE ? 0 : -EPROTO;
	}
}

static void report_failure(struct session *session, int code, const char *message)
{
	struct frame frame;
	uint16_t value = (uint16_t)(session->failure_status | code << 8);
	int result = channel_send_string(&session->channel, FRAME_FAILURE, value, message);

	/* The host reads only when it has sent everything. */
	while (!result)
		result = channel_receive(&session->channel, &frame);
}

/* The host may still be sending input and credit, and a close with those unread would reset the connection. */
static void await_hang_up(struct session *session)
{
	struct frame frame;

	while (!channel_receive(&session->channel, &frame))
		if (frame.type == FRAME_TERMINATE)
			cgroup_kill();
}

void session_open(int fd)
{
	current.channel.fd = fd;
	channel_clear(&current.channel);
	current.failure_status = VMM_STATUS_FAILED;
	current.is_greeted = false;
}

static int greet(struct session *session)
{
	int result = session->is_greeted ? 0 : channel_greet(&session->channel);

	session->is_greeted = true;
	return result;
}

bool session_serve(struct shared *shared)
{
	struct session *session = &current;
	struct frame frame = { 0 };
	int result;

	session->shared = shared;
	lineage_join(&shared->lineage);
	result = greet(session);
	while (!result) {
		*session->error.message = '\0';
		result = channel_receive(&session->channel, &frame) ?: obey(session, &frame);
	}
	if (result > 0 && frame.type != FRAME_SYNC)
		await_hang_up(session);
	else if (result < 0 && result != -ECONNRESET)
		report_failure(session, -result,
			       *session->error.message ? session->error.message : error_text(-result));
	return result > 0 && frame.type == FRAME_SYNC;
}

bool session_await_root(struct agent_root *root)
{
	struct frame frame;

	if (greet(&current) < 0 || channel_receive(&current.channel, &frame) < 0)
		return false;
	if (frame.type == FRAME_SYNC)
		sync();
	return frame.type == FRAME_ROOT && frame_copy(&frame, root, sizeof(*root));
}

void session_refuse(const struct vmm_error *cause)
{
	if (!greet(&current))
		report_failure(&current, EIO, cause->message);
}
