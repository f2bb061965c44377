/* A register that the guest writes to when it has booted. The time until then goes to the log. */
#pragma once

#include "base/log.h"
#include "bus/bus.h"
#include "memory/memory.h"

#define BOOT_TIMER_ADDRESS MEMORY_HOLE_START

/* Starts zeroed. */
struct boot_timer {
	const struct log *log;
	uint64_t started_ns;
	uint64_t started_cpu_ns;
	atomic_bool stopped;
};

/* Starts the time, and returns the register for the MMIO bus. */
struct bus_range boot_timer_start(struct boot_timer *timer, const struct log *log);
