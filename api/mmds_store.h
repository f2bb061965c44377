/* The metadata service's JSON document. The main thread changes it while the server's thread reads it: a change
 * builds a new document and swaps it in. Only the main thread counts references, since jansson's counts do not order
 * a reader's last use before another thread's free. */
#pragma once

#include <jansson.h>
#include <pthread.h>

#include "base/error.h"

struct mmds_store {
	pthread_mutex_t lock; /* held to swap the document, and by another thread to read it */
	json_t *document;     /* NULL until the first put */
	size_t limit;         /* in bytes of compact JSON */
};

void mmds_store_init(struct mmds_store *store, size_t limit);
void mmds_store_destroy(struct mmds_store *store);

/* Replaces the document by a copy of any JSON value. -E2BIG (HTTP's 413) if that exceeds the limit. */
int mmds_store_put(struct mmds_store *store, const json_t *document, struct vmm_error *error);

/* Applies a merge patch (RFC 7396). -ENOENT before the first put, -E2BIG if the result exceeds the limit. */
int mmds_store_patch(struct mmds_store *store, const json_t *patch, struct vmm_error *error);

/* Returns a reference to the document, to read and then json_decref; or NULL while it is absent or null. */
json_t *mmds_store_get(struct mmds_store *store);

/* For other threads: lends the document, JSON's null if there is none, and holds changes back until its return. */
json_t *mmds_store_borrow(struct mmds_store *store);
void mmds_store_return(struct mmds_store *store);
