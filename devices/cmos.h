/* The PC's real-time clock, an MC146818. It shows the host's UTC, cannot be set, and raises no interrupt. */
#pragma once

#include <stdatomic.h>

#include "bus/bus.h"
#include "state/state.h"

/* Starts zeroed. */
struct cmos {
	_Atomic uint8_t index;
	_Atomic uint64_t checked_ns; /* the real time at which the guest last looked for an update in progress */
};

extern const struct state_table cmos_table;

/* base is the index port; the data port follows it. */
struct bus_range cmos_bus_range(struct cmos *cmos, uint64_t base);

/* What the data port gives at this real time. */
uint8_t cmos_read_at(struct cmos *cmos, uint64_t now_ns);
