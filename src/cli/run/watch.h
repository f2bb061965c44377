/* All waiting of a run goes through here, so that signals, the clock and the VM's end are never missed, whatever the
 * guest does or leaves undone. */
#pragma once

#include "cli/run/machine.h"

enum watch_phase {
	PHASE_BOOTING,   /* the agent has not spoken yet */
	PHASE_PREPARING, /* there is no command to pass a signal to, so a signal ends the run at once */
	PHASE_RUNNING,
	PHASE_FINISHING, /* the command has ended; as PHASE_PREPARING, but the timeout leaves a grace period */
};

struct watch {
	const struct run_options *options;
	struct machine *machine; /* NULL if the VM is another process's */
	int signals;
	enum watch_phase phase;
	bool moves_streams; /* the caller reads and writes descriptors that may block */

	uint64_t started;
	uint64_t grace_end; /* 0 until something has asked for the end */
	int status;         /* what that was, as an exit status */
	bool killed;        /* the command has outlasted its grace */
	bool has_given_up;

	/* For the session to pass on, and clear. */
	uint64_t pending_signals; /* bit n: signal n */
	bool resized;

	struct vmm_error error; /* why it gave up; empty if the status says it all */
};

/* Takes over the process's signals. Call it before there are threads. */
int watch_open(struct watch *watch, const struct run_options *options, struct vmm_error *error);

/* For channel.wait. Returns -ECANCELED once it has given up. */
int watch_wait(void *context, struct pollfd *fds, size_t count);

/* Starts the grace period, unless it has begun. */
void watch_ask_end(struct watch *watch, int status);

void watch_command_ended(struct watch *watch);

/* Gives up because the connection to the agent is gone, with the best reason to be had. */
int watch_connection_lost(struct watch *watch);
