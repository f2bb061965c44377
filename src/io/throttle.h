/* A rate limiter on the event loop: two token buckets and a timer. For that loop's thread. */
#pragma once

#include "base/token_bucket.h"
#include "io/loop.h"

struct throttle {
	struct token_bucket bytes;
	struct token_bucket operations;
	struct loop *loop;
	struct loop_timer timer;
	struct loop_task *resume;

	struct loop_task change_task;
	pthread_mutex_t lock; /* guards wanted */
	struct vmm_rate_limiter wanted;
};

/* resume is deferred when work that was refused may go on, and when the settings change. */
void throttle_init(struct throttle *throttle, struct loop *loop, const struct vmm_rate_limiter *config,
		   struct loop_task *resume);

/* Any thread. It takes effect at the loop's next turn, and does not wait for that: a drive's loop may be stuck. */
void throttle_configure(struct throttle *throttle, const struct vmm_rate_limiter *config);

/* Whether the next operation, of any size, may go. Free when both buckets are off. */
bool throttle_allows(struct throttle *throttle);

/* Pays for one operation. */
void throttle_charge(struct throttle *throttle, uint64_t bytes);
