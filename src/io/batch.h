/* Several reads or writes on a non-blocking descriptor for the price of one system call. */
#pragma once

#include "io/ring.h"

#define BATCH_SIZE 16

enum batch_direction { BATCH_READ, BATCH_WRITE };

struct batch_item {
	uint8_t *data;
	uint32_t length;
	int32_t result; /* what read or write gave: a length or a negative errno */
};

struct batch {
	struct io_uring ring;
	bool has_ring;
	bool saves_calls; /* false once the host has shown that it cannot do this */
};

/* Control thread. It cannot fail: without io_uring each item takes a call of its own. */
void batch_init(struct batch *batch);
void batch_destroy(struct batch *batch);

/* Tries each of at most BATCH_SIZE items once, in order, and returns when all are done. A failure stops no other. */
void batch_run(struct batch *batch, int fd, enum batch_direction direction, struct batch_item *items, uint32_t count);
