/*
 * usage: bench_function ACTOR [RESIDENTS]
 *
 * Function guests beside processes, in one run.
 */
#include <err.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vmm.h>

#include "base/clock.h"
#include "base/util.h"
#include "tests/library/actor.h"
#include "tests/library/process.h"

#define MAX_SAMPLES 20000
#define SAMPLING_NS (NS_PER_S / 2)
#define AMPLE_US 10000000
#define RUNAWAY_US 1000

static struct vmm_function_options options = { .size = sizeof(options) };
static struct vmm_function *function;
static struct vmm_error error;
static int requests[2];
static int replies[2];

static void check(int result)
{
	if (result < 0)
		errx(1, "%s", error.message);
}

static int call(enum act act, uint64_t argument, uint32_t budget_us)
{
	struct order order = { act, argument };
	size_t size = sizeof(order);

	return vmm_function_call(function, &order, sizeof(order), &order, &size, budget_us, &error);
}

static void warm_call(void)
{
	check(call(ACT_ECHO, 0, AMPLE_US));
}

static void fresh_call(void)
{
	check(vmm_function_reset(function, &error));
	check(call(ACT_COUNT, 0, AMPLE_US));
}

static void fresh_call_on_many_pages(void)
{
	check(vmm_function_reset(function, &error));
	check(call(ACT_MARK, ACTOR_HEAP_PAGES, AMPLE_US));
}

static void runaway(void)
{
	if (call(ACT_SPIN, 0, RUNAWAY_US) != -ETIMEDOUT)
		errx(1, "the runaway was not stopped by its budget");
}

static void whole_life(void)
{
	check(vmm_function_create(&options, &function, &error));
	warm_call();
	vmm_function_destroy(function);
}

static void pipe_round_trip(void)
{
	struct order order = { 0 };

	if (write(requests[1], &order, sizeof(order)) < 0 || read(replies[0], &order, sizeof(order)) <= 0)
		err(1, "the other process");
}

/* This program is static and returns at once without arguments, which is the least that a process can cost. */
static void fork_and_exec(void)
{
	pid_t child = fork();
	int status;

	if (!child) {
		execl("/proc/self/exe", "child", NULL);
		_exit(1);
	}
	if (child < 0 || waitpid(child, &status, 0) < 0 || status)
		errx(1, "cannot run a child");
}

static int compare(const void *left, const void *right)
{
	return (*(const uint64_t *)left > *(const uint64_t *)right) -
	       (*(const uint64_t *)left < *(const uint64_t *)right);
}

static double percentile_us(const uint64_t *sorted_ns, size_t count, size_t percent)
{
	size_t index = count * percent / 100;

	return (double)sorted_ns[index] / NS_PER_US;
}

/* Prints the times less offset_us, and how many times shorter than peer_us the median is. Returns the median. */
static double measure(const char *name, void (*operation)(void), double offset_us, double peer_us)
{
	AUTO_FREE uint64_t *samples = calloc(MAX_SAMPLES, sizeof(*samples));
	size_t count = 0;
	uint64_t end;
	double median;

	if (!samples)
		err(1, "samples");
	operation();
	for (end = clock_now() + SAMPLING_NS; count < MAX_SAMPLES && (!count || clock_now() < end); count++) {
		uint64_t start = clock_now();

		operation();
		samples[count] = clock_now() - start;
	}
	qsort(samples, count, sizeof(*samples), compare);
	median = percentile_us(samples, count, 50) - offset_us;
	printf("%-44s %10.2f %10.2f %8zu", name, median, percentile_us(samples, count, 99) - offset_us, count);
	printf(peer_us > 0 ? " %8.2f\n" : "\n", peer_us / median);
	return median;
}

static double measure_pipe(void)
{
	struct order order;
	double median;
	pid_t child;

	if (pipe(requests) < 0 || pipe(replies) < 0)
		err(1, "pipe");
	child = fork();
	if (!child) {
		close(requests[1]);
		while (read(requests[0], &order, sizeof(order)) > 0 && write(replies[1], &order, sizeof(order)) > 0)
			continue;
		_exit(0);
	}
	median = measure("peer: round trip to a process, by pipes", pipe_round_trip, 0, 0);
	close(requests[1]);
	waitpid(child, NULL, 0);
	return median;
}

static void measure_polled(double pipe_us)
{
	options.poll_us = 1000;
	check(vmm_function_create(&options, &function, &error));
	measure("warm call, polled", warm_call, 0, pipe_us);
	measure("runaway, polled: time past its budget", runaway, RUNAWAY_US, 0);
	vmm_function_destroy(function);
	options.poll_us = 0;
}

static void measure_memory(long count)
{
	int64_t own = proc_number("/proc/self/status", "VmRSS:");
	int64_t host = proc_number("/proc/meminfo", "MemAvailable:");

	allow_many_descriptors();
	for (long i = 0; i < count; i++) {
		check(vmm_function_create(&options, &function, &error));
		warm_call();
	}
	printf("each of %ld resident functions: %ld KiB in the process, %ld KiB with the kernel's share\n", count,
	       (proc_number("/proc/self/status", "VmRSS:") - own) / count,
	       (host - proc_number("/proc/meminfo", "MemAvailable:")) / count);
}

int main(int count, char **arguments)
{
	long residents = count > 2 ? strtol(arguments[2], NULL, 10) : 1000;
	double process_us;
	double pipe_us;
	cpu_set_t cpus;

	if (count == 1)
		return 0;
	options.path = arguments[1];
	setlinebuf(stdout);
	sched_getaffinity(0, sizeof(cpus), &cpus);
	printf("%-44s %10s %10s %8s %8s\n", "microseconds", "median", "99%", "samples", "speed-up");
	process_us = measure("peer: fork and exec", fork_and_exec, 0, 0);
	pipe_us = measure_pipe();

	check(vmm_function_create(&options, &function, &error));
	measure("warm call on the caller's thread", warm_call, 0, pipe_us);
	measure("call from fresh state", fresh_call, 0, process_us);
	measure("runaway: time past its budget", runaway, RUNAWAY_US, 0);
	measure("call from fresh state that writes 256 pages", fresh_call_on_many_pages, 0, 0);
	vmm_function_destroy(function);
	measure("create, call and destroy", whole_life, 0, process_us);

	if (CPU_COUNT(&cpus) > 1)
		measure_polled(pipe_us);
	else
		puts("polled calls are not measured, since they need a second processor");
	if (residents > 0)
		measure_memory(residents);
	return 0;
}
