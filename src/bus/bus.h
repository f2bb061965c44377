/* Port and MMIO dispatch. A bus is filled before the vCPUs start and only read afterwards. */
#pragma once

#include "base/util.h"
#include <vmm.h>

#define BUS_MAX_RANGES (VMM_MAX_DEVICES + 1)

/* Called on vCPU threads, perhaps several at once. size is 1 to 8, and the access lies within the range. */
struct bus_range {
	uint64_t base;
	uint64_t length;
	void *device;
	uint64_t (*read)(void *device, uint64_t offset, uint32_t size);
	void (*write)(void *device, uint64_t offset, uint32_t size, uint64_t value);
};

struct bus {
	struct bus_range ranges[BUS_MAX_RANGES];
	uint32_t count;
	bool absent_reads_zero; /* and not all ones */
};

/* The address map is ours and never the guest's, so the ranges fit and do not overlap. */
void bus_add(struct bus *bus, struct bus_range range);

/* Carries out an access to or from data. Returns false if nothing is there. */
bool bus_access(const struct bus *bus, uint64_t address, void *data, uint32_t size, bool is_write);
