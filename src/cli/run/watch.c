#include "cli/run/watch.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/process.h"

enum { FIRST, SECOND, SIGNALS, NETWORK, LISTENER };

int watch_open(struct watch *watch, const struct run_options *options, struct listener *listener,
	       void (*cleanup)(int signal), struct vmm_error *error)
{
	static const int taken[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH };
	sigset_t set;

	*watch = (struct watch){ .listener = listener,
				 .network = -1,
				 .timeout_end = options->timeout_ns ? clock_now() + options->timeout_ns : UINT64_MAX,
				 .grace_ns = options->grace_ns };
	sigemptyset(&set);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++) {
		struct sigaction inherited;

		/* As under nohup. */
		if (sigaction(taken[i], NULL, &inherited) < 0 || inherited.sa_handler != SIG_IGN)
			sigaddset(&set, taken[i]);
	}
	watch->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
	process_catch_signals(cleanup);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++)
		sigaddset(&set, taken[i]);
	sigprocmask(SIG_BLOCK, &set, NULL);
	return watch->signals < 0 ? error_errno(error, "cannot watch for signals") : 0;
}

uint32_t watch_grace_ms(const struct watch *watch)
{
	return (uint32_t)min_u64(watch->grace_ns / NS_PER_MS, INT32_MAX);
}

void watch_terminal_size(uint16_t *rows, uint16_t *columns)
{
	struct winsize size = { .ws_row = 24, .ws_col = 80 };

	if (ioctl(STDIN_FILENO, TIOCGWINSZ, &size) < 0)
		ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
	*rows = size.ws_row;
	*columns = size.ws_col;
}

void watch_start_grace(struct watch *watch, int status)
{
	if (watch->grace_end)
		return;
	watch->status = status;
	watch->grace_end = clock_now() + watch->grace_ns;
}

static int give_up(struct watch *watch, int status)
{
	watch->status = watch->status == VMM_STATUS_TIMED_OUT ? VMM_STATUS_TIMED_OUT : status;
	return -ECANCELED;
}

static int begin_end(struct watch *watch, int signal, int status)
{
	watch->network = -1;
	if (watch->phase != PHASE_COMMAND)
		return give_up(watch, status);
	return vmm_sandbox_terminate(watch->command, signal, watch_grace_ms(watch), NULL);
}

static int take_signal(struct watch *watch)
{
	struct signalfd_siginfo info;
	int number = read(watch->signals, &info, sizeof(info)) > 0 ? (int)info.ssi_signo : SIGWINCH;
	uint16_t rows, columns;

	if (number == SIGWINCH && watch->command) {
		watch_terminal_size(&rows, &columns);
		vmm_sandbox_resize(watch->command, rows, columns);
	}
	if ((number == SIGUSR1 || number == SIGUSR2) && watch->command)
		vmm_sandbox_signal(watch->command, number, NULL);
	if (number == SIGWINCH || number == SIGUSR1 || number == SIGUSR2)
		return 0;
	/* A closing terminal sends SIGHUP twice, and systemd sends it along with SIGTERM. */
	watch->stop_signals += number != SIGHUP;
	/* `vmm stop --grace` sends its value along. */
	if (number == SIGTERM && info.ssi_code == SI_QUEUE && info.ssi_int >= 0)
		watch->grace_ns = (uint64_t)info.ssi_int * NS_PER_MS;
	return begin_end(watch, number, VMM_STATUS_SIGNALLED + number);
}

static uint64_t own_deadline(const struct watch *watch)
{
	if (watch->phase == PHASE_COMMAND)
		return UINT64_MAX;
	return watch->grace_end ? watch->grace_end : watch->timeout_end;
}

static int pass_deadline(struct watch *watch)
{
	if (watch->grace_end)
		return -ECANCELED;
	if (watch->phase == PHASE_PREPARING)
		return give_up(watch, VMM_STATUS_TIMED_OUT);
	watch_start_grace(watch, VMM_STATUS_TIMED_OUT);
	return 0;
}

int watch_wait(struct watch *watch, int first, int second, uint64_t deadline)
{
	int result = 0;

	while (!result) {
		struct pollfd fds[LISTENER + LISTENER_POLL_COUNT] = {
			[FIRST] = { first, POLLIN, 0 },
			[SECOND] = { second, POLLIN, 0 },
			[SIGNALS] = { watch->signals, POLLIN, 0 },
			[NETWORK] = { watch->phase == PHASE_FINISHING ? -1 : watch->network, POLLIN, 0 },
		};
		uint64_t next = min_u64(deadline, own_deadline(watch));
		struct timespec timeout = clock_timespec(next - min_u64(next, clock_now()));

		listener_prepare(watch->listener, fds + LISTENER);
		ppoll(fds, ARRAY_SIZE(fds), next == UINT64_MAX ? NULL : &timeout, NULL);
		listener_serve(watch->listener, fds + LISTENER);
		if (fds[SIGNALS].revents)
			result = take_signal(watch);
		else if (fds[NETWORK].revents)
			result = begin_end(watch, SIGTERM, VMM_STATUS_FAILED);
		else if (fds[FIRST].revents || fds[SECOND].revents)
			return fds[FIRST].revents ? FIRST : SECOND;
		else if (clock_now() >= own_deadline(watch))
			result = pass_deadline(watch);
		else if (clock_now() >= deadline)
			result = -ETIME;
	}
	return result;
}

int watch_job(struct watch *watch, struct vmm_job *job, struct vmm_outcome *outcome, struct vmm_error *error)
{
	int result = watch_wait(watch, vmm_sandbox_job_fd(job), -1, UINT64_MAX);

	*outcome = (struct vmm_outcome){ .size = sizeof(*outcome) };
	if (!result)
		result = vmm_sandbox_wait(job, 0, outcome, error);
	if (watch->command == job)
		watch->command = NULL;
	vmm_sandbox_release(job);
	return result;
}

int watch_wait_for_stop(struct watch *watch, struct vmm_job *stop, uint64_t deadline)
{
	int result;

	watch->network = -1;
	watch->timeout_end = UINT64_MAX;
	watch->grace_end = 0;
	do
		result = watch_wait(watch, vmm_sandbox_job_fd(stop), -1, deadline);
	while (result == -ECANCELED && watch->stop_signals < 2);
	return result;
}
