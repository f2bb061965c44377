/* Where the guest finds a virtio device. */
#pragma once

#include "base/util.h"

struct device_place {
	uint64_t address;
	uint32_t line;
};

/* Where a boot puts the index-th device. */
struct device_place device_place_usual(uint32_t index, bool pic_only);

/* Returns NULL, or why no device can be there. */
const char *device_place_check(struct device_place place);
