/*
 * libmicrohttpd waits for edges, and overlooks an end of file that arrives together with the last data. It would keep
 * that connection for ever, and a client that waits for the close would hang. Shutting our own reading side down
 * makes one more edge.
 *
 * Versions before 1.0 ask to be run again at once, for ever, when a chunk-size line fills a connection's buffer. They
 * do not tell which connection that is, so all are then hung up.
 *
 * Version 1.0.1 can take a query's last argument for a header, and then write to address 1. So it never sees a query.
 */
#include "api/http.h"

#include <string.h>
#include <sys/socket.h>

#include "base/util.h"

struct http_client {
	LIST_ENTRY(http_client) link;
	int socket;
	char *query; /* of the latest request */
	bool ended;  /* and that has been pointed out */
};

int http_socket(struct MHD_Connection *connection)
{
	return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

const char *http_path(const char *target)
{
	static const char scheme[] = "http://";

	return strncmp(target, scheme, strlen(scheme)) == 0 ? strchrnul(target + strlen(scheme), '/') : target;
}

void http_note_client(void *context, struct MHD_Connection *connection, void **state,
		      enum MHD_ConnectionNotificationCode event)
{
	struct http_clients *clients = context;
	struct http_client *client = *state;

	if (event == MHD_CONNECTION_NOTIFY_STARTED) {
		*state = client = calloc(1, sizeof(*client));
		if (!client)
			return;
		client->socket = http_socket(connection);
		LIST_INSERT_HEAD(&clients->open, client, link);
	} else if (client) {
		LIST_REMOVE(client, link);
		free(client->query);
		free(client);
	}
}

static struct http_client *client_of(struct MHD_Connection *connection)
{
	return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

void *http_take_query(void *context, const char *target, struct MHD_Connection *connection)
{
	const struct http_clients *clients = context;
	struct http_client *client = client_of(connection);
	char *mark = (char *)strchr(target, '?');

	if (client && clients->keeps_queries) {
		free(client->query);
		client->query = strdup(mark ? mark + 1 : "");
	}
	if (mark)
		mark[1] = '\0';
	return NULL;
}

char *http_query(struct MHD_Connection *connection)
{
	struct http_client *client = client_of(connection);

	return client ? client->query : NULL;
}

size_t http_keep_escapes(UNUSED void *context, UNUSED struct MHD_Connection *connection, char *text)
{
	return strlen(text);
}

static void hang_up_if_stalled(struct MHD_Daemon *daemon, struct http_clients *clients)
{
	MHD_UNSIGNED_LONG_LONG due_ms;
	struct http_client *client;

	if (MHD_get_timeout(daemon, &due_ms) == MHD_NO || due_ms) {
		clients->stalls = 0;
	} else if (++clients->stalls == HTTP_MAX_STALLS) {
		clients->stalls = 0;
		LIST_FOREACH(client, &clients->open, link)
			shutdown(client->socket, SHUT_RDWR);
	}
}

void http_run(struct MHD_Daemon *daemon, struct http_clients *clients)
{
	struct http_client *client;
	char byte;

	MHD_run(daemon);
	hang_up_if_stalled(daemon, clients);
	LIST_FOREACH(client, &clients->open, link) {
		if (!client->ended && recv(client->socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0) {
			shutdown(client->socket, SHUT_RD);
			client->ended = true;
		}
	}
}
