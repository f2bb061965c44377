#include "cli/run/service.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "jail/startup.h"

#define STOP_WAIT_NS (10 * NS_PER_S) /* after the grace period, for the kills */

/* Opened before the confinement. */
static int parent = -1, null = -1, started = -1;

static void open_own_files(void)
{
	/* A jail has no /dev/null, but its root fails every read and write. */
	null = open(access("/dev/null", F_OK) ? "/" : "/dev/null", O_RDONLY | O_CLOEXEC);
	started = fd_event(NULL);
}

/* Whatever else we inherited may be a pipe whose reader waits for its end. */
static void close_all_but(int ready, int *kept)
{
	const int first = STDERR_FILENO + 1;
	int aside = fcntl(*kept, F_DUPFD, first + 2);

	parent = dup2(ready, first);
	fcntl(parent, F_SETFD, FD_CLOEXEC);
	*kept = aside < 0 ? -1 : dup3(aside, first + 1, O_CLOEXEC);
	closefrom(first + (*kept < 0 ? 1 : 2));
}

static int print_name(const char *name)
{
	if (puts(name) >= 0 && !fflush(stdout))
		return 0;
	logger_report("the VM named %s is running, but its name cannot be printed: %s", name, error_text(errno));
	return VMM_STATUS_FAILED;
}

/* Returns the status for a child that has ended before it was ready. One that exits has given its own reason. */
static int reap(pid_t child, const char *name)
{
	int ending = 0;

	waitpid(child, &ending, 0);
	if (WIFSIGNALED(ending))
		logger_report("the process of the VM named %s was killed by signal %d before the VM was ready", name,
			      WTERMSIG(ending));
	return WIFEXITED(ending) && WEXITSTATUS(ending) ? WEXITSTATUS(ending) : VMM_STATUS_FAILED;
}

bool service_detach(const char *name, int *kept, int *status)
{
	int ready[2];
	pid_t child;
	char byte;

	/* The jailer has forked already, and its pid file names this process. */
	if (startup_is_awaited()) {
		open_own_files();
		return true;
	}
	*status = VMM_STATUS_FAILED;
	if (pipe2(ready, O_CLOEXEC) < 0 || (child = fork()) < 0) {
		logger_report("cannot detach: %s", error_text(errno));
		return false;
	}
	close(ready[child ? 1 : 0]);
	if (!child) {
		close_all_but(ready[1], kept);
		setsid();
		open_own_files();
		return true;
	}
	*status = read(ready[0], &byte, 1) == 1 ? print_name(name) : reap(child, name);
	close(ready[0]);
	return false;
}

/* Tells the parent that the VM is ready, and lets go of all that it could be waiting on. */
static bool leave_parent(void)
{
	for (int i = STDIN_FILENO; i <= STDERR_FILENO; i++)
		dup2(null, i);
	startup_done();
	return !chdir("/") && (parent < 0 || write(parent, "", 1) == 1);
}

static void on_started(UNUSED void *context)
{
	fd_signal(started);
}

/* Returns once the command has been executed. If its output is kept, it is then the watch's command. */
static int launch(struct session *session, bool keep_output, struct vmm_outcome *outcome)
{
	struct vmm_command command = session_command(session);
	int ends[2] = { -1, -1 };
	int result = keep_output ? listener_open_outputs(&session->listener, ends, &session->error) : 0;
	struct vmm_job *job = NULL;

	command.stdout_fd = ends[0];
	command.stderr_fd = ends[1];
	command.started = keep_output ? on_started : NULL;
	command.background = !keep_output;
	if (!result && session->options.fork.will_follow)
		result = vmm_sandbox_follow(session->sandbox, &command, &job, &session->error);
	else if (!result)
		result = vmm_sandbox_spawn(session->sandbox, &command, &job, &session->error);
	fd_close(&ends[0]);
	fd_close(&ends[1]);
	if (result < 0)
		return result;
	result = watch_wait(&session->watch, started, vmm_sandbox_job_fd(job), UINT64_MAX);
	session->listener.has_command = !result;
	if (!result)
		session->watch.command = job;
	return result > 0 ? watch_job(&session->watch, job, outcome, &session->error) : result;
}

