#include "container/proxy.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "cli/process.h"
#include "container/cgroups.h"
#include "container/guest.h"
#include "container/log.h"

#define GRACE_MS 10000 /* for a process whose output nobody reads any more */
#define KILLED (VMM_STATUS_SIGNALLED + SIGKILL)

enum { JOB, SIGNALS, LISTENER, OTHER, RUNTIME, POLL_COUNT };

/* SIGCONT would start a container that has only been created. The last few real-time signals are the library's and
 * cli/process.c's. */
void proxy_signals(sigset_t *set)
{
	static const int passed[] = { SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGWINCH, SIGPWR };

	sigemptyset(set);
	for (size_t i = 0; i < ARRAY_SIZE(passed); i++)
		sigaddset(set, passed[i]);
	for (int number = SIGRTMIN; number < VMM_SIGNAL - 1; number++)
		sigaddset(set, number);
}

int proxy_prepare(struct proxy *proxy, struct vmm_error *error)
{
	sigset_t set;

	process_catch_signals(NULL);
	proxy_signals(&set);
	sigprocmask(SIG_BLOCK, &set, NULL);
	proxy->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
	if (proxy->signals < 0)
		return error_errno(error, "cannot watch for signals");
	proxy->started = fd_event(error);
	return proxy->started < 0 ? proxy->started : 0;
}

/* Even after a failure this process has to stay until the runtime has read of it, since hooks use its namespaces. */
static void report(const struct proxy *proxy, int result, uint32_t status, const struct vmm_error *error)
{
	struct proxy_report message = { result, status, *error };
	char byte;

	send(proxy->runtime, &message, sizeof(message), MSG_NOSIGNAL);
	if (recv(proxy->runtime, &byte, 1, 0) != 1 || result < 0)
		_exit(STATUS_VM_FAILED);
}

void proxy_fail(const struct proxy *proxy, int result, const struct vmm_error *error)
{
	report(proxy, result, 0, error);
	_exit(STATUS_VM_FAILED);
}

static void on_started(void *context)
{
	fd_signal(((const struct proxy *)context)->started);
}

static struct winsize terminal_size(void)
{
	struct winsize size = { 0 };

	ioctl(STDIN_FILENO, TIOCGWINSZ, &size);
	return size;
}

static int spawn(struct proxy *proxy, struct vmm_job **job, struct vmm_error *error)
{
	struct winsize size = terminal_size();
	struct vmm_command command = {
		.size = sizeof(command),
		.argv = proxy->process->argv,
		.env = proxy->process->env,
		.workdir = proxy->process->cwd,
		.stdin_fd = STDIN_FILENO,
		.stdout_fd = STDOUT_FILENO,
		.stderr_fd = STDERR_FILENO,
		.grace_ms = GRACE_MS,
		.started = on_started,
		.context = proxy,
		.rows = size.ws_row,
		.columns = size.ws_col,
		.tty = proxy->process->terminal,
		.container = proxy->container,
	};

	return vmm_sandbox_spawn(proxy->sandbox, &command, job, error);
}

static void pass_signal(const struct proxy *proxy, struct vmm_job *job)
{
	struct winsize size = terminal_size();
	struct signalfd_siginfo info;

	if (read(proxy->signals, &info, sizeof(info)) < 0)
		return;
	if (info.ssi_signo == SIGWINCH && proxy->process->terminal)
		vmm_sandbox_resize(job, size.ws_row, size.ws_col);
	else
		vmm_sandbox_signal(job, (int)info.ssi_signo, NULL);
}

/* Returns true once other is readable, or false once the job has ended. */
static bool serve(const struct proxy *proxy, struct vmm_job *job, int other)
{
	struct pollfd fds[POLL_COUNT] = {
		[JOB] = { vmm_sandbox_job_fd(job), POLLIN, 0 }, [SIGNALS] = { proxy->signals, POLLIN, 0 },
		[LISTENER] = { proxy->listener, POLLIN, 0 },    [OTHER] = { other, POLLIN, 0 },
		[RUNTIME] = { proxy->runtime, 0, 0 },
	};

	for (;;) {
		if (poll(fds, ARRAY_SIZE(fds), -1) < 0)
			continue;
		if (fds[OTHER].revents || fds[JOB].revents)
			return fds[OTHER].revents;
		if (fds[RUNTIME].revents)
			_exit(STATUS_VM_FAILED);
		if (fds[SIGNALS].revents)
			pass_signal(proxy, job);
		if (fds[LISTENER].revents)
			guest_hand_over(proxy->sandbox, proxy->listener);
	}
}

/* The console's last lines say why a guest has crashed. */
static void log_console(const struct proxy *proxy)
{
	char text[4 * KIB], *rest;

	if (!vmm_sandbox_check(proxy->sandbox, NULL))
		return;
	vmm_sandbox_console(proxy->sandbox, text, sizeof(text));
	for (const char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
		runtime_log("warning", line);
}

static void await_start(struct proxy *proxy, struct vmm_job *job)
{
	struct vmm_outcome outcome = { .size = sizeof(outcome) };
	struct vmm_error error = { 0 };
	int result = 0;

	if (!serve(proxy, job, proxy->started)) {
		result = vmm_sandbox_wait(job, 0, &outcome, &error)
				 ?: error_set(&error, EIO, "the process did not start");
		log_console(proxy);
	}
	report(proxy, result, result == -ENOEXEC ? outcome.status : 0, &error);
	fd_close(&proxy->runtime);
}

/* The guest keeps no changes to a share to itself, and its own disk has no name. So a VMM just exits too. */
void proxy_run(struct proxy *proxy)
{
	struct vmm_outcome outcome = { .size = sizeof(outcome) };
	struct vmm_error error;
	struct vmm_job *job;
	int result = spawn(proxy, &job, &error);

	if (result < 0)
		proxy_fail(proxy, result, &error);
	await_start(proxy, job);
	serve(proxy, job, -1);
	result = vmm_sandbox_wait(job, 0, &outcome, &error);
	/* The VMM has gone, and this process with it. */
	if (result == -ESHUTDOWN)
		_exit(KILLED);
	if (result < 0) {
		log_console(proxy);
		runtime_log("error", error.message);
		_exit(STATUS_VM_FAILED);
	}
	if (outcome.out_of_memory && outcome.status == KILLED)
		cgroups_run_out(proxy->memory_limit);
	_exit((int)outcome.status);
}
