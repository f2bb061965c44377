#include "base/token_bucket.h"

#include <string.h>

#include "base/clock.h"
#include "base/util.h"

/* 73 years, or as many tokens. With every factor below it, no sum of products leaves 128 bits. */
#define FOREVER BIT(61)

/* What one token adds to the level. */
static token_level_t token(const struct token_bucket *bucket)
{
	return (token_level_t)min_u64(bucket->config.refill_time, FOREVER / NS_PER_MS) * NS_PER_MS;
}

/* What one nanosecond adds to the level. */
static token_level_t rate(const struct token_bucket *bucket)
{
	return (token_level_t)min_u64(bucket->config.size, FOREVER);
}

void token_bucket_configure(struct token_bucket *bucket, const struct vmm_token_bucket *config, uint64_t now)
{
	if (!memcmp(&bucket->config, config, sizeof(*config)))
		return;
	*bucket = (struct token_bucket){ .config = *config, .burst = config->one_time_burst, .updated = now };
	bucket->level = rate(bucket) * token(bucket);
}

uint64_t token_bucket_wait(struct token_bucket *bucket, uint64_t now)
{
	token_level_t full = rate(bucket) * token(bucket);
	token_level_t wait;

	if (!token_bucket_enabled(&bucket->config))
		return 0;
	bucket->level += rate(bucket) * (token_level_t)min_u64(now - bucket->updated, FOREVER);
	bucket->updated = now;
	if (bucket->level > full)
		bucket->level = full;
	if (bucket->burst || bucket->level >= token(bucket))
		return 0;
	wait = (token(bucket) - bucket->level + rate(bucket) - 1) / rate(bucket);
	return wait < (token_level_t)FOREVER ? (uint64_t)wait : FOREVER;
}

void token_bucket_charge(struct token_bucket *bucket, uint64_t tokens)
{
	uint64_t from_burst = min_u64(tokens, bucket->burst);

	if (!token_bucket_enabled(&bucket->config))
		return;
	bucket->burst -= from_burst;
	if (bucket->level > -(token_level_t)FOREVER * (token_level_t)FOREVER)
		bucket->level -= token(bucket) * (token_level_t)min_u64(tokens - from_burst, FOREVER);
}
