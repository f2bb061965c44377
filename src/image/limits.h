/* What one conversion may use. docs/images.md states each limit. */
#pragma once

#include "base/util.h"

struct image_limits {
	uint64_t entries; /* of all layers together */
	uint64_t size;    /* of the unpacked layers, and of the files in whole blocks */
};

#define IMAGE_DEFAULT_LIMITS ((struct image_limits){ .entries = 2000000, .size = 64 * GIB })

/* Block numbers have 32 bits, and a copy of the archive may lie before the files. */
#define IMAGE_MOST_SIZE (4096 * GIB)
#define IMAGE_MOST_ENTRIES UINT64_C(100000000)

#define IMAGE_MOST_LAYERS 1024
#define IMAGE_MOST_JSON (4 * MIB)
#define IMAGE_MOST_ATTRIBUTES (128 * KIB)

/* For the tree. An ordinary entry takes about half of its share. */
static inline uint64_t image_most_memory(const struct image_limits *limits)
{
	return MIB + 512 * limits->entries;
}
