#include "cli/run/session.h"

#include <limits.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/cache_dir.h"
#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "cli/process.h"
#include "cli/program.h"
#include "cli/terminal.h"
#include "jail/seccomp.h"

#define ANSWER_WAIT_NS (130 * NS_PER_S) /* a VM answers once its guest has booted */

static void report_console(struct session *session)
{
	char text[4 * KIB];

	vmm_sandbox_console(session->sandbox, text, sizeof(text));
	logger_report_console(text);
}

/* Takes the status so far, and returns the new one. */
static int report_lost_network(struct session *session, int status)
{
	if (!session->sandbox || !vmm_sandbox_check_network(session->sandbox, &session->error))
		return status;
	run_report(&session->error);
	return status == VMM_STATUS_TIMED_OUT ? status : VMM_STATUS_FAILED;
}

int session_fail(struct session *session, int result, const struct vmm_outcome *outcome)
{
	if (result == -ECANCELED && session->watch.phase == PHASE_PREPARING)
		return report_lost_network(session, session->watch.status);
	if (result == -ECANCELED)
		return session->watch.status;
	run_report(&session->error);
	if (outcome && outcome->status == VMM_STATUS_NOT_FOUND && session->options.may_mean_image)
		logger_report(
			"the default root has only BusyBox; to run a container image, put --image before its name");
	if (session->sandbox && vmm_sandbox_check(session->sandbox, NULL) < 0)
		report_console(session);
	if (session->watch.status == VMM_STATUS_TIMED_OUT)
		return VMM_STATUS_TIMED_OUT;
	return outcome && result == -ENOEXEC ? (int)outcome->status : VMM_STATUS_FAILED;
}

static int confine_library_thread(void *context, enum vmm_thread role)
{
	const struct session *session = context;
	/* The library has kept a share's threads to that share, which no other thread may open. */
	int result = role == VMM_THREAD_SHARE ? 0 : paths_confine(&session->paths, NULL);

	return result < 0 ? result : seccomp_thread_start(NULL, role);
}

static int confine(struct session *session)
{
	int result = paths_refuse_volumes(&session->paths, &session->error);

	if (result < 0)
		return error_prefix(&session->error, result, "%s", session->options.copy_out_name);
	return paths_confine(&session->paths, &session->error) ?: seccomp_confine(ROLE_RUN, &session->error);
}

static void notify(void *context, const struct vmm_log_entry *entry)
{
	const struct session *session = context;

	if (entry->level <= VMM_LOG_WARN)
		logger_notify(session->listener.notices, entry->message);
}

/* What an allow-list refuses goes to stderr, or with --detach to `vmm logs`. */
static int listen_to_library(struct session *session, struct vmm_sandbox_options *options)
{
	if (!options->allow)
		return 0;
	options->log = notify;
	return session->options.detach ? listener_open_notices(&session->listener, &session->error) : 0;
}

static int await_guest(struct session *session)
{
	struct vmm_sandbox *sandbox = session->sandbox;
	int result =
		watch_wait(&session->watch, vmm_sandbox_ready_fd(sandbox), vmm_sandbox_event_fd(sandbox), UINT64_MAX);

	if (result == -ECANCELED && session->watch.status == VMM_STATUS_TIMED_OUT) {
		logger_report("--timeout: the agent in the guest had not answered yet");
		report_console(session);
	}
	return result > 0 ? vmm_sandbox_check(sandbox, &session->error) : result;
}

static int compose_command(struct session *session)
{
	struct run_options *options = &session->options;
	int result = vmm_sandbox_image_command(session->sandbox, options->entrypoint, options->command,
					       &session->composed, &session->error);

	if (result < 0)
		return result;
	options->command = (const char *const *)session->composed;
	if (!*options->command && !options->detach && !options->sandbox.for_template)
		options->command = run_shell;
	return 0;
}

static int create_sandbox(struct session *session, const struct vmm_sandbox_options *options)
{
	struct vmm_from *from = &session->options.fork;
	int result;

	if (!session->options.from)
		return vmm_sandbox_create(options, &session->sandbox, &session->error);
	result = vmm_sandbox_create_from(from, options, &session->sandbox, &session->error);
	fd_close(&from->fork);
	return result;
}

