/* The thread that watches over a sandbox. It also starts the jobs' threads, so that they inherit its confinement and
 * the caller needs no right to start threads. */
#include <poll.h>
#include <sys/eventfd.h>

#include "base/fd.h"
#include "sandbox/job.h"

enum { DOORBELL, CONSOLE, PASST, ROUTES, VM_END, WATCH_COUNT };

static void read_console(struct vmm_sandbox *sandbox)
{
	pthread_mutex_lock(&sandbox->lock);
	tail_read(&sandbox->console);
	pthread_mutex_unlock(&sandbox->lock);
}

static void report_end(struct vmm_sandbox *sandbox)
{
	struct vmm_error error;
	struct vmm_exit exit;
	bool is_orderly;

	if (vmm_wait(sandbox->vm, 0, &exit) < 0)
		return;
	read_console(sandbox);
	is_orderly = exit.reason == VMM_EXIT_REBOOT || exit.reason == VMM_EXIT_POWER_OFF;
	failure_raise(sandbox, error_set(&error, is_orderly ? ESHUTDOWN : EIO, "%s", exit.message), &error, true);
}

static void answer_doorbell(struct vmm_sandbox *sandbox)
{
	struct vmm_job *job;
	eventfd_t count;

	eventfd_read(sandbox->doorbell, &count);
	job = atomic_exchange(&sandbox->to_start, NULL);
	if (!job)
		return;
	job->start_result = job_start_thread(job);
	job->is_dispatched = 1;
	futex_wake(&job->is_dispatched);
}

static void supervise(struct thread *thread)
{
	struct vmm_sandbox *sandbox = CONTAINER_OF(thread, struct vmm_sandbox, supervisor);
	struct network *network = &sandbox->network;
	struct pollfd fds[WATCH_COUNT] = {
		[DOORBELL] = { sandbox->doorbell, POLLIN, 0 },       [CONSOLE] = { sandbox->console.fd, POLLIN, 0 },
		[PASST] = { network->passt_log.fd, POLLIN, 0 },      [ROUTES] = { network->host.routes, POLLIN, 0 },
		[VM_END] = { vmm_event_fd(sandbox->vm), POLLIN, 0 },
	};
	struct vmm_error error;
	int result;

	while (!sandbox->is_ending) {
		if (ppoll(fds, WATCH_COUNT, NULL, NULL) <= 0)
			continue;
		if (fds[DOORBELL].revents)
			answer_doorbell(sandbox);
		if (fds[CONSOLE].revents)
			read_console(sandbox);
		if (fds[PASST].revents && !tail_read(&network->passt_log))
			network_lose(network, passt_blame(network, "passt has ended", &error), &error);
		if (fds[ROUTES].revents && (result = host_follow_routes(&network->host, &error)) < 0) {
			network_lose(network, result, &error);
			fds[ROUTES].fd = -1;
		}
		if (fds[VM_END].revents) {
			report_end(sandbox);
			fds[VM_END].fd = -1;
		}
		fds[CONSOLE].fd = sandbox->console.fd;
		fds[PASST].fd = network->passt_log.fd;
	}
}

int supervisor_start(struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	struct thread *thread = &sandbox->supervisor;

	sandbox->doorbell = fd_event(error);
	if (sandbox->doorbell < 0)
		return sandbox->doorbell;
	*thread = (struct thread){ .name = "sandbox", .role = VMM_THREAD_SANDBOX, .run = supervise };
	return thread_spawn(thread, sandbox->hook, error) ?: thread_await(thread, error);
}

void supervisor_stop(struct vmm_sandbox *sandbox)
{
	sandbox->is_ending = true;
	if (sandbox->doorbell >= 0)
		fd_signal(sandbox->doorbell);
	thread_join(&sandbox->supervisor);
	fd_close(&sandbox->doorbell);
}

int supervisor_start_job(struct vmm_sandbox *sandbox, struct vmm_job *job)
{
	sandbox->to_start = job;
	fd_signal(sandbox->doorbell);
	while (!job->is_dispatched)
		futex_wait(&job->is_dispatched, 0, 0);
	return job->start_result;
}
