/* GET and PUT /sandbox/files. A file's bytes pass through one socket pair, between the client and the job. */
#include <string.h>
#include <sys/socket.h>

#include "api/sandbox.h"
#include "base/fd.h"
#include "base/number.h"

#define MAX_MODE 0777

struct query {
	const char *path;
	const char *user;
	const char *mode;
};

struct transfer {
	struct exchange exchange;
	struct api *api;
	struct followed_job job;
	int fd; /* our end of the file's bytes; -1 after their end */
};

static struct transfer *transfer_of(struct exchange *exchange)
{
	return CONTAINER_OF(exchange, struct transfer, exchange);
}

static void wait_for(struct transfer *transfer, short events)
{
	transfer->exchange.waits[0] = (struct pollfd){ .fd = transfer->fd, .events = events };
	transfer->exchange.waits[1] = job_end_event(&transfer->job);
}

/* The reply to a job that has ended. */
static struct api_reply conclude(const struct transfer *transfer)
{
	const struct followed_job *job = &transfer->job;
	unsigned int status = 500;

	if (job->result >= 0)
		return (struct api_reply){ .status = 204 };
	if (job->outcome.refused)
		status = job->result == -ENOENT ? 404 : 400;
	return encoder_refuse(transfer->api->encoder, status, job->error.message);
}

/* The job goes first: to a put, the stream's end would mean that the file is whole. */
static void destroy(struct exchange *exchange)
{
	struct transfer *transfer = transfer_of(exchange);

	vmm_sandbox_release(transfer->job.job);
	fd_close(&transfer->fd);
	free(transfer);
}

static int begin_copy(struct call *call, const struct exchange_ops *ops, struct vmm_copy *copy, struct vmm_error *error)
{
	struct vmm_sandbox *sandbox = call->api->sandbox;
	struct transfer *transfer = malloc(sizeof(*transfer));
	AUTO_CLOSE int theirs = -1;
	int result;

	if (!transfer)
		return error_no_memory(error);
	*transfer = (struct transfer){ .exchange.ops = ops, .api = call->api, .fd = -1 };
	result = open_stream(&transfer->fd, &theirs, error);
	copy->size = sizeof(*copy);
	copy->kind = VMM_COPY_STREAM;
	copy->fd = theirs;
	if (!result && ops->receive)
		result = vmm_sandbox_put(sandbox, copy, &transfer->job.job, error);
	else if (!result)
		result = vmm_sandbox_get(sandbox, copy, &transfer->job.job, error);
	if (result < 0 && error->field && strcmp(error->field, "guest_path") == 0)
		error->field = "path";
	if (result < 0)
		destroy(&transfer->exchange);
	else
		call->exchange = &transfer->exchange;
	return result;
}

/* ---- GET /sandbox/files ---- */

/* Returns the number of bytes, 0 once the job has ended and all are read, or -EAGAIN. */
static ssize_t receive_from_job(struct transfer *transfer, char *buffer, size_t size, int flags)
{
	for (;;) {
		bool had_ended = transfer->job.ended;
		ssize_t count = transfer->fd < 0 ? 0 : recv(transfer->fd, buffer, size, flags | MSG_DONTWAIT);

		if (count > 0)
			return count;
		if (!count)
			fd_close(&transfer->fd);
		if (had_ended)
			return 0;
		wait_for(transfer, POLLIN);
		if (!job_has_ended(&transfer->job))
			return -EAGAIN;
	}
}

/* The status waits for the first byte, since there may be no such file. */
static bool answer_get(struct exchange *exchange, struct api_reply *reply)
{
	struct transfer *transfer = transfer_of(exchange);
	char first;

	if (receive_from_job(transfer, &first, 1, MSG_PEEK) < 0)
		return false;
	if (transfer->job.ended && transfer->job.result < 0)
		*reply = conclude(transfer);
	else
		*reply = (struct api_reply){ .status = 200,
					     .content_type = "application/octet-stream",
					     .streams = true };
	return true;
}

static ssize_t read_file(struct exchange *exchange, char *buffer, size_t size)
{
	struct transfer *transfer = transfer_of(exchange);
	ssize_t count = receive_from_job(transfer, buffer, size, 0);

	return !count && transfer->job.result < 0 ? -EIO : count;
}

int get_sandbox_file(struct call *call, struct vmm_error *error)
{
	static const struct exchange_ops ops = { .answer = answer_get, .read = read_file, .destroy = destroy };
	static const struct field fields[] = { FIELD(query, path, .flags = REQUIRED), { 0 } };
	struct query query = { 0 };
	int result = schema_decode(fields, call->body, &query, error);

	if (result < 0)
		return result;
	return begin_copy(call, &ops, &(struct vmm_copy){ .guest_path = query.path, .limit = UINT64_MAX }, error);
}

/* ---- PUT /sandbox/files ---- */

/* Once the job has failed the rest is dropped, since the reply can only follow the whole request. */
static size_t send_to_job(struct exchange *exchange, const char *data, size_t length)
{
	struct transfer *transfer = transfer_of(exchange);
	ssize_t count = transfer->job.ended ? -1 : send(transfer->fd, data, length, MSG_DONTWAIT | MSG_NOSIGNAL);

	if (count > 0)
		return (size_t)count;
	wait_for(transfer, errno == EPIPE || errno == ECONNRESET ? 0 : POLLOUT);
	return job_has_ended(&transfer->job) ? length : 0;
}

static bool answer_put(struct exchange *exchange, struct api_reply *reply)
{
	struct transfer *transfer = transfer_of(exchange);

	fd_close(&transfer->fd);
	wait_for(transfer, 0);
	if (!job_has_ended(&transfer->job))
		return false;
	*reply = conclude(transfer);
	return true;
}

static int decode_mode(const char *text, uint32_t *mode, struct vmm_error *error)
{
	uint64_t number;

	if (!number_parse(text, 8, MAX_MODE, &number) || !number)
		return error_field(error, "mode", EINVAL, "\"%.16s\" is not an octal number from 1 to %o", text,
				   MAX_MODE);
	*mode = (uint32_t)number;
	return 0;
}

static bool names_directory(const char *path)
{
	return *path && path[strlen(path) - 1] == '/';
}

int put_sandbox_file(struct call *call, struct vmm_error *error)
{
	static const struct exchange_ops ops = { .receive = send_to_job, .answer = answer_put, .destroy = destroy };
	static const struct field fields[] = {
		FIELD(query, path, .flags = REQUIRED),
		FIELD(query, user),
		FIELD(query, mode),
		{ 0 },
	};
	struct query query = { .path = "" };
	struct vmm_copy copy = { 0 };
	int result = schema_decode(fields, call->body, &query, error);

	if (!result && query.mode)
		result = decode_mode(query.mode, &copy.mode, error);
	if (result < 0)
		return result;
	if (names_directory(query.path))
		return error_field(error, "path", EISDIR, "it ends with a slash; add the file's name");
	copy.guest_path = query.path;
	copy.user = query.user;
	return begin_copy(call, &ops, &copy, error);
}
