/*
 * libmicrohttpd waits for edges, and overlooks an end of file that arrives together with the last data. It would keep
 * that connection for ever, and a client that waits for the close would hang. Shutting our own reading side down
 * makes one more edge.
 */
#include "api/http.h"

#include <string.h>
#include <sys/socket.h>

#include "base/util.h"

struct http_client {
	LIST_ENTRY(http_client) link;
	int socket; /* -1 once its end has been pointed out */
};

void http_note_client(void *context, struct MHD_Connection *connection, void **state,
		      enum MHD_ConnectionNotificationCode event)
{
	struct http_clients *clients = context;
	struct http_client *client = *state;

	if (event == MHD_CONNECTION_NOTIFY_STARTED) {
		*state = client = malloc(sizeof(*client));
		if (!client)
			return;
		client->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
		LIST_INSERT_HEAD(clients, client, link);
	} else if (client) {
		LIST_REMOVE(client, link);
		free(client);
	}
}

size_t http_keep_escapes(UNUSED void *context, UNUSED struct MHD_Connection *connection, char *text)
{
	return strlen(text);
}

void http_run(struct MHD_Daemon *daemon, struct http_clients *clients)
{
	struct http_client *client;
	char byte;

	MHD_run(daemon);
	LIST_FOREACH(client, clients, link) {
		if (client->socket >= 0 && recv(client->socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0) {
			shutdown(client->socket, SHUT_RD);
			client->socket = -1;
		}
	}
}
