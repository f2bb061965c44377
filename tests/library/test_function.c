/* usage: test_function ACTOR direct|polled */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>
#include <vmm.h>

#include "actor.h"
#include "base/clock.h"
#include "base/util.h"
#include "process.h"
#include "tests/unit/support/expect.h"

#define AREA_BYTES (64 * KIB)
#define AMPLE_US 60000000
#define SHORT_US 20000
#define POLL_US 2000

static struct vmm_function_options options = { .size = sizeof(options) };
static struct vmm_function *function;
static struct vmm_error error;
static uint64_t output[AREA_BYTES / sizeof(uint64_t)];

static int set_up(UNUSED void **state)
{
	assert_done(vmm_function_create(&options, &function, &error), error);
	return 0;
}

static int tear_down(UNUSED void **state)
{
	vmm_function_destroy(function);
	return 0;
}

static int act_within(enum act what, uint64_t argument, uint32_t budget_us)
{
	struct order order = { what, argument };
	size_t size = sizeof(output);

	return vmm_function_call(function, &order, sizeof(order), output, &size, budget_us, &error);
}

static int act(enum act what, uint64_t argument)
{
	return act_within(what, argument, AMPLE_US);
}

static uint64_t ask(enum act what, uint64_t argument)
{
	assert_done(act(what, argument), error);
	return output[0];
}

static void buffers_go_in_and_out_up_to_their_limits(UNUSED void **state)
{
	static uint64_t input[ARRAY_SIZE(output)];
	size_t size = SIZE_MAX;

	for (size_t i = 0; i < ARRAY_SIZE(input); i++)
		input[i] = i * 0x0101010101; /* the first is ACT_ECHO */
	assert_done(vmm_function_call(function, input, sizeof(input), output, &size, AMPLE_US, &error), error);
	assert_int_equal(size, sizeof(input));
	assert_memory_equal(output, input, sizeof(input));

	size = 99;
	assert_refused(vmm_function_call(function, input, 100, output, &size, AMPLE_US, &error), EMSGSIZE, error,
		       "100 bytes, with room for 99");
	assert_int_equal(size, 99);
	assert_refused(vmm_function_call(function, input, sizeof(input) + 1, NULL, NULL, AMPLE_US, &error), E2BIG,
		       error, "max_input_size");
	assert_done(vmm_function_call(function, NULL, 0, NULL, NULL, AMPLE_US, &error), error);
	assert_refused(act_within(ACT_COUNT, 0, 0), EINVAL, error, "budget");
	assert_refused(act(ACT_RETURN, INT64_MAX), EMSGSIZE, error, "room");
}

static void state_is_kept_until_a_reset(UNUSED void **state)
{
	for (uint64_t i = 1; i <= 50; i++)
		assert_int_equal(ask(ACT_COUNT, 0), i);
	assert_refused(act(ACT_RETURN, (uint64_t)-7), ECANCELED, error, "-7");
	assert_int_equal(ask(ACT_COUNT, 0), 51);
	assert_done(vmm_function_reset(function, &error), error);
	assert_int_equal(ask(ACT_COUNT, 0), 1);
}

static void leave_marks(uint64_t pages)
{
	const uint64_t input[] = { ACT_MARK, pages, [1000] = ACTOR_MARK };

	assert_done(vmm_function_call(function, input, sizeof(input), NULL, NULL, AMPLE_US, &error), error);
	assert_int_equal(ask(ACT_SEARCH, AREA_BYTES), KEPT_BETWEEN_CALLS);
}

