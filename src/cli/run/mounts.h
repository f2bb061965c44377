/* The values of -v and --disk. */
#pragma once

#include "base/error.h"

/* Starts zeroed. What it allocates lasts as long as the process. */
struct mount_list {
	size_t count;
	bool has_writable;
	struct vmm_mount items[VMM_SANDBOX_MAX_MOUNTS];
	const struct vmm_mount *list[VMM_SANDBOX_MAX_MOUNTS + 1]; /* ends with NULL */
};

/* "HOST:GUEST[:OPTION,...]" */
int mount_list_add(struct mount_list *mounts, const char *text, struct vmm_error *error);
