/* The lists in a sandbox's settings, as the library takes them. The API and the command line build them alike. */
#pragma once

#include "base/error.h"

/* Starts zeroed. */
struct strings {
	char **items; /* ends with NULL, unless it is NULL */
	size_t count;
};

int strings_add(struct strings *list, struct vmm_error *error, const char *format, ...) PRINTF(3, 4);

void strings_free(struct strings *list);
#define AUTO_STRINGS __attribute__((cleanup(strings_free)))

static inline const char *const *strings_list(const struct strings *list)
{
	return (const char *const *)list->items;
}

/* Starts zeroed. */
struct mount_list {
	size_t count;
	bool has_writable;
	struct vmm_mount items[VMM_SANDBOX_MAX_MOUNTS];
	const struct vmm_mount *list[VMM_SANDBOX_MAX_MOUNTS + 1]; /* ends with NULL */
};

/* Copies the struct, but not its strings. */
int mount_list_add(struct mount_list *mounts, const struct vmm_mount *mount, struct vmm_error *error);
