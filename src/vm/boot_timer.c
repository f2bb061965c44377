#include "vm/boot_timer.h"

#include <inttypes.h>

#include "base/clock.h"

#define BOOT_TIMER_SIGNAL 123

static uint64_t boot_timer_read(UNUSED void *device, UNUSED uint64_t offset, UNUSED uint32_t size)
{
	return 0;
}

/* The line is Firecracker's, which benchmarks look for. */
static void boot_timer_write(void *device, UNUSED uint64_t offset, UNUSED uint32_t size, uint64_t value)
{
	struct boot_timer *timer = device;
	uint64_t wall, cpu;

	if (value != BOOT_TIMER_SIGNAL || atomic_exchange(&timer->stopped, true))
		return;
	wall = (clock_now() - timer->started_ns) / NS_PER_US;
	cpu = (clock_read(CLOCK_PROCESS_CPUTIME_ID) - timer->started_cpu_ns) / NS_PER_US;
	log_info(timer->log, "Guest-boot-time = %6" PRIu64 " us %" PRIu64 " ms, %6" PRIu64 " CPU us %" PRIu64 " CPU ms",
		 wall, wall / 1000, cpu, cpu / 1000);
}

struct bus_range boot_timer_start(struct boot_timer *timer, const struct log *log)
{
	timer->log = log;
	timer->started_ns = clock_now();
	timer->started_cpu_ns = clock_read(CLOCK_PROCESS_CPUTIME_ID);
	return (struct bus_range){ BOOT_TIMER_ADDRESS, 1, timer, boot_timer_read, boot_timer_write };
}
