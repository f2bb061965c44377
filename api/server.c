#include "api/server.h"

#include <string.h>
#include <sys/socket.h>

#include "api/routes.h"
#include "base/clock.h"
#include "base/fd.h"

#define MAX_CONNECTIONS 512U
#define CONNECTION_BYTES ((size_t)8192) /* for a request's headers; every byte of it gets touched */
#define FINISH_NS NS_PER_S

enum { WAIT_DAEMON, WAIT_REFUSED, STANDING_WAITS };

/* A request, from its headers until its reply has been sent. */
struct upload {
	char *bytes;
	size_t length;
	json_t *query;
	struct pending *pending;
};

static struct api_reply refuse_size(const struct server *server)
{
	struct vmm_error error;

	error_format(&error, NULL, 0, "the body is larger than the limit of %zu bytes; see --http-api-max-payload-size",
		     server->payload_limit);
	return routes_refuse(MHD_HTTP_BAD_REQUEST, error.message);
}

/* The daemon closes a connection that it answers early, and a client that is still sending would get EPIPE instead
 * of the reason. So the socket is kept open, and server_turn drops the rest of the body. */
static enum MHD_Result refuse_early(struct server *server, struct MHD_Connection *connection, struct api_reply reply)
{
	fd_close(&server->refused);
	server->refused = fd_duplicate(http_socket(connection), NULL);
	return send_reply(connection, reply);
}

/* A chunked body gives no length beforehand. Past the limit it is only measured. */
static enum MHD_Result receive(const struct server *server, struct upload *upload, const char *data, size_t *length)
{
	if (range_fits(upload->length, *length, server->payload_limit)) {
		char *larger = realloc(upload->bytes, upload->length + *length);

		if (!larger)
			return MHD_NO;
		memcpy(larger + upload->length, data, *length);
		upload->bytes = larger;
	}
	upload->length += *length;
	*length = 0;
	return MHD_YES;
}

static int decode_parameter(json_t *query, const char *key, const char *escaped, struct vmm_error *error)
{
	AUTO_FREE char *value = strdup(escaped ? escaped : "");
	size_t length;

	if (!value)
		return error_no_memory(error);
	length = MHD_http_unescape(value);
	if (length != strlen(value))
		return error_set(error, EINVAL, "the parameter %.64s holds a NUL", key);
	if (json_object_get(query, key))
		return error_set(error, EINVAL, "the parameter %.64s is given twice", key);
	/* A path need not be UTF-8. */
	return json_object_set_new_nocheck(query, key, json_string_nocheck(value)) < 0 ? error_no_memory(error) : 0;
}

static int decode_query(char *text, json_t **query, struct vmm_error *error)
{
	int result = 0;

	*query = json_object();
	if (!text || !*query)
		return error_no_memory(error);
	for (char *plus = strchr(text, '+'); plus; plus = strchr(plus, '+'))
		*plus = ' ';
	while (!result && text && *text) {
		char *value = strsep(&text, "&");
		const char *key = strsep(&value, "=");

		result = decode_parameter(*query, key, value, error);
	}
	return result;
}

/* A raw body goes to its exchange as it comes, so its route is served now. */
static enum MHD_Result on_headers(struct server *server, struct MHD_Connection *connection, struct api_request *request,
				  struct upload *upload)
{
	const char *promised = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_CONTENT_LENGTH);
	enum body_kind kind = routes_body_kind(request);
	struct vmm_error error;
	struct api_reply reply;

	if (kind != RAW && promised && strtoull(promised, NULL, 10) > server->payload_limit)
		return refuse_early(server, connection, refuse_size(server));
	if ((kind == QUERY || kind == RAW) && decode_query(http_query(connection), &upload->query, &error) < 0)
		return refuse_early(server, connection, routes_refuse(MHD_HTTP_BAD_REQUEST, error.message));
	if (kind != RAW)
		return MHD_YES;
	request->query = upload->query;
	reply = routes_serve(server->api, request);
	if (!reply.exchange)
		return refuse_early(server, connection, reply);
	upload->pending = pending_create(&server->pendings, connection, reply.exchange);
	return upload->pending ? MHD_YES : MHD_NO;
}

