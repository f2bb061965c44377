/*
 * Only the main thread may remove a socket or touch the terminal: the others' seccomp filters forbid it. So a thread
 * that must end the process sends END_SIGNAL to the main thread, whose handler cleans up and exits. That reaches it
 * even while it waits for a page that will never come. Should it not, the sender exits without the cleanup.
 */
#include "cli/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "api/firecracker.h"
#include "base/clock.h"
#include "base/thread.h"
#include "cli/terminal.h"
#include "jail/seccomp.h"

#define END_SIGNAL (VMM_SIGNAL - 1)
#define CLEANUP_WAIT_NS (2 * NS_PER_S)
#define SHED_STACK_BYTES (64 * KIB)
#define FILE_SIZE_STATUS 151
#define BY_SIGNAL (-1) /* in place of a status */

static const struct {
	int signal;
	int status;
} fatal_signals[] = {
	{ SIGSYS, SECCOMP_EXIT_STATUS },
	{ SIGBUS, 149 },
	{ SIGSEGV, 150 },
	{ SIGXFSZ, FILE_SIZE_STATUS },
	{ SIGXCPU, 154 },
	{ SIGHUP, 156 },
	{ SIGILL, 157 },
	{ SIGTERM, BY_SIGNAL },
	{ SIGINT, BY_SIGNAL },
	{ SIGQUIT, BY_SIGNAL },
	{ SIGABRT, BY_SIGNAL },
	{ SIGFPE, BY_SIGNAL },
	{ SIGALRM, BY_SIGNAL },
	{ SIGUSR1, BY_SIGNAL },
	{ SIGUSR2, BY_SIGNAL },
};

static void (*_Atomic cleanup_function)(int signal);
static _Thread_local bool on_main_thread;
static pid_t process_id;
static _Atomic int ending_status;
static _Atomic int ending_signal;

void process_open_standard_streams(void)
{
	struct pollfd streams[] = { { .fd = STDIN_FILENO }, { .fd = STDOUT_FILENO }, { .fd = STDERR_FILENO } };

	if (poll(streams, ARRAY_SIZE(streams), 0) <= 0)
		return;
	/* open takes the lowest free number. A jail has no /dev/null, but its root fails every read and write. */
	for (size_t i = 0; i < ARRAY_SIZE(streams); i++)
		if ((streams[i].revents & POLLNVAL) && open("/dev/null", O_RDWR) < 0 && open("/", O_RDONLY) < 0)
			_exit(STATUS_FAILURE);
}

void process_raise_descriptor_limit(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < files.rlim_max) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
}

__attribute__((noinline)) void process_shed_memory(void)
{
	/* The margin is for this frame and for madvise's. */
	uintptr_t unused_end = align_down((uintptr_t)__builtin_frame_address(0) - KIB, PAGE_BYTES);

	malloc_trim(0);
	(void)madvise((void *)(unused_end - SHED_STACK_BYTES), SHED_STACK_BYTES, MADV_DONTNEED);
}

static void clean_up(int signal)
{
	void (*cleanup)(int signal) = atomic_exchange(&cleanup_function, NULL);

	terminal_restore();
	if (cleanup)
		cleanup(signal);
	logger_mend();
}

static void die_by(int number)
{
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, number);
	sigaction(number, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
	sigprocmask(SIG_UNBLOCK, &only, NULL);
	syscall(SYS_tgkill, process_id, process_id, number);
}

static noreturn void end(int status, int signal)
{
	if (on_main_thread) {
		clean_up(signal);
		/* This returns in the first process of a PID namespace, which cannot signal itself to death. */
		if (status == BY_SIGNAL)
			die_by(signal);
	} else {
		_Atomic uint32_t never = 0;

		ending_status = status;
		ending_signal = signal;
		syscall(SYS_tgkill, process_id, process_id, END_SIGNAL);
		for (uint64_t deadline = clock_now() + CLEANUP_WAIT_NS; clock_now() < deadline;)
			futex_wait(&never, 0, CLEANUP_WAIT_NS / 4);
	}
	_exit(status == BY_SIGNAL ? 128 + signal : status);
}

static void on_end_signal(int signal)
{
	if (ending_status)
		end(ending_status, ending_signal);
	end(BY_SIGNAL, signal);
}

static void on_fatal_signal(int signal, siginfo_t *info, UNUSED void *context)
{
	const char *thread = thread_name() ? thread_name() : seccomp_thread_name();
	int status = BY_SIGNAL;

	if (!thread)
		thread = on_main_thread ? "main" : "unnamed";
	for (size_t i = 0; i < ARRAY_SIZE(fatal_signals); i++)
		if (fatal_signals[i].signal == signal)
			status = fatal_signals[i].status;

	if (status != BY_SIGNAL)
		firecracker_log(VMM_LOG_ERROR, "Shutting down VM after intercepting signal %d, code %d.", signal,
				info->si_code);
	if (signal == SIGSYS && info->si_code > 0)
		firecracker_log(VMM_LOG_ERROR, "Shutting down VM after intercepting a bad syscall (%d).",
				info->si_syscall);
	if (signal == SIGSYS && info->si_code > 0)
		logger_report("the seccomp filter forbids system call %d (%s) on the thread \"%s\"", info->si_syscall,
			      seccomp_call_name(info->si_syscall), thread);
	else if (status != BY_SIGNAL)
		logger_report("ended by SIG%s on the thread \"%s\"", sigabbrev_np(signal), thread);
	end(status, signal);
}

void process_catch_signals(void (*cleanup)(int signal))
{
	struct sigaction fatal = { .sa_sigaction = on_fatal_signal, .sa_flags = SA_SIGINFO };
	struct sigaction ending = { .sa_handler = on_end_signal };
	sigset_t caught;

	cleanup_function = cleanup;
	on_main_thread = true;
	process_id = getpid();
	sigfillset(&fatal.sa_mask);
	sigfillset(&ending.sa_mask);
	sigemptyset(&caught);

	sigaction(SIGPIPE, &(struct sigaction){ .sa_handler = SIG_IGN }, NULL);
	sigaction(END_SIGNAL, &ending, NULL);
	sigaddset(&caught, END_SIGNAL);
	for (size_t i = 0; i < ARRAY_SIZE(fatal_signals); i++) {
		struct sigaction inherited;

		sigaction(fatal_signals[i].signal, &fatal, &inherited);
		sigaddset(&caught, fatal_signals[i].signal);
		/* A shell has its background jobs ignore SIGINT and SIGQUIT. */
		if (inherited.sa_handler == SIG_IGN && fatal_signals[i].status == BY_SIGNAL)
			sigaction(fatal_signals[i].signal, &inherited, NULL);
	}
	sigprocmask(SIG_UNBLOCK, &caught, NULL);
}

void process_exit(int status)
{
	clean_up(0);
	firecracker_log_exit(status);
	exit(status);
}

/* Only the signal is missing: the library's threads block it. */
void process_drive_failed(UNUSED void *context, const char *drive_id, int code)
{
	if (code != EFBIG)
		return;
	logger_report("drive %s: a write went past the limit on a file's size (RLIMIT_FSIZE, the jail's fsize)",
		      drive_id);
	firecracker_log(VMM_LOG_ERROR, "Shutting down VM after intercepting signal %d, code 0.", SIGXFSZ);
	end(FILE_SIZE_STATUS, SIGXFSZ);
}

void process_memory_lost(UNUSED void *context)
{
	logger_report("the page-fault handler has gone, and the guest's memory with it");
	firecracker_log_exit(STATUS_FAILURE);
	end(STATUS_FAILURE, 0);
}
