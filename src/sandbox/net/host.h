/* What the host's own network is like: its addresses, its routes and its resolver. */
#pragma once

#include <stdatomic.h>

#include "base/error.h"
#include "sandbox/net/address.h"

#define HOST_MAX_RANGES 4096

struct host_network {
	int routes; /* a netlink socket that tells of changes, or -1 */
	bool has_ipv6;
	uint32_t ipv6_way_out;         /* the index of an interface, or 0 */
	uint32_t link_local_interface; /* one that has such an address of IPv6; the way out, if that has one */
	struct in6_addr resolvers[2];  /* the first of IPv4 and of IPv6, or zeros */
	/* Only ever appended to, by one thread, while another judges frames. */
	_Atomic size_t range_count;
	struct address_range ranges[HOST_MAX_RANGES];
};

/* Takes a zeroed struct. The caller closes routes, even after a failure. */
int host_open(struct host_network *host, struct vmm_error *error);

/* Call it when routes is readable. After a failure, every address counts as the host's. */
int host_follow_routes(struct host_network *host, struct vmm_error *error);

/* Adds addresses that are the host's own. After more than fit, every address counts as the host's. */
void host_add(struct host_network *host, struct address_range range);

bool host_owns(const struct host_network *host, const struct in6_addr *address);
