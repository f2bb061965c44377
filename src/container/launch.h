/*
 * Starting a proxy. The runtime forks a process that enters the cgroup and the namespaces and forks the proxy, since
 * only a child can be in a new PID namespace. That process then exits, which leaves the proxy to the engine's reaper.
 */
#pragma once

#include "container/guest.h"
#include "container/proxy.h"

/* From the command line. */
struct launch_options {
	const char *console_socket;
	const char *pid_file;
	bool detach;
};

struct launch {
	const struct launch_options *options;
	const struct process_spec *process;
	const struct vmm_container *container;
	const struct oci_state *state;
	const struct oci_state *vm; /* the one to attach to; NULL to boot one */

	/* For a container's first process; else NULL. */
	const struct spec *spec;
	const struct trees *trees;
	const struct settings *settings;

	/* Filled in by launch_begin. */
	pid_t pid;
	int socket;
	char cgroup[PATH_MAX]; /* "" for none */

	uint32_t status; /* after a failure: as in struct proxy_report */
};

/* Returns once the proxy exists, in its namespaces. Closing socket before launch_commit ends it. */
int launch_begin(struct launch *launch, struct vmm_error *error);

/* Waits until the guest's process is ready. */
int launch_await(struct launch *launch, struct vmm_error *error);

/* Writes the pid file, and lets the proxy go on alone. */
int launch_commit(struct launch *launch, struct vmm_error *error);

/* For a caller that has not detached: passes signals on until the proxy ends, and returns its status. */
int launch_follow(const struct launch *launch);
