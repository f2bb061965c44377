/* The library's threads: named, with small stacks and no asynchronous signals, confined before they do any work. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"

/* For the message when there is no room for another thread. */
#define THREAD_LIMIT_CURE "raise the cgroup's pids.max or the user's limit on processes (ulimit -u)"

struct thread_hook {
	int (*start)(void *context, enum vmm_thread role); /* may be NULL */
	void *context;
};

struct thread {
	/* Set by the creator. */
	char name[16];
	enum vmm_thread role;
	void (*run)(struct thread *thread);

	/* Valid once thread_await has returned. */
	pid_t pid;
	pid_t tid;

	struct thread_hook hook;
	pthread_t handle;
	_Atomic uint32_t ready;
	_Atomic uint32_t gate;
	int hook_result;
	bool spawned;
};

/* Starts the thread without waiting for it. It calls the hook and then, unless that fails, run. Only
 * VMM_THREAD_VCPU and VMM_THREAD_SANDBOX receive VMM_SIGNAL. */
int thread_spawn(struct thread *thread, struct thread_hook hook, struct vmm_error *error);

/* The same in two steps, so that the hook's time can pass beside other work. Until thread_release the thread touches
 * nothing but its struct thread, and a thread_join before that ends it without a call of run. */
int thread_prepare(struct thread *thread, struct thread_hook hook, struct vmm_error *error);
void thread_release(struct thread *thread);

/* Whether run has been or will be called. Waits for the hook, if it has to. */
bool thread_runs(struct thread *thread);

/* Waits until a spawned thread has been through the hook, and returns the hook's verdict. */
int thread_await(struct thread *thread, struct vmm_error *error);

/* Waits for the thread's end. Does nothing if it was never spawned. */
void thread_join(struct thread *thread);

/* Sends VMM_SIGNAL, which ends the system call that the thread is in. */
void thread_kick(const struct thread *thread);

/* Installs the empty handler for VMM_SIGNAL. */
int thread_catch_kicks(struct vmm_error *error);

/* Whether the calling thread may use more than one processor. */
bool threads_run_in_parallel(void);

/* The calling thread's name, or NULL if thread_spawn did not start it. */
const char *thread_name(void);

/* Sleeps while *word holds value, until futex_wake, a signal or the end of timeout_ns (0 for none). */
void futex_wait(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns);
void futex_wake(_Atomic uint32_t *word);
