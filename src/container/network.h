/*
 * The guest takes over the interface that the engine has put in the container's network namespace. The VMM has a tap
 * there, and filters of tc pass the frames between that and the interface. The host's own stack in the namespace keeps
 * its addresses, and hears almost nothing.
 *
 * Engines use that stack, though, as if it were the container's. So the tap also links it to the guest's, for IPv4:
 *
 *	- What it sends to 127.0.0.1 goes to the guest, and without a resolver so does what it sends to the container's
 *	  address. That is how `kubectl port-forward` and rootless Podman reach a port.
 *	- If Docker's resolver listens in it, what the guest sends to 127.0.0.11 goes there. The resolver asks other
 *	  servers through the interface, and their replies are told from the guest's by their ports.
 *
 * Each function works in the caller's network namespace.
 */
#pragma once

#include <net/if.h>

#include "base/error.h"

#define NETWORK_TAP "vmm0"
#define NETWORK_MAX_ITEMS 256
#define NETWORK_OWN_ITEMS 2 /* that lead to the host's stack */

#define DNS_PORT 53
#define RESOLVER_ADDRESS 0x7f00000bU
#define RESOLVER_FIRST_PORT 0xf000U /* of its own queries. A guest's ports end at 60999 unless it asks for more. */

struct network_copy {
	struct vmm_interface interface; /* with an MTU of 0 if the namespace has none */
	char name[IFNAMSIZ];
	struct vmm_ip addresses[NETWORK_MAX_ITEMS];
	struct vmm_route routes[NETWORK_MAX_ITEMS + NETWORK_OWN_ITEMS];
	struct vmm_neighbor neighbors[NETWORK_MAX_ITEMS + NETWORK_OWN_ITEMS];
	int index;
};

/* network_tap.c */
bool network_has_tap(void);

/* For a namespace that ends with the VMM, and takes the tap along later. One that the library makes goes when it is
 * closed, which holds up the VMM's exit for an RCU grace period. */
void network_make_lasting_tap(void);

/* network_read.c */
int network_read(struct network_copy *copy, struct vmm_error *error);

/* network_resolver.c: returns 1 if Docker's resolver is here, and now answers queries from the tap; or 0. */
int network_open_resolver(struct vmm_error *error);
void network_close_resolver(void);

/* network_redirect.c: joins the interface to the tap, and adds to the copy what the guest needs to reach the host's
 * stack. */
int network_redirect(struct network_copy *copy, struct vmm_error *error);

/* Removes what an ended VM has left on the interface, unless another has come since. */
void network_restore(void);
