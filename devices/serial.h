/* The serial console: a UART between the guest and two descriptors. */
#pragma once

#include "base/counters.h"
#include "base/log.h"
#include "base/token_bucket.h"
#include "bus/bus.h"
#include "bus/irq.h"
#include "devices/uart.h"
#include "io/loop.h"

#define SERIAL_COUNTERS(X)                                                                                             \
	X(read_count)                                                                                                  \
	X(write_count) X(missed_write_count) X(rate_limiter_throttled_events) X(rate_limiter_dropped_bytes)

#define SERIAL_BACKLOG_BYTES (64 * KIB)

/* The descriptors stay the caller's; either may be -1. */
struct serial_host {
	int input_fd;
	int output_fd;
	struct loop *loop;
	const struct log *log;
	const atomic_bool *stop_waiting; /* a vCPU that waits for the reader gives up when this is set */
	bool drops;                      /* the guest never waits */
};

struct serial {
	struct serial_host host;
	struct irq irq;
	struct {
		SERIAL_COUNTERS(COUNTER_MEMBER)
	} counters;

	struct loop_watch input; /* IO thread, all four */
	struct loop_watch input_wanted;
	struct loop_watch output;
	struct loop_watch output_wanted;

	pthread_mutex_t lock; /* guards this group, and is never held for long */
	struct uart uart;
	bool interrupting;
	uint8_t typed[256]; /* input that the UART has had no room for */
	uint32_t typed_start;
	uint32_t typed_end;
	struct token_bucket bucket;

	pthread_mutex_t output_lock; /* guards this group, and is held while waiting for the reader */
	uint8_t unsent[VMM_MAX_VCPUS];
	uint32_t unsent_count;
	uint8_t *backlog; /* a ring for what the reader has not taken; NULL unless the port drops */
	uint32_t backlog_start;
	uint32_t backlog_count;
};

/* After a failure there is nothing to destroy. */
int serial_init(struct serial *serial, const struct serial_host *host, struct vmm_error *error);
void serial_destroy(struct serial *serial);

struct bus_range serial_bus_range(struct serial *serial, uint64_t base);
struct counters serial_counters(const struct serial *serial);

/* Any thread. */
void serial_set_limit(struct serial *serial, const struct vmm_token_bucket *config);

/* Any thread, once the guest has ended. Gives the reader a moment to take the backlog, and drops the rest. */
void serial_finish(struct serial *serial);

/* Each vCPU calls this before it enters the guest after a pause, to send what that pause held up. */
void serial_resume(struct serial *serial);

/* While paused. */
void serial_save(const struct serial *serial, struct state_writer *writer);
int serial_load(struct serial *serial, struct state_reader reader, struct vmm_error *error);
