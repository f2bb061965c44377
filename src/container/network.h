/*
 * The guest takes over the interface that the engine has put in the container's network namespace. The VMM has a tap
 * there, and two filters of tc pass every frame between that and the interface. The host's own stack in the namespace
 * keeps its addresses, and hears nothing.
 *
 * Each function works in the caller's network namespace.
 */
#pragma once

#include <net/if.h>

#include "base/error.h"

#define NETWORK_TAP "vmm0"
#define NETWORK_MAX_ITEMS 256

struct network_copy {
	struct vmm_interface interface; /* with an MTU of 0 if the namespace has none */
	char name[IFNAMSIZ];
	struct vmm_ip addresses[NETWORK_MAX_ITEMS];
	struct vmm_route routes[NETWORK_MAX_ITEMS];
	struct vmm_neighbor neighbors[NETWORK_MAX_ITEMS];
	int index;
};

/* network_read.c */
int network_read(struct network_copy *copy, struct vmm_error *error);

/* Joins the interface to the tap. */
int network_redirect(const struct network_copy *copy, struct vmm_error *error);

/* Removes what an ended VM has left on the interface, unless another has come since. */
void network_restore(void);
