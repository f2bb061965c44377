/*
 * All waiting of a run goes through here, so that no signal, deadline or client of a named VM is missed.
 *
 *	what the run waits for	a signal that ends			--timeout
 *	PHASE_PREPARING		gives up at once			gives up at once
 *	PHASE_COMMAND		goes to the command, with a grace	is the library's to keep
 *	PHASE_FINISHING		gives up at once			starts the grace period, and then gives up
 *
 * The loss of the network acts as SIGTERM does, unless the run is ending already.
 * SIGUSR1 and SIGUSR2 go to the command if there is one, and are otherwise ignored.
 */
#pragma once

#include "cli/run/listener.h"
#include "cli/run/options.h"

enum watch_phase { PHASE_PREPARING, PHASE_COMMAND, PHASE_FINISHING };

struct watch {
	struct listener *listener;
	struct vmm_job *command; /* or NULL */
	enum watch_phase phase;
	int signals;
	int network;           /* from vmm_sandbox_network_fd, or -1 */
	uint64_t timeout_end;  /* UINT64_MAX for none */
	uint64_t grace_end;    /* 0 unless the grace period has begun */
	uint64_t grace_ns;     /* `vmm stop` can change it */
	uint32_t stop_signals; /* how many have come, without SIGHUP */
	int status;            /* after -ECANCELED: the exit status that says why */
};

/* Takes over the process's signals. Call it before there are threads. cleanup is as for process_catch_signals. */
int watch_open(struct watch *watch, const struct run_options *options, struct listener *listener,
	       void (*cleanup)(int signal), struct vmm_error *error);

/* Waits until one of two descriptors is readable, and returns which: 0 or 1. Either may be -1. Returns -ECANCELED once
 * it has given up, and -ETIME at the deadline, which may be UINT64_MAX. */
int watch_wait(struct watch *watch, int first, int second, uint64_t deadline);

/* The same for the job that stops the sandbox, which only the run's second signal cuts short. */
int watch_wait_for_stop(struct watch *watch, struct vmm_job *stop, uint64_t deadline);

/* Waits for a job and releases it. Returns as vmm_sandbox_wait does, or -ECANCELED. */
int watch_job(struct watch *watch, struct vmm_job *job, struct vmm_outcome *outcome, struct vmm_error *error);

/* Starts the grace period, unless it has begun. status is what to end with if that runs out. */
void watch_start_grace(struct watch *watch, int status);

uint32_t watch_grace_ms(const struct watch *watch);

/* Our terminal's size, or the usual one. */
void watch_terminal_size(uint16_t *rows, uint16_t *columns);
