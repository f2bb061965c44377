/* What a guest behind passt may send and receive. */
#pragma once

#include "sandbox/net/host.h"
#include "sandbox/net/resolver.h"
#include "sandbox/net/settings.h"

/* Starts zeroed. */
struct filter {
	struct net_settings *settings;
	const struct host_network *host;
	struct in6_addr gateways[2]; /* IPv4, IPv6 */
	struct resolver resolver;
	struct flows called;  /* whom the guest has sent a UDP datagram */
	struct flows callers; /* who has sent one to a published port */
	struct flows half_closed;
};

void filter_init(struct filter *filter, struct net_settings *settings, const struct host_network *host,
		 const struct agent_network *guest);

/* The packet to send to passt before any other. Whether it answers tells the filter how to reach the host's loopback.
 */
struct packet filter_probe(const struct agent_network *guest);

/* For vmm_net.inspect, with a struct filter as its context. */
bool filter_inspect(void *context, struct vmm_frame *frame);
