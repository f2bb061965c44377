/* A thread that keeps a function's guest running between calls, so that a call is two stores to shared memory. */
#pragma once

#include "base/thread.h"
#include "function/guest.h"

struct poller {
	struct thread thread;
	struct function_guest *guest;
	uint64_t poll_ns;
	_Atomic uint32_t order;
	_Atomic bool called; /* since the thread last looked */

	/* An order's arguments and result. */
	uint64_t budget_ns;
	uint64_t running_since_ns; /* 0 if the thread was asleep when the call came */
	struct vmm_error *error;
	int result;
};

/* Starts from a zeroed struct. After a failure too, call poller_stop. */
int poller_start(struct poller *poller, struct function_guest *guest, const struct vmm_function_options *options,
		 struct vmm_error *error);

/* Accepts a zeroed struct. */
void poller_stop(struct poller *poller);

/* As guest_finish and guest_reset, but on the poller's thread. */
int poller_finish(struct poller *poller, uint64_t budget_ns, struct vmm_error *error);
int poller_reset(struct poller *poller, struct vmm_error *error);
