/* The threads that take a share's long requests off its loop. */
#pragma once

#include <sys/queue.h>

#include "base/thread.h"

#define FS_WORKERS 3
#define FS_THREAD_NAME "vmm_share"

struct fs_job {
	STAILQ_ENTRY(fs_job) link;
};
STAILQ_HEAD(fs_jobs, fs_job);

struct fs_worker {
	struct thread thread;
	struct fs_workers *pool;
};

struct fs_workers {
	void (*run)(struct fs_job *job); /* on a worker */
	int event;                       /* signalled when jobs have finished */
	struct fs_worker workers[FS_WORKERS];

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t job_waits;
	pthread_cond_t job_done;
	struct fs_jobs waiting;
	struct fs_jobs finished;
	bool stopping;
};

/* Does not wait for the threads. Call fs_workers_stop after a failure too. event stays the caller's. */
int fs_workers_start(struct fs_workers *pool, void (*run)(struct fs_job *job), int event, struct thread_hook hook,
		     struct vmm_error *error);

/* Waits until all have been through the hook, and returns its verdict. */
int fs_workers_await(struct fs_workers *pool);

/* No job may be left. Accepts a zeroed pool. */
void fs_workers_stop(struct fs_workers *pool);

void fs_workers_submit(struct fs_workers *pool, struct fs_job *job);

/* Returns a finished job. If there is none it waits for one, or returns NULL. */
struct fs_job *fs_workers_reap(struct fs_workers *pool, bool wait);
