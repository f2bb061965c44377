#include "base/thread.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define STACK_BYTES (512 * KIB)

enum gate { GATE_CLOSED, GATE_OPEN, GATE_ABANDONED };

static _Thread_local const char *own_name;

const char *thread_name(void)
{
	return own_name;
}

bool threads_run_in_parallel(void)
{
	cpu_set_t processors;

	return sched_getaffinity(0, sizeof(processors), &processors) < 0 || CPU_COUNT(&processors) > 1;
}

void futex_wait(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns)
{
	struct timespec timeout = clock_timespec(timeout_ns);

	syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, timeout_ns ? &timeout : NULL);
}

void futex_wake(_Atomic uint32_t *word)
{
	syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void *thread_main(void *argument)
{
	struct thread *thread = argument;

	own_name = thread->name;
	prctl(PR_SET_NAME, thread->name);
	thread->tid = gettid();
	thread->hook_result = thread->hook.start ? thread->hook.start(thread->hook.context, thread->role) : 0;
	thread->ready = 1;
	futex_wake(&thread->ready);
	while (thread->gate == GATE_CLOSED)
		futex_wait(&thread->gate, GATE_CLOSED, 0);
	if (thread->gate == GATE_OPEN && thread->hook_result >= 0)
		thread->run(thread);
	return NULL;
}

int thread_prepare(struct thread *thread, struct thread_hook hook, struct vmm_error *error)
{
	/* Blocked, these would kill the process without its handler getting a word in. */
	static const int faults[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS, SIGABRT };
	pthread_attr_t attributes;
	sigset_t mask;
	int code;

	sigfillset(&mask);
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		sigdelset(&mask, faults[i]);
	if (thread->role == VMM_THREAD_VCPU || thread->role == VMM_THREAD_SANDBOX)
		sigdelset(&mask, VMM_SIGNAL);

	thread->hook = hook;
	thread->pid = getpid();
	thread->ready = 0;
	thread->gate = GATE_CLOSED;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	code = pthread_attr_setsigmask_np(&attributes, &mask);
	if (!code)
		code = pthread_create(&thread->handle, &attributes, thread_main, thread);
	pthread_attr_destroy(&attributes);
	if (code)
		return error_set(error, code, "cannot start the thread \"%s\": %s%s", thread->name, error_text(code),
				 code == EAGAIN ? "; " THREAD_LIMIT_CURE : "");
	thread->spawned = true;
	return 0;
}

static void decide(struct thread *thread, enum gate verdict)
{
	if (thread->gate != GATE_CLOSED)
		return;
	thread->gate = verdict;
	futex_wake(&thread->gate);
}

void thread_release(struct thread *thread)
{
	decide(thread, GATE_OPEN);
}

int thread_spawn(struct thread *thread, struct thread_hook hook, struct vmm_error *error)
{
	int result = thread_prepare(thread, hook, error);

	if (!result)
		thread_release(thread);
	return result;
}

int thread_await(struct thread *thread, struct vmm_error *error)
{
	while (!thread->ready)
		futex_wait(&thread->ready, 0, 0);
	if (thread->hook_result < 0)
		return error_set(error, -thread->hook_result, "cannot confine the thread \"%s\": %s", thread->name,
				 error_text(-thread->hook_result));
	return 0;
}

bool thread_runs(struct thread *thread)
{
	return thread->spawned && thread->gate == GATE_OPEN && !thread_await(thread, NULL);
}

void thread_join(struct thread *thread)
{
	if (!thread->spawned)
		return;
	decide(thread, GATE_ABANDONED);
	pthread_join(thread->handle, NULL);
	thread->spawned = false;
}

void thread_kick(const struct thread *thread)
{
	tgkill(thread->pid, thread->tid, VMM_SIGNAL);
}

static void on_kick(UNUSED int signal)
{
}

int thread_catch_kicks(struct vmm_error *error)
{
	struct sigaction action = { .sa_handler = on_kick };

	return sigaction(VMM_SIGNAL, &action, NULL) < 0 ? error_errno(error, "cannot catch signal %d", VMM_SIGNAL) : 0;
}
