/*
 * A job is one request to the agent (agent/protocol.h), on a thread of its own. That thread does all of its waiting in
 * job_wait, so it never misses a cancellation, a deadline or the sandbox's failure, whatever the guest does.
 */
#pragma once

#include <time.h>

#include "sandbox/sandbox.h"

#define MAX_SIGNAL 64 /* the guest's SIGRTMAX */

struct job_kind {
	size_t size; /* of the struct that starts with a struct vmm_job */
	/* Makes the request on job->channel, which is connected and greeted. */
	int (*run)(struct vmm_job *job);
	/* Optional. Runs after each wait, to act on job->deadline and on the caller's wishes. A negative errno ends the
	 * job. */
	int (*attend)(struct vmm_job *job);
	/* Optional. Runs last on the job's thread, however the job went, and returns the result to report. */
	int (*conclude)(struct vmm_job *job, int result);
	/* Optional. Closes what the job holds. It runs after conclude, or in its place, and again at the release. */
	void (*close)(struct vmm_job *job);
	bool is_unlimited; /* it may start beyond VMM_SANDBOX_MAX_JOBS */
};

struct vmm_job {
	const struct job_kind *kind;
	struct vmm_sandbox *sandbox;
	struct vmm_job *next;
	struct thread thread;
	_Atomic uint32_t is_dispatched;
	int start_result;

	int doorbell; /* the caller has cancelled, or has a wish */
	int end;      /* an eventfd that is never read */
	_Atomic bool is_cancelled;
	_Atomic bool has_ended;

	/* The request's settings. Each is allocated, or NULL. */
	char *user, *workdir;
	char **env, **argv, **exclude;

	/* The thread's, until has_ended. */
	int result;
	struct vmm_error error;
	struct vmm_outcome outcome;
	uint64_t deadline;     /* 0 for none */
	bool uses_callers_fds; /* which may block */
	bool has_timer, is_ticking;
	timer_t timer;
	bool is_greeted;
	bool leaves_connection_fit; /* for the next request */
	struct channel channel;
};

/* Returns a job that is zeroed but for its common part, to be given to job_submit; or NULL. */
struct vmm_job *job_create(struct vmm_sandbox *sandbox, const struct job_kind *kind);

/* Copies settings into the job. Each may be NULL. */
int job_set_context(struct vmm_job *job, const char *user, const char *workdir, const char *const *env,
		    struct vmm_error *error);
int job_check_context(const char *user, const char *workdir, const char *const *env, struct vmm_error *error);
int job_copy_words(char ***copy, const char *const *words, const char *field, struct vmm_error *error);

/* Takes the result of filling the job in. Starts the job and puts it in *handle; or, if handle is NULL, runs it and
 * returns its status. After a failure the job is gone. job may be NULL, for a lack of memory. */
int job_submit(struct vmm_job *job, int result, struct vmm_job **handle, struct vmm_error *error);

/* ---- job_thread.c ---- */

int job_start_thread(struct vmm_job *job);

/* Gives the job the spare connection, or a new one. */
int job_connect(struct vmm_job *job, struct vmm_error *error);

/* The rest run on the job's thread. */

/* For channel.wait, with the job as its context. */
int job_wait(void *context, struct pollfd *fds, size_t count);

/* Fails if what the guest has sent can no longer be believed. It suits tree_rules.vouch. */
int job_vouch(void *context);

/* Fails with a message unless the agent has the feature. what is the subject of that message. */
int job_require(struct vmm_job *job, uint64_t feature, const char *what);

int job_send_settings(struct vmm_job *job);

/* Acts on a FAILURE with that value and message, and returns the negative errno. */
int job_take_failure(struct vmm_job *job, uint16_t value, const char *message);

/* Acts on an EXIT or a FAILURE. Any other frame gives -EPROTO. */
int job_take_end(struct vmm_job *job, const struct frame *frame);

/* Waits for the next frame, and does the same. */
int job_await_end(struct vmm_job *job);

/* Sends a START with no command, and waits for its EXIT. */
int job_confirm(struct vmm_job *job);
