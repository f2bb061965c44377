/* What every job's thread does: connecting, waiting, and reading the agent's verdict. */
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "sandbox/job.h"

#define TICK_NS (100 * NS_PER_MS)
#define LAST_WORDS_NS (1500 * NS_PER_MS) /* a power-off is noticed within a second */

enum { DOORBELL, FAILURE, OWN_COUNT };

/* The caller's descriptors may be shared with other processes, so they cannot be made non-blocking. While the tick is
 * on, a read or write that blocks soon fails with EINTR. */
static void set_tick(struct vmm_job *job, bool on)
{
	struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = VMM_SIGNAL };
	struct timespec period = clock_timespec(on ? TICK_NS : 0);

	if (on == job->is_ticking)
		return;
	event._sigev_un._tid = job->thread.tid;
	job->has_timer = job->has_timer || !timer_create(CLOCK_MONOTONIC, &event, &job->timer);
	if (job->has_timer)
		timer_settime(job->timer, 0, &(struct itimerspec){ period, period }, NULL);
	job->is_ticking = on;
}

static int heed_failure(struct vmm_job *job, bool has_input)
{
	struct failure failure;

	if (!failure_peek(job->sandbox, &failure) || (failure.is_gentle && has_input))
		return 0;
	job->outcome.refused = false;
	return failure_explain(&failure, &job->error);
}

int job_vouch(void *context)
{
	return heed_failure(context, true);
}

int job_wait(void *context, struct pollfd *fds, size_t count)
{
	struct vmm_job *job = context;
	struct pollfd all[OWN_COUNT + STREAM_COUNT + 2] = {
		[DOORBELL] = { job->doorbell, POLLIN, 0 },
		[FAILURE] = { job->sandbox->failure, POLLIN, 0 },
	};
	struct timespec timeout = clock_timespec(job->deadline - min_u64(job->deadline, clock_now()));
	bool is_busy = false, may_block = false;
	eventfd_t rings;
	int result;

	for (size_t i = 0; i < count; i++)
		all[OWN_COUNT + i] = (struct pollfd){ fds[i].fd, fds[i].events, 0 };
	set_tick(job, false);
	ppoll(all, OWN_COUNT + count, job->deadline ? &timeout : NULL, NULL);
	for (size_t i = 0; i < count; i++) {
		fds[i].revents = all[OWN_COUNT + i].revents;
		is_busy |= fds[i].revents != 0;
		may_block |= fds[i].revents && fds[i].fd != job->channel.fd;
	}
	set_tick(job, may_block && job->uses_callers_fds);

	if (all[DOORBELL].revents)
		eventfd_read(job->doorbell, &rings);
	if (job->is_cancelled)
		return error_set(&job->error, ECANCELED, "the job was cancelled");
	result = all[FAILURE].revents ? heed_failure(job, is_busy) : 0;
	return result || !job->kind->attend ? result : job->kind->attend(job);
}

int job_connect(struct vmm_job *job, struct vmm_error *error)
{
	struct vmm_sandbox *sandbox = job->sandbox;
	struct agent_connection spare;

	pthread_mutex_lock(&sandbox->lock);
	spare = sandbox->spare;
	sandbox->spare.fd = -1;
	pthread_mutex_unlock(&sandbox->lock);
	/* Between requests the agent says nothing, so this one has been closed. */
	if (spare.fd >= 0 && spare.is_greeted && poll(&(struct pollfd){ spare.fd, POLLIN, 0 }, 1, 0) != 0)
		fd_close(&spare.fd);
	if (spare.fd < 0)
		spare = (struct agent_connection){ .fd = vmm_sandbox_connect(sandbox, error) };
	if (spare.fd < 0)
		return spare.fd;
	job->channel.fd = spare.fd;
	job->channel.features = spare.features;
	job->is_greeted = spare.is_greeted;
	return 0;
}

/* A new connection costs the guest a process, so the next request gets this one. */
static void keep_connection(struct vmm_job *job)
{
	struct vmm_sandbox *sandbox = job->sandbox;
	struct channel *channel = &job->channel;

	if (!job->leaves_connection_fit || !(channel->features & FEATURE_REQUESTS) || queue_length(&channel->in) ||
	    queue_length(&channel->out))
		return;
	pthread_mutex_lock(&sandbox->lock);
	if (sandbox->spare.fd < 0)
		sandbox->spare = (struct agent_connection){ fd_take(&channel->fd), true, channel->features };
	pthread_mutex_unlock(&sandbox->lock);
}

static int reach_agent(struct vmm_job *job)
{
	struct pollfd ready = { .fd = job->sandbox->ready, .events = POLLIN };
	int result = 0;

	while (!result && job->channel.fd < 0 && !job->sandbox->is_ready)
		result = job_wait(job, &ready, 1);
	if (!result && job->channel.fd < 0)
		result = heed_failure(job, false) ?: job_connect(job, &job->error);
	if (result < 0 || job->is_greeted)
		return result;
	result = channel_greet(&job->channel);
	if (result == -EPROTONOSUPPORT)
		return error_set(
			&job->error, EPROTONOSUPPORT,
			"the agent in this guest is from another release of vmm; make the template or the VM again");
	return result;
}

