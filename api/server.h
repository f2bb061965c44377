/* HTTP on the API's socket, driven by the main thread's poll. */
#pragma once

#include <poll.h>

#include "api/api.h"
#include "api/pending.h"

struct server {
	/* Set by the caller. */
	struct api *api;
	size_t payload_limit;
	int listener; /* -1 for no API at all */
	int refused;  /* -1 */

	struct MHD_Daemon *daemon; /* made for the first client, so that a start does not wait for it */
	struct http_clients clients;
	struct pendings pendings;
	struct pollfd *waits;
	size_t wait_capacity;
};

/* Waits until there is something to do, one of the caller's own descriptors is ready or timeout_ms have passed, and
 * serves whatever has come. */
int server_turn(struct server *server, struct pollfd *own, size_t own_count, int timeout_ms, struct vmm_error *error);

/* Serves until the requests that are under way have their replies, for a second at most. */
int server_finish(struct server *server, struct vmm_error *error);
