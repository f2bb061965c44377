/* The metadata service's HTTP, on a thread of its own, since what it parses comes from the guest. The thread holds
 * only the sockets from vmm_mmds_open, and needs to open no file. */
#pragma once

#include "api/mmds_store.h"

struct mmds_server;

struct mmds_server_options {
	struct vmm *vm;
	struct mmds_store *store;
	/* Optional. Runs first on the new thread, to confine it. A negative errno fails the start. */
	int (*thread_start)(void);
};

/* Call it after vmm_start or vmm_snapshot_load; a guest that connects sooner is kept waiting. It returns once the
 * thread has been through thread_start. For a VM without the service it sets *server to NULL and succeeds. */
int mmds_server_start(const struct mmds_server_options *options, struct mmds_server **server, struct vmm_error *error);

/* Ends the thread and frees the server. Call it before vmm_destroy. Accepts NULL. */
void mmds_server_stop(struct mmds_server *server);

/* Visits the server's part of the "mmds" group. Call it straight after vmm_read_counters, which ends with the rest of
 * that group. Accepts NULL. */
void mmds_server_read_counters(struct mmds_server *server,
			       void (*visit)(void *context, const struct vmm_counter *counter), void *context);
