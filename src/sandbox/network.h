/* The guest's one interface, and what is behind it: nothing, a tap, or passt with the filter. */
#pragma once

#include "sandbox/net/filter.h"
#include "sandbox/tail.h"

struct network {
	struct vmm_net device;
	struct agent_network guest;
	int dead_end;          /* the far end of an interface that leads nowhere, or -1 */
	pid_t passt;           /* or 0 */
	struct tail passt_log; /* it ends when passt does */
	int lost;              /* an eventfd that is never read, or -1 */
	_Atomic int loss;      /* a negative errno, once loss_error is set */
	struct vmm_error loss_error;
	struct host_network host;
	struct net_settings settings;
	struct filter filter;
};

/* Takes a zeroed struct, and makes it fit for the others. */
void network_init(struct network *network);

/* It may start passt, so it comes before any seccomp filter. passt ends when the VM does, however that happens. */
int network_open(struct network *network, const struct vmm_sandbox_options *options, struct vmm_error *error);

/* Tells the sandbox's owner that a user network is gone for good. The first cause stays. Supervisor only. */
void network_lose(struct network *network, int result, const struct vmm_error *error);

/* Call it after the VM has been destroyed. */
void network_close(struct network *network);

/* ---- passt.c ---- */

/* Chooses the guest's addresses, sets up the filter, gives passt the dead end and waits until it serves. program may be
 * NULL. */
int passt_start(struct network *network, const char *program, struct vmm_error *error);

/* Waits a moment for a passt whose socket has been closed. There may be none. */
void passt_reap(struct network *network);

/* Sets an error that says what happened and quotes passt's last line. */
int passt_blame(struct network *network, const char *what, struct vmm_error *error);
