/* What the sandbox's routes share. They are a thin front end to vmm_sandbox_*. */
#pragma once

#include "api/encoder.h"
#include "api/exchange.h"
#include "api/section.h"

#define DEFAULT_GRACE_MS 5000

/* sandbox_exec.c */
handler_t exec_in_sandbox;

/* sandbox_files.c */
handler_t get_sandbox_file, put_sandbox_file;

/* sandbox_life.c */
handler_t reply_when_ready, put_sandbox_template, stop_sandbox;

/* Resumes a guest that is paused, and starts api->sandbox_stop unless that is under way. */
int sandbox_begin_stop(struct api *api, uint32_t grace_ms, struct vmm_error *error);

/* How api->sandbox_stop went, once it has ended. error may quote the guest. */
int sandbox_stop_result(const struct api *api, struct vmm_error *error);

/* sandbox_job.c */

/* Makes a stream between a job and us. *theirs is for the library, which duplicates it. */
int open_stream(int *ours, int *theirs, struct vmm_error *error);

/* A job, and once it has ended, how. */
struct followed_job {
	struct vmm_job *job;
	bool ended;
	int result;
	struct vmm_outcome outcome;
	struct vmm_error error; /* may quote the guest */
};

/* Does not wait. */
bool job_has_ended(struct followed_job *followed);
struct pollfd job_end_event(const struct followed_job *followed);
