/* The members of vmm_sandbox_options that describe the network, checked and in binary. */
#pragma once

#include "agent/protocol.h"
#include "sandbox/net/allow.h"

#define NET_MAX_PORTS 64

struct published_port {
	struct in_addr address;
	uint16_t host, guest;
	uint8_t protocol; /* IPPROTO_TCP or IPPROTO_UDP */
};

struct net_settings {
	struct agent_network tap_addresses;
	bool allow_private;
	size_t port_count;
	struct published_port ports[NET_MAX_PORTS];
	struct allow_list allow;
};

/* Takes a zeroed struct. */
int net_settings_parse(struct net_settings *settings, const struct vmm_sandbox_options *options,
		       struct vmm_error *error);
