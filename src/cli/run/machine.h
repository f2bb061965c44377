/* The VM of a run: booted with the agent, or cloned from a template. */
#pragma once

#include "cli/run/network.h"

/* Starts zeroed. */
struct machine {
	struct vmm *vm;
	struct tail console;
	struct network network;
};

/* Returns a connection to the agent, which may still be booting. A machine that will become a template gets an
 * interface in any case, so that its clones can choose. Whatever it returns, vm is to be destroyed. */
int machine_start(struct machine *machine, const struct run_options *options, bool for_template,
		  struct vmm_error *error);
