/* The guest's one interface, and what is behind it: nothing, a tap, or passt with the filter. */
#pragma once

#include "cli/run/filter.h"
#include "cli/run/report.h"

struct network {
	struct vmm_net device;
	struct agent_network guest;
	int routes;   /* a netlink socket that tells of the host's addresses, or -1 */
	int dead_end; /* the far end of an interface that leads nowhere, or -1 */
	bool host_has_ipv6;
	struct tail passt_log; /* its end is passt's */
	struct filter filter;
};

/* It may start passt, so it comes before any seccomp filter. passt ends when the VM does, however that happens. */
int network_open(struct network *network, const struct net_options *options, struct vmm_error *error);

/* Call it when routes is readable. */
int network_follow_routes(struct network *network, struct vmm_error *error);
