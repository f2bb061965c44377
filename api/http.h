/* Running a libmicrohttpd daemon from a loop of our own, in its MHD_USE_EPOLL mode. */
#pragma once

#include <microhttpd.h>
#include <stdbool.h>
#include <sys/queue.h>

/* How often in a row the daemon may claim to have work without bringing any of a request to its handler. */
#define HTTP_MAX_STALLS 1000

/* The options that every MHD_start_daemon takes. It is not strict, since from 1.0 on it would refuse a request with no
 * Host header, which clients written for Firecracker send. No proxy stands before us that could read a request
 * differently. */
#define HTTP_OPTIONS(clients)                                                                                          \
	MHD_OPTION_NOTIFY_CONNECTION, http_note_client, (clients), MHD_OPTION_URI_LOG_CALLBACK, http_take_query,       \
		(clients), MHD_OPTION_UNESCAPE_CALLBACK, http_keep_escapes, NULL, MHD_OPTION_STRICT_FOR_CLIENT, -1

/* Starts zeroed. */
struct http_clients {
	LIST_HEAD(, http_client) open;
	unsigned int stalls;
	bool keeps_queries; /* for http_query */
};

/* The handler of requests calls this each time. */
static inline void http_note_progress(struct http_clients *clients)
{
	clients->stalls = 0;
}

/* The callback for MHD_OPTION_NOTIFY_CONNECTION, with the struct http_clients as its context. */
void http_note_client(void *context, struct MHD_Connection *connection, void **state,
		      enum MHD_ConnectionNotificationCode event);

/* The callback for MHD_OPTION_UNESCAPE_CALLBACK that decodes nothing: a %00 would cut a path short. */
size_t http_keep_escapes(void *context, struct MHD_Connection *connection, char *text);

/* The callback for MHD_OPTION_URI_LOG_CALLBACK, with the same context. It hides the query from the daemon. */
void *http_take_query(void *context, const char *target, struct MHD_Connection *connection);

/* What follows the request's "?", as it was sent; the caller may write to it. NULL for a lack of memory. */
char *http_query(struct MHD_Connection *connection);

int http_socket(struct MHD_Connection *connection);

/* The path in the target of a request, which may be a whole URL (RFC 9112, 3.2.2). */
const char *http_path(const char *target);

/* In place of MHD_run. */
void http_run(struct MHD_Daemon *daemon, struct http_clients *clients);
