/* Running a libmicrohttpd daemon from a loop of our own, in its MHD_USE_EPOLL mode. */
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>

/* The open connections. Starts zeroed. */
LIST_HEAD(http_clients, http_client);

/* The callback for MHD_OPTION_NOTIFY_CONNECTION, with the struct http_clients as its context. */
void http_note_client(void *context, struct MHD_Connection *connection, void **state,
		      enum MHD_ConnectionNotificationCode event);

/* The callback for MHD_OPTION_UNESCAPE_CALLBACK that decodes nothing: a %00 would cut a path short. */
size_t http_keep_escapes(void *context, struct MHD_Connection *connection, char *text);

/* In place of MHD_run. */
void http_run(struct MHD_Daemon *daemon, struct http_clients *clients);
