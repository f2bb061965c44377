/* The keys "shares" and "disks" of PUT /sandbox. */
#pragma once

#include "api/schema.h"

/* Starts zeroed. Its strings belong to the document. */
struct decoded_mounts {
	size_t count;
	struct vmm_mount items[VMM_SANDBOX_MAX_MOUNTS];
	const struct vmm_mount *list[VMM_SANDBOX_MAX_MOUNTS + 1]; /* ends with NULL */
};

/* list is the value of key, or NULL. */
int decode_mounts(const char *key, json_t *list, struct decoded_mounts *mounts, struct vmm_error *error);