/* Called once with the headers, then for each piece of the body, then until there is a reply. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *target,
				  const char *method, UNUSED const char *version, const char *data, size_t *length,
				  void **state)
{
	struct server *server = context;
	struct upload *upload = *state;
	struct api_request request = { .method = method, .path = http_path(target) };
	struct api_reply reply;

	http_note_progress(&server->clients);
	if (!upload) {
		*state = upload = calloc(1, sizeof(*upload));
		return upload ? on_headers(server, connection, &request, upload) : MHD_NO;
	}
	if (upload->pending)
		return pending_continue(upload->pending, data, length);
	if (*length)
		return receive(server, upload, data, length);
	if (upload->length > server->payload_limit)
		return send_reply(connection, refuse_size(server));

	request.body = upload->bytes;
	request.length = upload->length;
	request.query = upload->query;
	request.connection = http_socket(connection);
	reply = routes_serve(server->api, &request);
	if (!reply.exchange)
		return send_reply(connection, reply);
	upload->pending = pending_create(&server->pendings, connection, reply.exchange);
	return upload->pending ? pending_continue(upload->pending, data, length) : MHD_NO;
}

static void on_completed(UNUSED void *context, UNUSED struct MHD_Connection *connection, void **state,
			 UNUSED enum MHD_RequestTerminationCode reason)
{
	struct upload *upload = *state;

	if (!upload)
		return;
	pending_destroy(upload->pending);
	json_decref(upload->query);
	free(upload->bytes);
	free(upload);
	*state = NULL;
}

static void drain_refused(struct server *server)
{
	char rest[2 * KIB];

	if (recv(server->refused, rest, sizeof(rest), MSG_DONTWAIT) <= 0)
		fd_close(&server->refused);
}

static int start_daemon(struct server *server, struct vmm_error *error)
{
	/* A Date header would have the C library open the time zone's file. */
	unsigned int flags = MHD_USE_EPOLL | MHD_USE_SUPPRESS_DATE_NO_CLOCK;

	/* Only a sandbox's requests wait. The flag takes an eventfd, which a plain VM's filter forbids. */
	if (server->api->sandbox || !api_started(server->api))
		flags |= MHD_ALLOW_SUSPEND_RESUME;
	server->clients.keeps_queries = true;
	server->pendings.clients = &server->clients;
	server->daemon = MHD_start_daemon(
		flags, 0, NULL, NULL, on_request, server, MHD_OPTION_LISTEN_SOCKET, server->listener,
		MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES,
		MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, HTTP_OPTIONS(&server->clients), MHD_OPTION_END);
	return server->daemon ? 0 : error_errno(error, "cannot start the API's server");
}

/* Whether there is work already, so that poll must not wait. */
static bool is_busy(const struct server *server)
{
	MHD_UNSIGNED_LONG_LONG timeout;

	return server->daemon && MHD_get_timeout(server->daemon, &timeout) == MHD_YES;
}

/* Returns their number. */
static int list_waits(struct server *server, const struct pollfd *own, size_t own_count, struct vmm_error *error)
{
	size_t most = STANDING_WAITS + own_count + server->pendings.count * PENDING_WAITS;
	struct pollfd *waits = server->waits;

	if (most > server->wait_capacity) {
		waits = reallocarray(waits, most, sizeof(*waits));
		if (!waits)
			return error_no_memory(error);
		server->waits = waits;
		server->wait_capacity = most;
	}
	for (size_t i = 0; i < own_count; i++)
		waits[STANDING_WAITS + i] = own[i];
	waits[WAIT_DAEMON] = (struct pollfd){ .fd = server->listener, .events = POLLIN };
	waits[WAIT_REFUSED] = (struct pollfd){ .fd = server->refused, .events = POLLIN };
	if (server->daemon)
		waits[WAIT_DAEMON].fd = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
	return (int)(STANDING_WAITS + own_count +
		     pendings_list_waits(&server->pendings, waits + STANDING_WAITS + own_count));
}

int server_turn(struct server *server, struct pollfd *own, size_t own_count, int timeout_ms, struct vmm_error *error)
{
	int result = list_waits(server, own, own_count, error);
	struct pollfd *waits = server->waits;

	if (result < 0)
		return result;
	if (poll(waits, (nfds_t)result, is_busy(server) ? 0 : timeout_ms) < 0)
		return errno == EINTR ? 0 : error_errno(error, "cannot wait for clients and the guest");
	for (size_t i = 0; i < own_count; i++)
		own[i] = waits[STANDING_WAITS + i];
	if (waits[WAIT_REFUSED].revents)
		drain_refused(server);
	result = !server->daemon && waits[WAIT_DAEMON].revents ? start_daemon(server, error) : 0;
	if (!server->daemon)
		return result;
	pendings_resume(&server->pendings, waits + STANDING_WAITS + own_count);
	http_run(server->daemon, &server->clients);
	api_resume_if_owed(server->api);
	return 0;
}

int server_finish(struct server *server, struct vmm_error *error)
{
	uint64_t now = clock_now();
	uint64_t deadline = now + FINISH_NS;
	int result = 0;

	for (; !result && now < deadline && (is_busy(server) || server->pendings.count); now = clock_now())
		result = server_turn(server, NULL, 0, (int)((deadline - now) / NS_PER_MS) + 1, error);
	return result;
}
