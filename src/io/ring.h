/* seccomp cannot see what goes through an io_uring, so each of ours is restricted for good before it is enabled. */
#pragma once

#include <liburing.h>

#include "base/util.h"

struct ring_setup {
	uint32_t entries; /* keep it small, since rings count as locked memory */
	const struct io_uring_restriction *rules;
	uint32_t rule_count;
	const int *files; /* to register, if there are any */
	uint32_t file_count;
};

/* Control thread. Returns 0 or a negative errno. io_uring_queue_exit undoes it. */
MUST_USE int ring_create(struct io_uring *ring, const struct ring_setup *setup);
