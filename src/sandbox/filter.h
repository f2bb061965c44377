/* What a guest behind passt may send and receive. */
#pragma once

#include <stdatomic.h>

#include "sandbox/net_settings.h"

#define FILTER_HOST_RANGES 4096
#define FILTER_FLOW_BUCKETS 512
#define FILTER_FLOWS_PER_BUCKET 8

/* An IPv4 address is held as ::ffff:a.b.c.d. */
struct address_range {
	struct in6_addr start;
	uint8_t bits;
};

/* Whom the guest has sent a UDP datagram, and from which port. */
struct udp_flow {
	struct in6_addr peer;
	uint16_t peer_port;
	uint16_t guest_port;
};

struct filter {
	const struct net_settings *settings;
	const struct agent_network *guest;
	/* Only ever appended to, by one thread, while another judges frames. */
	_Atomic size_t host_count;
	struct address_range host[FILTER_HOST_RANGES];
	struct udp_flow flows[FILTER_FLOW_BUCKETS][FILTER_FLOWS_PER_BUCKET]; /* in each, the latest used comes first */
};

/* Adds addresses that are the host's own. After more than fit, no address passes for foreign. */
void filter_add_host(struct filter *filter, int family, const void *address, uint8_t bits);

/* For vmm_net.filter and receive_filter, with a struct filter as their context. */
bool filter_allows(void *context, const uint8_t *frame, size_t length);
bool filter_admits(void *context, const uint8_t *frame, size_t length);
