#include "cli/run/watch.h"

#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/process.h"

#define BOOT_LIMIT_NS (120 * NS_PER_S)
#define LAST_WORDS_MS 1500 /* the library notices a power-off within a second */

enum { SIGNALS, VM_END, CONSOLE, PASST, ROUTES, OWN_COUNT };

int watch_open(struct watch *watch, const struct run_options *options, struct vmm_error *error)
{
	static const int taken[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH };
	sigset_t set;

	*watch = (struct watch){ .options = options, .started = clock_now() };
	sigemptyset(&set);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++) {
		struct sigaction inherited;

		/* As under nohup. */
		if (sigaction(taken[i], NULL, &inherited) < 0 || inherited.sa_handler != SIG_IGN)
			sigaddset(&set, taken[i]);
	}
	watch->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
	process_catch_signals(NULL);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++)
		sigaddset(&set, taken[i]);
	/* In the background, reading the terminal then fails instead of stopping us, and the command gets end of file.
	 */
	sigaddset(&set, SIGTTIN);
	sigprocmask(SIG_BLOCK, &set, NULL);
	return watch->signals < 0 ? error_errno(error, "cannot watch for signals") : 0;
}

static int give_up(struct watch *watch, int status)
{
	watch->status = watch->status == RUN_TIMED_OUT ? RUN_TIMED_OUT : status;
	watch->has_given_up = true;
	return -ECANCELED;
}

static int blame(struct watch *watch, struct tail *evidence, const char *message)
{
	error_format(&watch->error, NULL, 0, "%s", message);
	if (evidence)
		evidence->is_evidence = true;
	return give_up(watch, RUN_FAILED);
}

static int blame_guest(struct watch *watch, const char *message)
{
	return blame(watch, watch->machine ? &watch->machine->console : NULL, message);
}

static int vm_ended(struct watch *watch, const struct vmm_exit *exit)
{
	if (exit->reason == VMM_EXIT_REBOOT)
		return blame_guest(watch, "the guest rebooted");
	return blame_guest(watch, exit->reason == VMM_EXIT_POWER_OFF ? "the guest powered off" : exit->message);
}

int watch_connection_lost(struct watch *watch)
{
	struct vmm_exit exit;

	if (!watch->machine)
		return blame_guest(watch, "the VM or its agent ended before the command did");
	if (!vmm_wait(watch->machine->vm, LAST_WORDS_MS, &exit))
		return vm_ended(watch, &exit);
	return blame_guest(watch, "the agent in the guest has died");
}

void watch_ask_end(struct watch *watch, int status)
{
	if (watch->grace_end)
		return;
	watch->status = status;
	watch->grace_end = clock_now() + watch->options->grace_ns;
}

void watch_command_ended(struct watch *watch)
{
	watch->phase = PHASE_FINISHING;
	if (watch->grace_end)
		watch->grace_end = clock_now() + watch->options->grace_ns;
}

static int take_signal(struct watch *watch)
{
	struct signalfd_siginfo info;
	int number = read(watch->signals, &info, sizeof(info)) > 0 ? (int)info.ssi_signo : SIGWINCH;

	if (number == SIGWINCH) {
		watch->resized = true;
		return 0;
	}
	if (watch->phase != PHASE_RUNNING)
		return give_up(watch, RUN_SIGNALLED + number);
	watch->pending_signals |= BIT(number);
	if (number != SIGUSR1 && number != SIGUSR2)
		watch_ask_end(watch, RUN_SIGNALLED + number);
	return 0;
}

static uint64_t next_deadline(const struct watch *watch)
{
	uint64_t limit = watch->options->timeout_ns ? watch->started + watch->options->timeout_ns : UINT64_MAX;

	if (watch->grace_end)
		return watch->grace_end;
	return watch->phase == PHASE_BOOTING ? min_u64(limit, watch->started + BOOT_LIMIT_NS) : limit;
}

static int pass_deadline(struct watch *watch)
{
	const struct run_options *options = watch->options;

	if (!watch->grace_end) {
		if (next_deadline(watch) != watch->started + options->timeout_ns)
			return blame_guest(watch, "the agent in the guest has not answered in two minutes");
		watch->pending_signals |= BIT(SIGTERM);
		watch_ask_end(watch, RUN_TIMED_OUT);
		if (watch->phase == PHASE_BOOTING)
			return blame_guest(watch, "--timeout: the agent in the guest had not answered yet");
		return watch->phase == PHASE_PREPARING ? give_up(watch, RUN_TIMED_OUT) : 0;
	}
	/* Ending the VM is surer than any signal, but would take the files with it. */
	if (watch->phase == PHASE_RUNNING && !watch->killed && options->copy_out.count) {
		watch->killed = true;
		watch->pending_signals |= BIT(SIGKILL);
		watch->grace_end = clock_now() + options->grace_ns;
		return 0;
	}
	if (options->copy_out.count)
		error_format(&watch->error, NULL, 0,
			     "--copy-out: the grace period ended first; a longer --grace may help");
	return give_up(watch, watch->status);
}

static int serve_machine(struct watch *watch, const struct pollfd *own, bool caller_is_busy)
{
	struct machine *machine = watch->machine;
	struct vmm_exit exit;

	if (own[CONSOLE].revents)
		tail_read(&machine->console);
	if (own[PASST].revents && !tail_read(&machine->network.passt_log) && machine->network.passt_log.fd < 0)
		return blame(watch, &machine->network.passt_log, "--net user: passt has ended");
	if (own[ROUTES].revents && network_follow_routes(&machine->network, &watch->error) < 0)
		return give_up(watch, RUN_FAILED);
	/* What the guest sent before its end is passed on first. */
	if (own[VM_END].revents && !caller_is_busy && !vmm_wait(machine->vm, 0, &exit))
		return vm_ended(watch, &exit);
	return 0;
}

static void poll_until(const struct watch *watch, struct pollfd *fds, size_t count, uint64_t deadline)
{
	struct timespec timeout = clock_timespec(deadline - min_u64(deadline, clock_now()));

	if (watch->moves_streams)
		interrupt_blocking_calls(false);
	ppoll(fds, count, deadline == UINT64_MAX ? NULL : &timeout, NULL);
	if (watch->moves_streams)
		interrupt_blocking_calls(true);
}

int watch_wait(void *context, struct pollfd *fds, size_t count)
{
	struct watch *watch = context;
	const struct machine *machine = watch->machine;
	struct pollfd all[OWN_COUNT + STREAM_COUNT + 2] = {
		[SIGNALS] = { watch->signals, POLLIN, 0 },
		[VM_END] = { machine ? vmm_event_fd(machine->vm) : -1, POLLIN, 0 },
		[CONSOLE] = { machine ? machine->console.fd : -1, POLLIN, 0 },
		[PASST] = { machine ? machine->network.passt_log.fd : -1, POLLIN, 0 },
		[ROUTES] = { machine ? machine->network.routes : -1, POLLIN, 0 },
	};
	bool caller_is_busy = false;
	int result = 0;

	for (size_t i = 0; i < count; i++)
		all[OWN_COUNT + i] = (struct pollfd){ fds[i].fd, fds[i].events, 0 };
	poll_until(watch, all, OWN_COUNT + count, next_deadline(watch));
	for (size_t i = 0; i < count; i++) {
		fds[i].revents = all[OWN_COUNT + i].revents;
		caller_is_busy |= fds[i].revents != 0;
	}

	if (all[SIGNALS].revents)
		result = take_signal(watch);
	if (!result && clock_now() >= next_deadline(watch))
		result = pass_deadline(watch);
	return result || !machine ? result : serve_machine(watch, all, caller_is_busy);
}
