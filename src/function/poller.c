/*
 * While the thread polls, a caller submits its call and spins until the guest has marked it as done. Every other case
 * (a sleeping thread, a long call, a fault, an overrun) takes one slow path: the caller interrupts the thread, orders
 * it to finish the call as a caller without a poller would, and sleeps. The guest has no say in how long it is left to
 * run.
 */
#include "function/poller.h"

#include <signal.h>

#include "base/clock.h"

#define SPIN_NS (50 * NS_PER_US) /* several times what the slow path costs */

/* The thread moves between the first two by itself, and returns to one of them when it has carried out another. */
enum order { ORDER_SLEEP, ORDER_POLL, ORDER_FINISH, ORDER_RESET, ORDER_QUIT };

static void poll_while_called(struct poller *poller)
{
	uint32_t polling = ORDER_POLL;
	uint64_t deadline_ns = clock_now() + poller->poll_ns;

	poller->called = false;
	while (poller->order == ORDER_POLL && guest_poll(poller->guest, deadline_ns)) {
		if (clock_now() < deadline_ns)
			continue;
		if (!atomic_exchange(&poller->called, false))
			break;
		deadline_ns = clock_now() + poller->poll_ns;
	}
	atomic_compare_exchange_strong(&poller->order, &polling, ORDER_SLEEP);
}

static void report(struct poller *poller, int result)
{
	poller->result = result;
	poller->order = poller->guest->needs_reset ? ORDER_SLEEP : ORDER_POLL;
	futex_wake(&poller->order);
}

/* A polling guest has been at the call since it was submitted. A long delay means that one of the two threads was
 * preempted, and that is not the function's time. */
static uint64_t budget_left(const struct poller *poller)
{
	uint64_t spent = poller->running_since_ns ? min_u64(clock_now() - poller->running_since_ns, 2 * SPIN_NS) : 0;

	return poller->budget_ns - min_u64(spent, poller->budget_ns);
}

static void serve(struct thread *thread)
{
	struct poller *poller = CONTAINER_OF(thread, struct poller, thread);
	sigset_t kick;

	/* A kick then waits for the next entry into the guest, and so cannot be missed. */
	sigemptyset(&kick);
	sigaddset(&kick, VMM_SIGNAL);
	pthread_sigmask(SIG_BLOCK, &kick, NULL);
	for (;;) {
		switch ((enum order)poller->order) {
		case ORDER_SLEEP:
			futex_wait(&poller->order, ORDER_SLEEP, 0);
			break;
		case ORDER_POLL:
			poll_while_called(poller);
			break;
		case ORDER_FINISH:
			report(poller, guest_finish(poller->guest, budget_left(poller), poller->error));
			break;
		case ORDER_RESET:
			report(poller, guest_reset(poller->guest, poller->error));
			break;
		case ORDER_QUIT:
			return;
		}
	}
}

static void give(struct poller *poller, enum order order)
{
	if (atomic_exchange(&poller->order, order) == ORDER_POLL)
		thread_kick(&poller->thread);
	else
		futex_wake(&poller->order);
}

static int ask(struct poller *poller, enum order order, struct vmm_error *error)
{
	poller->error = error;
	give(poller, order);
	while (poller->order == order)
		futex_wait(&poller->order, order, 0);
	return poller->result;
}

int poller_start(struct poller *poller, struct function_guest *guest, const struct vmm_function_options *options,
		 struct vmm_error *error)
{
	int result;

	poller->thread = (struct thread){ .name = "vmm_function", .role = VMM_THREAD_VCPU, .run = serve };
	poller->guest = guest;
	poller->poll_ns = options->poll_us * NS_PER_US;
	result = thread_spawn(&poller->thread, (struct thread_hook){ options->thread_start, options->context }, error);
	return result ? result : thread_await(&poller->thread, error);
}

void poller_stop(struct poller *poller)
{
	if (poller->thread.spawned)
		give(poller, ORDER_QUIT);
	thread_join(&poller->thread);
}

int poller_finish(struct poller *poller, uint64_t budget_ns, struct vmm_error *error)
{
	uint64_t start = clock_now();
	uint64_t spun = 0;

	atomic_store_explicit(&poller->called, true, memory_order_relaxed);
	for (; poller->order == ORDER_POLL && spun < min_u64(budget_ns, SPIN_NS); spun = clock_now() - start) {
		if (!guest_is_pending(poller->guest))
			return 0;
		__builtin_ia32_pause();
	}
	poller->budget_ns = budget_ns;
	poller->running_since_ns = spun ? start : 0;
	return ask(poller, ORDER_FINISH, error);
}

int poller_reset(struct poller *poller, struct vmm_error *error)
{
	return ask(poller, ORDER_RESET, error);
}
