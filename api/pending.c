#include "api/pending.h"

#include <string.h>

#include "api/firecracker.h"

#define BLOCK_BYTES (16 * KIB) /* of a streamed reply to an HTTP/1.0 client, which cannot take chunks */

struct pending {
	LIST_ENTRY(pending) link;
	struct pendings *all;
	struct MHD_Connection *connection;
	struct exchange *exchange;
	size_t wait_count; /* in the last list */
	bool client_gone;
	bool has_idled; /* the daemon has seen the whole request go unanswered */
};

/* Takes response, which may be NULL. */
static enum MHD_Result queue(struct MHD_Connection *connection, struct MHD_Response *response, struct api_reply reply)
{
	enum MHD_Result result;

	if (!response)
		return MHD_NO;
	if (reply.body || reply.streams)
		MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, reply.content_type);
	if (as_firecracker())
		MHD_add_response_header(response, MHD_HTTP_HEADER_SERVER, "Firecracker API");
	if (reply.deprecated)
		MHD_add_response_header(response, "Deprecation", "true");
	result = MHD_queue_response(connection, reply.status, response);
	MHD_destroy_response(response);
	return result;
}

enum MHD_Result send_reply(struct MHD_Connection *connection, struct api_reply reply)
{
	struct MHD_Response *response =
		MHD_create_response_from_buffer(reply.body ? strlen(reply.body) : 0, reply.body, MHD_RESPMEM_MUST_FREE);

	if (!response)
		free(reply.body);
	return queue(connection, response, reply);
}

struct pending *pending_create(struct pendings *all, struct MHD_Connection *connection, struct exchange *exchange)
{
	struct pending *pending = malloc(sizeof(*pending));

	if (!pending) {
		exchange->ops->destroy(exchange);
		return NULL;
	}
	*pending = (struct pending){ .all = all, .connection = connection, .exchange = exchange };
	all->count++;
	return pending;
}

/* libmicrohttpd never ends a connection that is suspended, so this one is in no list. */
void pending_destroy(struct pending *pending)
{
	if (!pending)
		return;
	pending->exchange->ops->destroy(pending->exchange);
	pending->all->count--;
	free(pending);
}

static void suspend(struct pending *pending)
{
	MHD_suspend_connection(pending->connection);
	LIST_INSERT_HEAD(&pending->all->suspended, pending, link);
}

static ssize_t read_reply(void *context, UNUSED uint64_t position, char *buffer, size_t size)
{
	struct pending *pending = context;
	ssize_t count = pending->client_gone ? -EPIPE : pending->exchange->ops->read(pending->exchange, buffer, size);

	http_note_progress(pending->all->clients);
	if (count == -EAGAIN) {
		suspend(pending);
		return 0;
	}
	if (count < 0)
		return MHD_CONTENT_READER_END_WITH_ERROR;
	return count ? count : MHD_CONTENT_READER_END_OF_STREAM;
}

enum MHD_Result pending_continue(struct pending *pending, const char *data, size_t *length)
{
	struct exchange *exchange = pending->exchange;
	struct api_reply reply;

	if (pending->client_gone)
		return MHD_NO;
	while (*length) {
		size_t taken = exchange->ops->receive(exchange, data, *length);

		if (!taken) {
			suspend(pending);
			return MHD_YES;
		}
		data += taken;
		*length -= taken;
		if (!*length)
			return MHD_YES;
	}
	/* If it were suspended at once, the daemon would wake up still reading. It would then hang up on a client that
	 * has only stopped sending. Left alone for one turn, it stops reading and asks again. */
	if (!exchange->ops->answer(exchange, &reply)) {
		if (pending->has_idled)
			suspend(pending);
		pending->has_idled = true;
		return MHD_YES;
	}
	if (!reply.streams)
		return send_reply(pending->connection, reply);
	return queue(pending->connection,
		     MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, BLOCK_BYTES, read_reply, pending, NULL),
		     reply);
}

/* With no events, poll reports only that a client has closed its socket. One that has merely stopped sending still
 * wants its reply. */
size_t pendings_list_waits(const struct pendings *all, struct pollfd *waits)
{
	struct pending *pending;
	size_t count = 0;

	LIST_FOREACH(pending, &all->suspended, link) {
		const struct pollfd *wanted = pending->exchange->waits;
		size_t first = count;

		waits[count++] = (struct pollfd){ .fd = http_socket(pending->connection) };
		for (size_t i = 0; i < EXCHANGE_WAITS; i++)
			if (wanted[i].events && wanted[i].fd >= 0)
				waits[count++] = wanted[i];
		pending->wait_count = count - first;
	}
	return count;
}

void pendings_resume(struct pendings *all, const struct pollfd *waits)
{
	struct pending *next;

	for (struct pending *pending = LIST_FIRST(&all->suspended); pending; pending = next) {
		bool is_ready = false;

		next = LIST_NEXT(pending, link);
		pending->client_gone = waits[0].revents;
		for (size_t i = 0; i < pending->wait_count; i++)
			is_ready |= waits[i].revents != 0;
		waits += pending->wait_count;
		if (is_ready) {
			LIST_REMOVE(pending, link);
			MHD_resume_connection(pending->connection);
		}
	}
}