static void nothing_survives_a_reset(UNUSED void **state)
{
	/* Few pages stay writable across a reset and many are protected again, so try each after each. */
	static const uint64_t pages[] = { 1, 2, ACTOR_HEAP_PAGES, ACTOR_HEAP_PAGES, 1, 3 };

	for (size_t i = 0; i < ARRAY_SIZE(pages); i++) {
		leave_marks(pages[i]);
		assert_done(vmm_function_reset(function, &error), error);
		assert_int_equal(ask(ACT_SEARCH, AREA_BYTES), 0);
	}
	leave_marks(1);
	assert_int_equal(act(ACT_UD2, 0), -EILSEQ);
	assert_int_equal(ask(ACT_SEARCH, AREA_BYTES), 0);

	/* With no exit between the writes and the fault, only Intel's page-modification log knows of them. */
	for (size_t i = 0; i < ARRAY_SIZE(pages); i++) {
		assert_int_equal(act(ACT_LITTER, pages[i]), -EILSEQ);
		assert_int_equal(ask(ACT_SEARCH, AREA_BYTES), 0);
	}
}

static void each_misdeed_has_its_error_and_the_next_call_works(UNUSED void **state)
{
	static const struct {
		enum act act;
		int code;
		const char *text;
		uint64_t argument;
	} cases[] = {
		{ ACT_SPIN, ETIMEDOUT, "budget", 0 },
		{ ACT_RING_FOR_EVER, ETIMEDOUT, "budget", 0 },
		{ ACT_READ, EFAULT, "read address 0x0,", 0 },
		{ ACT_READ, EFAULT, "read address 0xfee00000,", 0xfee00000 },
		{ ACT_READ, EFAULT, "wild", 0xdeadbeefdeadbeef },
		{ ACT_WRITE_CODE, EFAULT, "not write", 0 },
		{ ACT_WRITE_CONSTANT, EFAULT, "not write", 0 },
		{ ACT_WRITE_INPUT, EFAULT, "not write", 0 },
		{ ACT_WRITE_PAST_OUTPUT, EFAULT, "not write", 0 },
		{ ACT_READ_SYSTEM_PAGE, EFAULT, "not read", 0 },
		{ ACT_RUN_DATA, EFAULT, "not run", 0 },
		{ ACT_OVERFLOW_STACK, EFAULT, "stack_size", 0 },
		{ ACT_DIVIDE, EFAULT, "divided by zero", 0 },
		{ ACT_SINGLE_STEP, EFAULT, "exception 1 ", 0 },
		{ ACT_HLT, EILSEQ, "forbidden", 0 },
		{ ACT_CLI, EILSEQ, "forbidden", 0 },
		{ ACT_SYSCALL, EILSEQ, "forbidden", 0 },
		{ ACT_INT, EILSEQ, "forbidden", 0 },
		{ ACT_UD2, EILSEQ, "forbidden", 0 },
		{ ACT_WRMSR, EILSEQ, "forbidden", 0 },
		{ ACT_SET_CR3, EILSEQ, "forbidden", 0 },
		{ ACT_OUT, EILSEQ, "forbidden", 0 },
		{ ACT_IN_DOORBELL, EILSEQ, "IO port", 0 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint32_t budget_us = cases[i].code == ETIMEDOUT ? SHORT_US : AMPLE_US;

		assert_refused(act_within(cases[i].act, cases[i].argument, budget_us), cases[i].code, error,
			       cases[i].text);
		assert_int_equal(ask(ACT_COUNT, 0), 1);
	}
}

static void no_budget_is_cut_short_or_missed(UNUSED void **state)
{
	/* The smallest end before the guest has been entered. */
	for (uint32_t budget_us = 1; budget_us < SHORT_US; budget_us += budget_us / 4 + 1) {
		uint64_t start = clock_now();

		assert_int_equal(act_within(ACT_SPIN, 0, budget_us), -ETIMEDOUT);
		assert_true(clock_now() - start >= budget_us * NS_PER_US);
	}
	assert_int_equal(ask(ACT_COUNT, 0), 1);
}

static void on_alarm(UNUSED int signal)
{
}

static void the_callers_signals_neither_end_a_call_nor_prolong_it(UNUSED void **state)
{
	struct itimerval often = { .it_interval.tv_usec = 5000, .it_value.tv_usec = 1 };
	sigset_t all;
	sigset_t old;

	signal(SIGALRM, on_alarm);
	setitimer(ITIMER_REAL, &often, NULL);
	assert_done(act(ACT_WORK, 20000000), error);
	setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &old);
	assert_int_equal(act_within(ACT_SPIN, 0, SHORT_US), -ETIMEDOUT);
	sigpending(&all);
	assert_false(sigismember(&all, VMM_SIGNAL));
	pthread_sigmask(SIG_SETMASK, &old, &all);
	assert_true(sigismember(&all, VMM_SIGNAL));
}

