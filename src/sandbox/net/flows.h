/* A set of fixed size that forgets what has gone unused the longest. It starts zeroed. */
#pragma once

#include "sandbox/net/packet.h"

#define FLOWS_BUCKETS 512
#define FLOWS_PER_BUCKET 8

struct flow {
	struct in6_addr peer;
	uint16_t peer_port;
	uint16_t guest_port;
};

struct flow_entry {
	struct flow flow;
	uint32_t added; /* in seconds; 0 if the entry is free */
	uint32_t value; /* the user's */
};

struct flows {
	struct flow_entry buckets[FLOWS_BUCKETS][FLOWS_PER_BUCKET]; /* in each, the latest used comes first */
};

static inline struct flow flow_outward(const struct packet *packet)
{
	return (struct flow){ packet->destination, packet->destination_port, packet->source_port };
}

static inline struct flow flow_inward(const struct packet *packet)
{
	return (struct flow){ packet->source, packet->source_port, packet->destination_port };
}

/* An entry is valid until the next of these two calls. Finding it counts as a use. */
struct flow_entry *flows_add(struct flows *flows, struct flow flow);
struct flow_entry *flows_find(struct flows *flows, struct flow flow);

static inline void flows_remove(struct flow_entry *entry)
{
	entry->added = 0;
}

/* Since it was last added. */
uint32_t flows_age_s(const struct flow_entry *entry);