int session_create(struct session *session)
{
	struct vmm_sandbox_options options = session->options.sandbox;
	const struct vmm_machine *machine;
	char passt[PATH_MAX] = "", cache_dir[PATH_MAX];
	int result;

	process_raise_descriptor_limit();
	/* The library reads no environment. If there is no such program, this path fails there. */
	if (options.net == VMM_SANDBOX_NET_USER)
		program_find("passt", passt);
	options.passt = *passt ? passt : NULL;
	options.scratch_dir = scratch_dir_of_user();
	options.context = session;
	options.thread_start = confine_library_thread;
	options.paused = true;
	result = cache_dir_choose(&options, session->options.no_cache, cache_dir, &session->error);
	if (!result)
		result = listen_to_library(session, &options);
	if (!result)
		result = create_sandbox(session, &options);
	if (!result && session->options.composes)
		result = compose_command(session);
	if (!result)
		result = confine(session) ?: vmm_resume(vmm_sandbox_vm(session->sandbox), &session->error);
	if (result < 0)
		return session_fail(session, result, NULL);

	session->has_run = true;
	session->watch.network = vmm_sandbox_network_fd(session->sandbox);
	machine = vmm_get_config(vmm_sandbox_vm(session->sandbox))->machine;
	session->listener.record.header.cpus = machine->vcpu_count;
	session->listener.record.header.memory_mib = machine->mem_size_mib;
	listener_note(&session->listener, RECORD_STARTING, -1);
	result = await_guest(session);
	return result < 0 ? session_fail(session, result, NULL) : 0;
}

/* Fills fds as listener_receive does. */
static int ask_for_connection(struct session *session, int *fds, struct vmm_error *error)
{
	AUTO_CLOSE int fd = names_dial(&session->other, error);
	const char *name = session->other.name;
	int result;

	if (fd < 0)
		return fd;
	/* A VM of release 1 waits for this. */
	send(fd, "c", 1, MSG_NOSIGNAL);
	result = watch_wait(&session->watch, fd, -1, clock_now() + ANSWER_WAIT_NS);
	if (result == -ECANCELED && session->watch.status == VMM_STATUS_TIMED_OUT)
		logger_report("--timeout: the VM named %s had not answered yet", name);
	if (result < 0)
		return result == -ETIME ? error_set(error, ETIME, "the VM named %s does not answer", name) : result;
	if (listener_receive(fd, fds, 2) <= 0)
		return error_set(error, ENOENT, "the VM named %s has ended", name);
	return fds[0] < 0 ? error_set(error, EAGAIN, "the VM named %s cannot take another command now", name) : 0;
}

static int connect_again(void *session, struct vmm_error *error)
{
	int fds[2] = { -1, -1 };
	int result = ask_for_connection(session, fds, error);

	fd_close(&fds[1]);
	return result ?: fds[0];
}

int session_attach(struct session *session)
{
	struct vmm_sandbox_link link = { .size = sizeof(link), .connect = connect_again, .context = session };
	int fds[2] = { -1, -1 };
	int result = names_find(&session->other, session->options.operand, &session->error);

	if (!result)
		result = ask_for_connection(session, fds, &session->error) ?: confine(session);
	link.connection = fds[0];
	link.event_fd = fds[1];
	if (!result)
		result = vmm_sandbox_attach(&link, &session->sandbox, &session->error);
	fd_close(&fds[0]);
	fd_close(&fds[1]);
	return result < 0 ? session_fail(session, result, NULL) : 0;
}

int session_note_failure(struct session *session, int result)
{
	struct record_cause cause = { 0 };

	snprintf(cause.message, sizeof(cause.message), "%s", session->error.message);
	if (vmm_sandbox_check(session->sandbox, NULL) || !vmm_sandbox_check_network(session->sandbox, NULL))
		vmm_sandbox_console(session->sandbox, cause.console, sizeof(cause.console));
	record_set_cause(&session->listener.record, &cause);
	/* The command's success is void if what it wrote may be lost. */
	if (!session->listener.record.header.status && session->options.disks.has_writable)
		session->listener.record.header.status = VMM_STATUS_FAILED;
	listener_note(&session->listener, result == -ESHUTDOWN ? RECORD_ENDED : RECORD_FAILED, VMM_STATUS_FAILED);
	return VMM_STATUS_FAILED;
}

