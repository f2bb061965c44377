#include "sandbox/net/flows.h"

#include <string.h>

#include "base/clock.h"

static uint32_t now_s(void)
{
	return (uint32_t)(clock_now() / NS_PER_S) + 1;
}

static struct flow_entry *bucket_of(struct flows *flows, const struct flow *flow)
{
	uint32_t hash = 2166136261U; /* FNV-1a */

	for (size_t i = 0; i < sizeof(*flow); i++)
		hash = (hash ^ ((const uint8_t *)flow)[i]) * 16777619U;
	return flows->buckets[(hash ^ hash >> 16) % FLOWS_BUCKETS];
}

static bool is_same(const struct flow *one, const struct flow *other)
{
	return address_equal(&one->peer, &other->peer) && one->peer_port == other->peer_port &&
	       one->guest_port == other->guest_port;
}

/* Returns the flow's place, or else the last one. */
static size_t place_of(const struct flow_entry *bucket, const struct flow *flow)
{
	size_t place = 0;

	while (place < FLOWS_PER_BUCKET - 1 && !is_same(&bucket[place].flow, flow))
		place++;
	return place;
}

static struct flow_entry *put_first(struct flow_entry *bucket, size_t place, struct flow_entry entry)
{
	memmove(bucket + 1, bucket, place * sizeof(entry));
	bucket[0] = entry;
	return bucket;
}

struct flow_entry *flows_add(struct flows *flows, struct flow flow)
{
	struct flow_entry *bucket = bucket_of(flows, &flow);

	return put_first(bucket, place_of(bucket, &flow), (struct flow_entry){ flow, now_s(), 0 });
}

struct flow_entry *flows_find(struct flows *flows, struct flow flow)
{
	struct flow_entry *bucket = bucket_of(flows, &flow);
	size_t place = place_of(bucket, &flow);

	return bucket[place].added && is_same(&bucket[place].flow, &flow) ? put_first(bucket, place, bucket[place])
									  : NULL;
}

uint32_t flows_age_s(const struct flow_entry *entry)
{
	return now_s() - entry->added;
}
