#include "api/server.h"

#include <string.h>
#include <sys/socket.h>

#include "api/routes.h"
#include "base/fd.h"

#define MAX_CONNECTIONS 512U
#define CONNECTION_BYTES ((size_t)8192) /* for a request's headers; every byte of it gets touched */

struct upload {
	char *bytes;
	size_t length;
};

static enum MHD_Result send_reply(struct MHD_Connection *connection, struct api_reply reply)
{
	struct MHD_Response *response =
		MHD_create_response_from_buffer(reply.body ? strlen(reply.body) : 0, reply.body, MHD_RESPMEM_MUST_FREE);
	enum MHD_Result result;

	if (!response) {
		free(reply.body);
		return MHD_NO;
	}
	if (reply.body)
		MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, reply.content_type);
	if (reply.deprecated)
		MHD_add_response_header(response, "Deprecation", "true");
	result = MHD_queue_response(connection, reply.status, response);
	MHD_destroy_response(response);
	return result;
}

static struct api_reply refuse_size(const struct server *server)
{
	struct vmm_error error;

	error_format(&error, NULL, 0, "the body is larger than the limit of %zu bytes; see --http-api-max-payload-size",
		     server->payload_limit);
	return routes_refuse(MHD_HTTP_BAD_REQUEST, error.message);
}

/* The daemon closes a connection that it answers early, and a client that is still sending would get EPIPE instead
 * of the reason. So the socket is kept open, and server_run drops the rest of the body. */
static enum MHD_Result refuse_early(struct server *server, struct MHD_Connection *connection)
{
	fd_close(&server->refused);
	server->refused =
		fd_duplicate(MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, NULL);
	return send_reply(connection, refuse_size(server));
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

/* A request line may hold a whole URL (RFC 9112, 3.2.2). */
static const char *path_of(const char *target)
{
	static const char scheme[] = "http://";

	return strncmp(target, scheme, strlen(scheme)) == 0 ? strchrnul(target + strlen(scheme), '/') : target;
}

/* Called once with the headers, then for each piece of the body, then once more. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *target,
				  const char *method, UNUSED const char *version, const char *data, size_t *length,
				  void **state)
{
	struct server *server = context;
	struct upload *upload = *state;
	struct api_request request = { .method = method, .path = path_of(target) };

	http_note_progress(&server->clients);
	if (!upload) {
		const char *promised =
			MHD_lookup_connection_value(connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_CONTENT_LENGTH);

		if (promised && strtoull(promised, NULL, 10) > server->payload_limit)
			return refuse_early(server, connection);
		*state = calloc(1, sizeof(*upload));
		return *state ? MHD_YES : MHD_NO;
	}
	if (*length)
		return receive(server, upload, data, length);
	if (upload->length > server->payload_limit)
		return send_reply(connection, refuse_size(server));
	request.body = upload->bytes;
	request.length = upload->length;
	return send_reply(connection, routes_serve(server->api, &request));
}

static void on_completed(UNUSED void *context, UNUSED struct MHD_Connection *connection, void **state,
			 UNUSED enum MHD_RequestTerminationCode reason)
{
	struct upload *upload = *state;

	if (upload)
		free(upload->bytes);
	free(upload);
	*state = NULL;
}

bool server_prepare(const struct server *server, struct pollfd waits[SERVER_POLL_COUNT])
{
	MHD_UNSIGNED_LONG_LONG timeout;

	waits[0] = (struct pollfd){ .fd = server->listener, .events = POLLIN };
	waits[1] = (struct pollfd){ .fd = server->refused, .events = POLLIN };
	if (!server->daemon)
		return false;
	waits[0].fd = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
	return MHD_get_timeout(server->daemon, &timeout) == MHD_YES;
}

static void drain_refused(struct server *server)
{
	char rest[2 * KIB];

	if (recv(server->refused, rest, sizeof(rest), MSG_DONTWAIT) <= 0)
		fd_close(&server->refused);
}

int server_run(struct server *server, const struct pollfd waits[SERVER_POLL_COUNT], struct vmm_error *error)
{
	if (waits[1].revents)
		drain_refused(server);
	if (!server->daemon && !waits[0].revents)
		return 0;
	/* A Date header would have the C library open the time zone's file. */
	if (!server->daemon)
		server->daemon = MHD_start_daemon(
			MHD_USE_EPOLL | MHD_USE_SUPPRESS_DATE_NO_CLOCK, 0, NULL, NULL, on_request, server,
			MHD_OPTION_LISTEN_SOCKET, server->listener, MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
			MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES, MHD_OPTION_NOTIFY_COMPLETED, on_completed,
			NULL, MHD_OPTION_UNESCAPE_CALLBACK, http_keep_escapes, NULL, MHD_OPTION_NOTIFY_CONNECTION,
			http_note_client, &server->clients, HTTP_LENIENT, MHD_OPTION_END);
	if (!server->daemon)
		return error_errno(error, "cannot start the API's server");
	http_run(server->daemon, &server->clients);
	api_resume_if_owed(server->api);
	return 0;
}
