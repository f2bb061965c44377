/*
 * The process on the host that stands for one in the guest. An engine watches it: it holds the streams, takes the
 * signals, and exits with the guest process's status. For a container that has a VM, it is also the VMM.
 */
#pragma once

#include <signal.h>
#include <stdnoreturn.h>

#include "container/spec.h"

#define STATUS_VM_FAILED 255

/* What the proxy tells the runtime, once: that the guest's process is ready, or why it is not. It then waits for a byte
 * in return, and ends if the runtime has gone instead. */
struct proxy_report {
	int result;
	uint32_t status; /* 126 or 127 for a program that cannot be run, else 0 */
	struct vmm_error error;
};

struct proxy {
	const struct process_spec *process;
	const struct vmm_container *container;
	struct vmm_sandbox *sandbox;
	int runtime;      /* the socket for the report */
	int listener;     /* of a VMM, or -1 */
	int memory_limit; /* for cgroups_run_out, or -1 */
	int signals;
	int started;
};

/* The signals that are passed on to the guest. */
void proxy_signals(sigset_t *set);

/* Comes before any thread and any filter. */
int proxy_prepare(struct proxy *proxy, struct vmm_error *error);

noreturn void proxy_fail(const struct proxy *proxy, int result, const struct vmm_error *error);
noreturn void proxy_run(struct proxy *proxy);
