#include "cli/run/pull.h"

#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/clock.h"

/* Our children end with us, and the next pull removes what they leave. */
static void give_up(UNUSED int signal)
{
	static const char message[] = "vmm: --timeout: the image had not been pulled yet\n";

	(void)!write(STDERR_FILENO, message, sizeof(message) - 1);
	_exit(VMM_STATUS_TIMED_OUT);
}

/* 0 turns it off. */
static void set_alarm(uint64_t ns)
{
	struct timespec wait = clock_timespec(ns ? ns + NS_PER_MS : 0);
	struct itimerval timer = { .it_value = { wait.tv_sec, wait.tv_nsec / 1000 } };

	setitimer(ITIMER_REAL, &timer, NULL);
}

int run_pull(struct run_options *options, struct vmm_error *error)
{
	struct image_pull pull = {
		.reference = options->image,
		.when = options->pull,
		.limits = IMAGE_DEFAULT_LIMITS,
		.show_progress = isatty(STDERR_FILENO),
	};
	uint64_t start = clock_now();
	sighandler_t earlier = signal(SIGALRM, give_up);
	struct image_file file;
	int result;

	set_alarm(options->timeout_ns);
	result = image_pull(&pull, &file, error);
	set_alarm(0);
	signal(SIGALRM, earlier);
	if (options->timeout_ns)
		options->timeout_ns -= min_u64(clock_now() - start, options->timeout_ns - 1);
	if (result < 0)
		return error_blame(error, result, "image");
	options->sandbox.image = strdup(file.path); /* for as long as the process lives */
	return options->sandbox.image ? 0 : error_no_memory(error);
}