int session_unmount(struct session *session, int status)
{
	const struct run_options *options = &session->options;
	struct watch *watch = &session->watch;
	uint64_t now = clock_now();
	uint64_t grace_ns = watch->grace_end ? watch->grace_end - min_u64(watch->grace_end, now) : watch->grace_ns;
	struct vmm_job *job;
	int result;

	if (!session->has_run || !(options->shares.has_writable || options->disks.has_writable))
		return status;
	result = vmm_sandbox_check(session->sandbox, &session->error);
	if (result < 0)
		return status ? status : session_fail(session, result, NULL);
	session->listener.sandbox = NULL;
	watch->phase = PHASE_FINISHING;
	result = vmm_sandbox_stop(session->sandbox, (uint32_t)min_u64(grace_ns / NS_PER_MS, INT32_MAX), &job,
				  &session->error);
	if (!result)
		result = watch_wait_for_stop(watch, job, now + grace_ns + SESSION_UNMOUNT_WAIT_NS);
	if (!result)
		result = vmm_sandbox_wait(job, 0, NULL, &session->error);
	if (result == -ETIME || result == -ECANCELED) {
		error_format(&session->error, NULL, 0, SESSION_UNFINISHED);
		run_report(&session->error);
	}
	/* `vmm stop` learns of it from the record. */
	if (result < 0 && options->disks.has_writable && session->listener.record.fd >= 0)
		session_note_failure(session, -EIO);
	if (result == -ETIME)
		return status == VMM_STATUS_TIMED_OUT ? status : VMM_STATUS_FAILED;
	return result < 0 ? session_fail(session, result, NULL) : status;
}

struct vmm_command session_command(const struct session *session)
{
	const struct run_options *options = &session->options;
	/* A sandbox of our own has them as its defaults. But a terminal sets TERM, and the user's word comes after
	 * that. */
	bool needs_settings = !vmm_sandbox_vm(session->sandbox) || options->tty;

	return (struct vmm_command){
		.size = sizeof(struct vmm_command),
		.argv = options->command,
		.env = needs_settings ? options->sandbox.env : NULL,
		.user = options->sandbox.user,
		.workdir = options->sandbox.workdir,
		.stdin_fd = -1,
		.stdout_fd = -1,
		.stderr_fd = -1,
		.grace_ms = watch_grace_ms(&session->watch),
		.tty = options->tty,
		.process_one = options->process_one,
	};
}

/* A run whose files do not come out in time has failed, even if its command ended with 0. */
static int status_if_grace_ends(const struct vmm_outcome *outcome)
{
	if (outcome->timed_out)
		return VMM_STATUS_TIMED_OUT;
	return outcome->status ? (int)outcome->status : VMM_STATUS_FAILED;
}

static int run_command(struct session *session, struct vmm_outcome *outcome)
{
	struct vmm_command command = session_command(session);
	struct watch *watch = &session->watch;
	int result;

	command.stdin_fd = STDIN_FILENO;
	command.stdout_fd = STDOUT_FILENO;
	command.stderr_fd = STDERR_FILENO;
	if (watch->timeout_end != UINT64_MAX)
		command.timeout_ms = (watch->timeout_end - min_u64(watch->timeout_end, clock_now())) / NS_PER_MS + 1;
	if (command.tty) {
		watch_terminal_size(&command.rows, &command.columns);
		terminal_take(TERMINAL_RAW);
	}
	result = vmm_sandbox_spawn(session->sandbox, &command, &watch->command, &session->error);
	watch->phase = PHASE_COMMAND;
	session->listener.has_command = true;
	if (!result)
		result = watch_job(watch, watch->command, outcome, &session->error);
	terminal_restore();
	if (outcome->cut_short)
		watch_start_grace(watch, status_if_grace_ends(outcome));
	if (!result && outcome->stopped && outcome->status > VMM_STATUS_SIGNALLED)
		return error_set(&session->error, ESHUTDOWN, "the VM was stopped");
	return result;
}

int session_run(struct session *session)
{
	struct vmm_outcome outcome = { 0 };
	int result = session_copy_in(session);

	if (result)
		return result;
	session->listener.sandbox = session->sandbox;
	listener_note(&session->listener, RECORD_RUNNING, -1);
	result = *session->options.command ? run_command(session, &outcome) : 0;
	if (result < 0)
		return session_fail(session, result, &outcome);
	if (outcome.out_of_memory)
		logger_report(SESSION_OUT_OF_MEMORY);
	return report_lost_network(session, session_copy_out(session, (int)outcome.status));
}
