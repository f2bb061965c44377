/*
 * A request that takes time, such as a command in the sandbox. Its handler returns an exchange in place of a reply,
 * and the server goes on with other clients:
 *
 *	receive, for each piece of a raw body  ->  answer, until it has a reply  ->  read, if that reply streams
 *
 * None of these blocks. One that cannot go on fills in waits, and is called again when any of them is ready. Nothing is
 * read ahead of the client, so a slow client slows its own exchange and costs no memory. destroy comes last, or at any
 * point if the client goes away.
 */
#pragma once

#include <poll.h>
#include <sys/types.h>

#include "api/routes.h"

#define EXCHANGE_WAITS 4

struct exchange_ops {
	/* Returns how many bytes it took, or 0 to wait. Only for a route with a RAW body. */
	size_t (*receive)(struct exchange *exchange, const char *data, size_t length);

	/* Returns false to wait. */
	bool (*answer)(struct exchange *exchange, struct api_reply *reply);

	/* Returns the number of bytes, 0 at the end, or -EAGAIN to wait. Another error breaks the reply off. */
	ssize_t (*read)(struct exchange *exchange, char *buffer, size_t size);

	void (*destroy)(struct exchange *exchange);
};

struct exchange {
	const struct exchange_ops *ops;
	struct pollfd waits[EXCHANGE_WAITS]; /* one with no events, or with an fd of -1, is not in use */
};