static bool is_idle(void)
{
	uint64_t before = clock_read(CLOCK_PROCESS_CPUTIME_ID);

	usleep(100000);
	return clock_read(CLOCK_PROCESS_CPUTIME_ID) - before < 10 * NS_PER_MS;
}

static void a_function_that_feigns_its_end_gains_nothing(UNUSED void **state)
{
	int tries = 100;
	int result;

	assert_done(act_within(ACT_DESERT, 0, 1000000), error);
	while (!is_idle())
		assert_true(--tries);
	assert_int_equal(act_within(ACT_COUNT, 0, SHORT_US), -ETIMEDOUT);
	assert_int_equal(ask(ACT_COUNT, 0), 1);

	/* A polled function's fault can come after its caller has left, and is then the next call's. */
	result = act(ACT_AMBUSH, 0);
	assert_int_equal(result ? result : act(ACT_COUNT, 0), -EILSEQ);
	assert_int_equal(ask(ACT_COUNT, 0), 1);
}

static void *count_once(void *count)
{
	*(uint64_t *)count = act(ACT_COUNT, 0) ? 0 : output[0];
	return NULL;
}

static void any_number_of_threads_may_take_turns(UNUSED void **state)
{
	for (uint64_t i = 0; i < 2 * VMM_FUNCTION_THREADS + 2; i++) {
		pthread_t thread;
		uint64_t count;

		assert_int_equal(pthread_create(&thread, NULL, count_once, &count), 0);
		pthread_join(thread, NULL);
		assert_int_equal(count, 2 * i + 1);
		assert_int_equal(ask(ACT_COUNT, 0), 2 * i + 2);
	}
	assert_int_equal(act_within(ACT_SPIN, 0, SHORT_US), -ETIMEDOUT);
}

static int refuse_thread(UNUSED void *context, UNUSED enum vmm_thread role)
{
	return -EPERM;
}

static void functions_are_apart_and_leave_nothing_behind(UNUSED void **state)
{
	struct vmm_function_options unfit = options;
	struct vmm_function *first = function;
	int64_t descriptors;

	leave_marks(1);
	descriptors = proc_entries("/proc/self/fd");
	set_up(NULL);
	assert_int_equal(ask(ACT_SEARCH, AREA_BYTES), 0);
	tear_down(NULL);
	function = first;

	unfit.poll_us = POLL_US;
	unfit.thread_start = refuse_thread;
	assert_refused(vmm_function_create(&unfit, &first, &error), EPERM, error, "confine");
	unfit.path = "/proc/self/exe";
	assert_refused(vmm_function_create(&unfit, &first, &error), ENOEXEC, error, "-nostdlib");
	assert_int_equal(proc_entries("/proc/self/fd"), descriptors);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(int count, char **arguments)
{
	const struct CMUnitTest tests[] = {
		TEST(buffers_go_in_and_out_up_to_their_limits),
		TEST(state_is_kept_until_a_reset),
		TEST(nothing_survives_a_reset),
		TEST(each_misdeed_has_its_error_and_the_next_call_works),
		TEST(no_budget_is_cut_short_or_missed),
		TEST(the_callers_signals_neither_end_a_call_nor_prolong_it),
		TEST(a_function_that_feigns_its_end_gains_nothing),
		TEST(any_number_of_threads_may_take_turns),
		TEST(functions_are_apart_and_leave_nothing_behind),
	};

	if (count != 3)
		return 2;
	options.path = arguments[1];
	options.poll_us = strcmp(arguments[2], "polled") == 0 ? POLL_US : 0;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
