/*
 * A token bucket that may go into debt: work passes while there is a token, and is then charged in full. So nothing
 * is too large to pass, and no request has to be put back. The level is kept in tokens times nanoseconds, which makes
 * a refill exact however often it is asked for. The caller supplies the time.
 */
#pragma once

#include <vmm.h>

__extension__ typedef __int128 token_level_t;

/* Starts zeroed, which is off. */
struct token_bucket {
	struct vmm_token_bucket config;
	uint64_t burst; /* what is left of one_time_burst */
	uint64_t updated;
	token_level_t level;
};

static inline bool token_bucket_enabled(const struct vmm_token_bucket *config)
{
	return config->size && config->refill_time;
}

/* Applies new settings and fills the bucket, unless they are the ones that it has. */
void token_bucket_configure(struct token_bucket *bucket, const struct vmm_token_bucket *config, uint64_t now);

/* Nanoseconds until the bucket holds a token: 0 if it does now. */
uint64_t token_bucket_wait(struct token_bucket *bucket, uint64_t now);

void token_bucket_charge(struct token_bucket *bucket, uint64_t tokens);
