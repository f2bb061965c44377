/* A set of fixed size that forgets what has gone unused the longest. It starts zeroed. */
#pragma once

#include "sandbox/net/address.h"

#define FLOWS_BUCKETS 512
#define FLOWS_PER_BUCKET 8

struct flow {
	struct in6_addr peer;
	uint16_t peer_port;
	uint16_t guest_port;
};

struct flow_entry {
	struct flow flow;
	uint32_t added; /* in seconds, and never 0 */
};

struct flows {
	struct flow_entry buckets[FLOWS_BUCKETS][FLOWS_PER_BUCKET]; /* in each, the latest used comes first */
};

void flows_add(struct flows *flows, struct flow flow);

/* Whether it is there, and was last added at most that long ago. Finding it counts as a use. */
bool flows_have(struct flows *flows, struct flow flow, uint32_t max_age_s);