static int start_command(struct session *session)
{
	struct vmm_outcome outcome = { 0 };
	bool is_inherited = session->options.fork.will_follow;
	int result = *session->options.command || is_inherited ? launch(session, true, &outcome) : 0;

	/* The fork was made just before the parent's command started. */
	if (result == -ENOENT && is_inherited)
		return 0;
	if (result == -EPROTONOSUPPORT && !is_inherited && !session->options.remove) {
		session->listener.record.header.output = OUTPUT_LOST;
		result = launch(session, false, &outcome);
	}
	return result < 0 ? session_fail(session, result, &outcome) : 0;
}

/* Takes the end of the command, whose job has ended. */
static void note_exit(struct session *session)
{
	struct vmm_outcome outcome = { .size = sizeof(outcome) };
	/* With --rm, `vmm wait` also waits for the volumes to be written; and after a failure, for its cause. */
	bool is_done = (!session->options.remove || !session->options.disks.has_writable) &&
		       session->watch.status != VMM_STATUS_FAILED;
	struct record_cause cause = { 0 };
	int result = vmm_sandbox_wait(session->watch.command, 0, &outcome, &session->error);

	vmm_sandbox_release(session->watch.command);
	session->watch.command = NULL;
	if (result < 0 && vmm_sandbox_check(session->sandbox, NULL) < 0)
		return;
	if (result < 0 || outcome.out_of_memory) {
		snprintf(cause.message, sizeof(cause.message), "%s",
			 result < 0 ? session->error.message : SESSION_OUT_OF_MEMORY);
		record_set_cause(&session->listener.record, &cause);
	}
	listener_note(&session->listener, is_done ? RECORD_EXITED : RECORD_RUNNING, (int)outcome.status);
}

/* The watch's status says why: 0 for --rm, a signal, --timeout, or a failure for a lost network. A second signal cuts
 * it short. */
static int stop(struct session *session)
{
	struct watch *watch = &session->watch;
	bool has_volumes = session->options.disks.has_writable;
	uint64_t deadline = clock_now() + watch->grace_ns + (has_volumes ? SESSION_UNMOUNT_WAIT_NS : STOP_WAIT_NS);
	int status = watch->status;
	struct vmm_job *job;
	int result;

	session->listener.sandbox = NULL;
	if (status == VMM_STATUS_TIMED_OUT || status == VMM_STATUS_FAILED)
		listener_note(&session->listener, session->listener.record.header.state, status);
	result = vmm_sandbox_stop(session->sandbox, watch_grace_ms(watch), &job, &session->error);
	if (!result)
		result = watch_wait_for_stop(watch, job, deadline);
	if (!result && watch->command && !watch_wait(watch, vmm_sandbox_job_fd(watch->command), -1, deadline))
		note_exit(session);
	if (result == -ETIME || result == -ECANCELED)
		error_format(&session->error, NULL, 0, SESSION_UNFINISHED);
	else if (!result)
		result = vmm_sandbox_wait(job, 0, NULL, &session->error);
	if (result < 0 && has_volumes)
		return session_note_failure(session, result);
	if (status == VMM_STATUS_FAILED)
		return session_note_failure(session, vmm_sandbox_check_network(session->sandbox, &session->error));
	listener_note(&session->listener, RECORD_ENDED,
		      *session->options.command || session->listener.has_command ? status : 0);
	return status;
}

int service_run(struct session *session)
{
	struct watch *watch = &session->watch;
	int status = session_copy_in(session) ?: start_command(session);

	if (status)
		return session_unmount(session, status);
	session->listener.sandbox = session->sandbox;
	listener_note(&session->listener, RECORD_RUNNING, -1);
	if (!leave_parent())
		return session_unmount(session, VMM_STATUS_FAILED);
	/* While there is a command, the sandbox's failure ends its job, after the last of its output. */
	while (watch->command) {
		if (watch_wait(watch, vmm_sandbox_job_fd(watch->command), -1, UINT64_MAX) < 0)
			return stop(session);
		note_exit(session);
		if (session->options.remove && !vmm_sandbox_check(session->sandbox, NULL))
			return stop(session);
	}
	if (watch_wait(watch, vmm_sandbox_event_fd(session->sandbox), -1, UINT64_MAX) < 0)
		return stop(session);
	return session_note_failure(session, vmm_sandbox_check(session->sandbox, &session->error));
}
