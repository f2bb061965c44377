/* Extended attributes, such as file capabilities. */
#pragma once

#include "image/tree.h"

struct attribute {
	const char *name;
	const void *value;
	size_t size;
};

/* Stores those that belong in a guest, sorted and each name once. Reorders the array. */
int attributes_set(struct pool *pool, struct metadata *metadata, struct attribute *attributes, size_t count,
		   struct vmm_error *error);
