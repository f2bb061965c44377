/*
 * An event loop: descriptors, timers and tasks, all embedded in their owners, who find themselves with CONTAINER_OF.
 * Nothing here allocates. Handlers do a bounded amount of work before they return. On the IO thread's loop, which the
 * devices share, they never block; a device that has to block has a loop of its own.
 *
 * Unless marked otherwise a function is for the loop's thread, or for the control thread while the loop is not started
 * or has been stopped. A unit test needs no thread: it calls loop_run_once itself.
 */
#pragma once

#include <sys/epoll.h>

#include "base/thread.h"

struct loop_watch {
	void (*ready)(struct loop_watch *watch, uint32_t events); /* set by the owner */
	int fd;
	uint32_t events; /* 0 while it is not watched */
};

struct loop_timer {
	void (*expired)(struct loop_timer *timer); /* set by the owner */
	uint64_t deadline;                         /* 0 while it is not armed */
	struct loop_timer *next;
};

struct loop_task {
	void (*run)(struct loop_task *task); /* set by the owner */
	bool queued;
	struct loop_task *next;
};

#define LOOP_BATCH 64

struct loop {
	int epoll;
	struct epoll_event batch[LOOP_BATCH];
	int batch_count;

	struct loop_watch clock; /* a timerfd */
	uint64_t clock_deadline;
	struct loop_timer *timers; /* earliest first */

	struct loop_task *tasks;
	struct loop_task **tasks_end;

	pthread_mutex_t post_lock;
	struct loop_task *posted;

	bool may_block; /* set before loop_prepare: its thread is a worker */
	struct thread thread;
	struct loop_watch doorbell;
	pthread_mutex_t call_lock; /* callers take turns */
	void (*call)(void *argument);
	void *call_argument;
	_Atomic uint32_t calling;
	bool paused;
	bool stopping;
};

/* After a failure there is nothing to destroy. */
int loop_init(struct loop *loop, struct vmm_error *error);

/* Control thread. The first makes the loop's thread, which leaves the loop alone until the second. */
int loop_prepare(struct loop *loop, struct thread_hook hook, struct vmm_error *error);
int loop_start(struct loop *loop, struct vmm_error *error);

/* Control thread. Ends the loop's thread, if there is one, and disarms all timers, whose owners are about to go. */
void loop_stop(struct loop *loop);
void loop_destroy(struct loop *loop);

/* Any other thread. Runs function on the loop's thread, between handlers, and waits for it; also while paused. Without
 * such a thread it just calls it. */
void loop_call(struct loop *loop, void (*function)(void *argument), void *argument);

/* Any thread. Has the task run at the loop's next turn, and does not wait. Such a task is not for loop_defer. */
void loop_post(struct loop *loop, struct loop_task *task);

/* From within loop_call. While paused, no watch, timer or task runs; what became due runs afterwards. */
void loop_set_paused(struct loop *loop, bool paused);

/* Runs what is due, first waiting up to timeout_ms (-1: for ever) if no task is queued. */
void loop_run_once(struct loop *loop, int timeout_ms);

/* Sets the EPOLL... events to wait for on watch->fd, with no system call if they are the same. 0 stops watching,
 * errors and hang-ups included; the handler is then not called again, so the watch may be closed and reused at once.
 * Returns 0 or a negative errno, which is -EPERM for a regular file. */
int loop_watch(struct loop *loop, struct loop_watch *watch, uint32_t events);

/* Stops watching and closes watch->fd, unless that is -1. */
void loop_close(struct loop *loop, struct loop_watch *watch);

/* Arms, or moves, a one-shot timer. The deadline is on clock_now's scale. Costs a walk of the armed timers. */
void loop_arm(struct loop *loop, struct loop_timer *timer, uint64_t deadline);
void loop_disarm(struct loop *loop, struct loop_timer *timer);

/* Runs the task once, after others have had their turn. It is how a handler goes on when its budget is spent. */
void loop_defer(struct loop *loop, struct loop_task *task);
