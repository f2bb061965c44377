/* HTTP on the API's socket, driven by the main thread's poll. */
#pragma once

#include <poll.h>

#include "api/api.h"
#include "api/http.h"

#define SERVER_POLL_COUNT 2

struct server {
	/* Set by the caller. */
	struct api *api;
	size_t payload_limit;
	int listener; /* -1 for no API at all */
	int refused;  /* -1 */

	struct MHD_Daemon *daemon; /* made for the first client, so that a start does not wait for it */
	struct http_clients clients;
};

/* Fills in what to wait for. Returns whether there is work already, so that poll must not wait. */
bool server_prepare(const struct server *server, struct pollfd waits[SERVER_POLL_COUNT]);

/* Serves whatever has come. It fails only if the daemon cannot be made. */
int server_run(struct server *server, const struct pollfd waits[SERVER_POLL_COUNT], struct vmm_error *error);
