/* What a guest behind passt may send. */
#pragma once

#include <stdatomic.h>

#include "cli/run/options.h"

#define FILTER_HOST_RANGES 4096

/* An IPv4 address is held as ::ffff:a.b.c.d. */
struct address_range {
	struct in6_addr start;
	uint8_t bits;
};

struct filter {
	const struct net_options *options;
	const struct agent_network *guest;
	/* Only ever appended to, by one thread, while another judges frames. */
	_Atomic size_t host_count;
	struct address_range host[FILTER_HOST_RANGES];
};

/* Adds addresses that are the host's own. After more than fit, no address passes for foreign. */
void filter_add_host(struct filter *filter, int family, const void *address, uint8_t bits);

/* For vmm_net.filter, with a struct filter as its context. */
bool filter_allows(void *context, const uint8_t *frame, size_t length);