/* The sandbox's failure is the better reason, if one follows. */
static int explain_lost_connection(struct vmm_job *job)
{
	struct pollfd fds[] = { { job->sandbox->failure, POLLIN, 0 }, { job->doorbell, POLLIN, 0 } };
	struct timespec patience = clock_timespec(LAST_WORDS_NS);

	if (job->sandbox->failure >= 0)
		ppoll(fds, ARRAY_SIZE(fds), &patience, NULL);
	return heed_failure(job, false) ?: error_set(&job->error, ECONNRESET, "the agent in the guest has died");
}

static int explain(struct vmm_job *job, int result)
{
	if (result == -ECONNRESET && !*job->error.message)
		return explain_lost_connection(job);
	if (result == -EPROTO)
		return error_set(&job->error, EPROTO, "the guest has broken the agent's protocol");
	if (result < 0 && !*job->error.message)
		error_format(&job->error, NULL, 0, "%s", error_text(-result));
	/* These two tell the caller to go on waiting. */
	if (result == -ETIMEDOUT || result == -EINTR)
		result = -EIO;
	return job_vouch(job) ?: result;
}

static void run(struct thread *thread)
{
	struct vmm_job *job = CONTAINER_OF(thread, struct vmm_job, thread);
	int result = reach_agent(job) ?: job->kind->run(job);

	if (job->has_timer)
		timer_delete(job->timer);
	result = explain(job, result);
	if (!result)
		keep_connection(job);
	fd_close(&job->channel.fd);
	if (job->kind->conclude)
		result = job->kind->conclude(job, result);
	if (job->kind->close)
		job->kind->close(job);
	if (result < 0 && result != -ENOEXEC)
		job->outcome.status = VMM_STATUS_FAILED;
	job->result = result;
	job->has_ended = true;
	fd_signal(job->end);
}

int job_start_thread(struct vmm_job *job)
{
	job->thread = (struct thread){ .name = "sandbox job", .role = VMM_THREAD_SANDBOX, .run = run };
	return thread_spawn(&job->thread, (struct thread_hook){ 0 }, NULL);
}

int job_require(struct vmm_job *job, uint64_t feature, const char *what)
{
	if (job->channel.features & feature)
		return 0;
	return error_set(&job->error, EPROTONOSUPPORT,
			 "%s needs a newer agent than this guest's template has; make the template again", what);
}

static int send_each(struct vmm_job *job, enum frame_type type, char *const *words)
{
	int result = 0;

	for (; words && *words && !result; words++)
		result = channel_send_string(&job->channel, type, 0, *words);
	return result;
}

int job_send_settings(struct vmm_job *job)
{
	int result = send_each(job, FRAME_USER, (char *[]){ job->user, NULL });

	if (!result)
		result = send_each(job, FRAME_WORKDIR, (char *[]){ job->workdir, NULL });
	if (!result)
		result = send_each(job, FRAME_ENV, job->env) ?: send_each(job, FRAME_ARGUMENT, job->argv);
	/* An older agent sends what is excluded too, and the receiver drops it. */
	if (!result && (job->channel.features & FEATURE_PATTERNS))
		result = send_each(job, FRAME_EXCLUDE, job->exclude);
	return result;
}

/* The agent starts a message with the option at fault, as in "--user: ". */
int job_take_failure(struct vmm_job *job, uint16_t value, const char *message)
{
	AUTO_FREE char *copy = strdup(message);
	const char *text = copy ? copy : "", *colon = strstr(text, ": "), *field = NULL;
	uint8_t status = (uint8_t)value;
	int code = value >> 8;

	if (status < VMM_STATUS_FAILED || status > VMM_STATUS_NOT_FOUND)
		return -EPROTO;
	if (status == VMM_STATUS_FAILED && colon && !strncmp(text, "--", 2)) {
		field = failure_field(text + 2, (size_t)(colon - text - 2));
		text = colon + strlen(": ");
	}
	/* Only a file's errors are passed on. The others have a meaning of their own to the caller. */
	if (!code || code == EINTR || code == ENOEXEC || (code > ELOOP && code != EDQUOT))
		code = EREMOTE;
	job->outcome.status = status;
	job->outcome.refused = true;
	return error_field(&job->error, field, status == VMM_STATUS_FAILED ? code : ENOEXEC, "%s", text);
}

int job_take_end(struct vmm_job *job, const struct frame *frame)
{
	uint32_t details;

	if (frame->type == FRAME_FAILURE && frame_string(frame))
		return job_take_failure(job, frame->value, frame->payload);
	if (frame->type != FRAME_EXIT || frame->value > UINT8_MAX)
		return -EPROTO;
	if (!frame_copy(frame, &details, sizeof(details)))
		details = 0;
	job->outcome.status = frame->value;
	job->outcome.out_of_memory = details & EXIT_OUT_OF_MEMORY;
	job->outcome.stopped = details & EXIT_STOPPED;
	job->leaves_connection_fit = !(details & EXIT_LAST);
	return 0;
}

int job_await_end(struct vmm_job *job)
{
	struct frame frame;
	int result = channel_receive(&job->channel, &frame) ?: job_take_end(job, &frame);

	return !result && job->outcome.status ? -EPROTO : result;
}

int job_confirm(struct vmm_job *job)
{
	const struct winsize none = { 0 };

	return channel_send(&job->channel, FRAME_START, START_BACKGROUND, &none, sizeof(none)) ?: job_await_end(job);
}
