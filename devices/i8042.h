/* The keyboard controller: its reset line, and enough of a keyboard to press Ctrl-Alt-Del. */
#pragma once

#include <pthread.h>

#include "base/counters.h"
#include "bus/bus.h"
#include "bus/irq.h"
#include "state/state.h"

#define I8042_COUNTERS(X) X(read_count) X(write_count) X(reset_count)

struct i8042 {
	struct irq irq;
	void (*reset)(struct i8042 *i8042); /* the guest pulls the reset line; called on its vCPU */
	struct {
		I8042_COUNTERS(COUNTER_MEMBER)
	} counters;

	pthread_mutex_t lock; /* guards the rest */
	uint8_t control;
	uint8_t output_port;
	uint8_t command; /* the one that waits for its parameter, or 0 */
	uint8_t queue[32];
	uint32_t queue_count;
};

extern const struct state_table i8042_table;

/* After a failure there is nothing to destroy. */
int i8042_init(struct i8042 *i8042, void (*reset)(struct i8042 *i8042), struct vmm_error *error);
void i8042_destroy(struct i8042 *i8042);

/* base is the data port; the command port is 4 above it. */
struct bus_range i8042_bus_range(struct i8042 *i8042, uint64_t base);
struct counters i8042_counters(const struct i8042 *i8042);

/* Any thread, both. Pressing returns false if the guest has not read the earlier presses. */
bool i8042_press_ctrl_alt_del(struct i8042 *i8042);
void i8042_resume(struct i8042 *i8042);
