/* The requests that wait for the whole sandbox: for its boot, for a template of it, and for its stop. */
#include <string.h>

#include "api/sandbox.h"
#include "base/number.h"

struct waiter {
	struct exchange exchange;
	struct api *api;
	struct followed_job sync; /* before a template is saved */
	char template_dir[];
};

static const struct api_reply done = { .status = 204 };

static struct waiter *waiter_of(struct exchange *exchange)
{
	return CONTAINER_OF(exchange, struct waiter, exchange);
}

static void destroy(struct exchange *exchange)
{
	struct waiter *waiter = waiter_of(exchange);

	vmm_sandbox_release(waiter->sync.job);
	free(waiter);
}

static int begin(struct call *call, const struct exchange_ops *ops, const char *template_dir, struct vmm_error *error)
{
	size_t size = strlen(template_dir) + 1;
	struct waiter *waiter = malloc(sizeof(*waiter) + size);

	if (!waiter)
		return error_no_memory(error);
	*waiter = (struct waiter){ .exchange.ops = ops, .api = call->api };
	memcpy(waiter->template_dir, template_dir, size);
	call->exchange = &waiter->exchange;
	return 0;
}

/* ---- The reply to PUT /sandbox ---- */

static bool answer_ready(struct exchange *exchange, struct api_reply *reply)
{
	struct api *api = waiter_of(exchange)->api;
	struct pollfd *waits = exchange->waits;
	struct vmm_error error;

	waits[0] = (struct pollfd){ .fd = vmm_sandbox_ready_fd(api->sandbox), .events = POLLIN };
	waits[1] = (struct pollfd){ .fd = vmm_sandbox_event_fd(api->sandbox), .events = POLLIN };
	if (poll(waits, 2, 0) <= 0)
		return false;
	if (schema_name_field(vmm_sandbox_check(api->sandbox, &error), &error) < 0 ||
	    vmm_sandbox_check_network(api->sandbox, &error) < 0)
		*reply = encoder_refuse(api->encoder, 500, error.message);
	else
		*reply = done;
	return true;
}

int reply_when_ready(struct call *call, struct vmm_error *error)
{
	static const struct exchange_ops ops = { .answer = answer_ready, .destroy = destroy };

	return begin(call, &ops, "", error);
}

/* ---- PUT /sandbox/template ---- */

static bool answer_save(struct exchange *exchange, struct api_reply *reply)
{
	struct waiter *waiter = waiter_of(exchange);
	struct followed_job *sync = &waiter->sync;
	struct api *api = waiter->api;

	exchange->waits[0] = job_end_event(sync);
	if (!job_has_ended(sync))
		return false;
	if (sync->result < 0 || vmm_sandbox_check_network(api->sandbox, &sync->error) < 0)
		*reply = encoder_refuse(api->encoder, 500, sync->error.message);
	else if (vmm_sandbox_save(api->sandbox, waiter->template_dir, &sync->error) < 0)
		*reply = encoder_refuse(api->encoder, 400, sync->error.message);
	else
		*reply = done;
	return true;
}

int put_sandbox_template(struct call *call, struct vmm_error *error)
{
	struct body {
		const char *path;
	} body = { "" };
	static const struct field fields[] = { FIELD(body, path, .flags = REQUIRED), { 0 } };
	static const struct exchange_ops ops = { .answer = answer_save, .destroy = destroy };
	int result = schema_decode(fields, call->body, &body, error);

	if (result < 0)
		return result;
	if (!*body.path)
		return error_field(error, "path", EINVAL, "it is empty");
	if (call_config(call)->state == VMM_PAUSED)
		return error_set(error, EINVAL, "the guest has to write its disk first; resume it with PATCH /vm");
	result = begin(call, &ops, body.path, error);
	if (result < 0)
		return result;
	result = vmm_sandbox_sync(call->api->sandbox, &waiter_of(call->exchange)->sync.job, error);
	if (result < 0)
		destroy(call->exchange);
	return result;
}

/* ---- DELETE /sandbox. The job is the process's, so that the stop goes on without its client. ---- */

int sandbox_begin_stop(struct api *api, uint32_t grace_ms, struct vmm_error *error)
{
	int result = vmm_resume(api->vm, error);

	if (result < 0 || api->sandbox_stop)
		return result;
	return vmm_sandbox_stop(api->sandbox, grace_ms, &api->sandbox_stop, error);
}

int sandbox_stop_result(const struct api *api, struct vmm_error *error)
{
	int result = vmm_sandbox_wait(api->sandbox_stop, 0, NULL, error);

	/* An agent that cannot stop has no disk that lasts, either. */
	return result == -EPROTONOSUPPORT ? 0 : result;
}

static bool answer_stop(struct exchange *exchange, struct api_reply *reply)
{
	struct api *api = waiter_of(exchange)->api;
	struct vmm_error error;

	exchange->waits[0] = (struct pollfd){ .fd = vmm_sandbox_job_fd(api->sandbox_stop), .events = POLLIN };
	if (poll(exchange->waits, 1, 0) <= 0)
		return false;
	*reply = sandbox_stop_result(api, &error) < 0 ? encoder_refuse(api->encoder, 500, error.message) : done;
	return true;
}

static int decode_grace(const char *text, uint32_t *grace_ms, struct vmm_error *error)
{
	uint64_t number;

	if (!number_parse(text, 10, UINT32_MAX, &number))
		return error_field(error, "grace_ms", EINVAL, "\"%.16s\" is not a number from 0 to %u", text,
				   UINT32_MAX);
	*grace_ms = (uint32_t)number;
	return 0;
}

int stop_sandbox(struct call *call, struct vmm_error *error)
{
	struct query {
		const char *grace_ms;
	} query = { 0 };
	static const struct field fields[] = { FIELD(query, grace_ms), { 0 } };
	static const struct exchange_ops ops = { .answer = answer_stop, .destroy = destroy };
	uint32_t grace_ms = DEFAULT_GRACE_MS;
	int result = schema_decode(fields, call->body, &query, error);

	if (!result && query.grace_ms)
		result = decode_grace(query.grace_ms, &grace_ms, error);
	if (!result)
		result = sandbox_begin_stop(call->api, grace_ms, error);
	return result ?: begin(call, &ops, "", error);
}
