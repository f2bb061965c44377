/* Reaching a container's VM: by starting it, or through the socket of the process that has. */
#pragma once

#include "container/trees.h"

/* Makes the calling process the VMM of state, confined. Its guest boots meanwhile. *listener is for guest_hand_over. */
int guest_boot(const struct oci_state *state, const struct trees *trees, const struct settings *settings,
	       struct vmm_sandbox **sandbox, int *listener, struct vmm_error *error);

/* Gives the next client a connection to the agent. It reads nothing, and so waits for nobody. */
void guest_hand_over(struct vmm_sandbox *sandbox, int listener);

/* Makes the calling process such a client, confined. It can run one job at a time. */
int guest_attach(const struct oci_state *vm, struct vmm_sandbox **sandbox, struct vmm_error *error);

/* Makes a change to the container, in a child process. With join_network, the guest first takes over the interface. */
int guest_change(const struct oci_state *state, struct vmm_container_change change, bool join_network, int timeout_ms,
		 struct vmm_error *error);
