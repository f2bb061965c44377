/* Drives an exchange from libmicrohttpd's callbacks. While the exchange waits, its connection is suspended, and the
 * server polls for both. */
#pragma once

#include "api/exchange.h"
#include "api/http.h"

#define PENDING_WAITS (EXCHANGE_WAITS + 1)

struct pendings {
	LIST_HEAD(, pending) suspended;
	size_t count; /* of all, suspended or not */
	struct http_clients *clients;
};

/* Takes the exchange, and destroys it if it returns NULL for want of memory. */
struct pending *pending_create(struct pendings *all, struct MHD_Connection *connection, struct exchange *exchange);

/* Accepts NULL. */
void pending_destroy(struct pending *pending);

/* For each further call of the request's handler, with its arguments. */
enum MHD_Result pending_continue(struct pending *pending, const char *data, size_t *length);

/* Fills in at most PENDING_WAITS for each, and returns their number. */
size_t pendings_list_waits(const struct pendings *all, struct pollfd *waits);

/* After the poll: resumes those that can go on, and those whose client has gone. */
void pendings_resume(struct pendings *all, const struct pollfd *waits);

/* Sends a reply that is whole, and frees its body. */
enum MHD_Result send_reply(struct MHD_Connection *connection, struct api_reply reply);
