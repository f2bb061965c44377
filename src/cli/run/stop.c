/* `vmm stop`. */
#include <poll.h>
#include <signal.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/unix_socket.h"
#include "cli/docker.h"
#include "cli/run/commands.h"
#include "cli/run/manage.h"
#include "cli/run/options.h"

#define STOP_WAIT_MS 15000 /* after the grace period; longer than the VM itself waits for its guest */
#define KILL_WAIT_MS 10000

struct settings {
	uint64_t grace_ns;
};

static int take_grace(void *target, UNUSED const struct option_row *row, const char *value, struct vmm_error *error)
{
	return value_duration(value, &((struct settings *)target)->grace_ns, error);
}

static const struct option_row stop_rows[] = {
	{ "grace", "TIME", "how long its processes have to end (the VM's own --grace)", .key = 1 },
	{ .name = "" },
};

static const struct syntax stop_syntax = {
	"vmm stop",
	"usage: vmm stop [OPTIONS] NAME...\n\n"
	"Sends SIGTERM to a VM's processes, waits for them for the grace period, and ends the VM.\n"
	"Its disk is then gone.\n",
	.foreign = docker_stop_options,
	.rows = stop_rows,
	.take = take_grace,
	.operands = ANY_OPERANDS,
};

/* Returns a pidfd. */
static int ask_to_stop(struct named_vm *vm, int grace_ms, struct vmm_error *error)
{
	AUTO_CLOSE int connection = names_dial(&vm->paths, error);
	AUTO_CLOSE int process = connection < 0 ? -1 : pidfd_open(unix_peer(connection), 0);
	siginfo_t request = { .si_signo = SIGTERM, .si_code = SI_QUEUE, .si_int = grace_ms };

	if (connection < 0)
		return connection;
	if (process < 0 || pidfd_send_signal(process, SIGTERM, &request, 0) < 0)
		return error_errno(error, "cannot signal the process of the VM named %s", vm->paths.name);
	pidfd_send_signal(process, SIGCONT, NULL, 0);
	return fd_take(&process);
}

static bool has_ended(int process, uint64_t deadline)
{
	struct timespec timeout = clock_timespec(deadline - min_u64(deadline, clock_now()));

	return ppoll(&(struct pollfd){ process, POLLIN, 0 }, 1, &timeout, NULL) > 0;
}

struct stopping {
	struct named_vm vm;
	int process; /* a pidfd, or -1 */
	uint64_t deadline;
};

static int begin_stop(struct stopping *stopping, const char *name, uint64_t grace_ns, struct vmm_error *error)
{
	struct named_vm *vm = &stopping->vm;
	int result = manage_look_up(vm, name, error);
	uint64_t grace_ms;

	stopping->process = -1;
	if (result < 0)
		return result;
	fd_close(&vm->record.fd);
	if (!vm->is_running)
		return unlink(vm->paths.record) < 0 ? error_errno(error, "cannot remove \"%s\"", vm->paths.record) : 0;
	grace_ms = grace_ns == UINT64_MAX ? vm->record.header.grace_ms : min_u64(grace_ns / NS_PER_MS, INT32_MAX);
	/* A run in the foreground has a second period, for copying its files out. */
	stopping->deadline = clock_now() + (2 * grace_ms + vm->record.header.unmount_ms + STOP_WAIT_MS) * NS_PER_MS;
	stopping->process = ask_to_stop(vm, (int)grace_ms, error);
	return stopping->process < 0 && stopping->process != -ENOENT ? stopping->process : 0;
}

/* A VM that could not unmount its volumes has left its record. */
static int check_end(struct named_vm *vm, struct vmm_error *error)
{
	struct record_cause cause;

	if (!vm->record.header.unmount_ms || names_look_up(&vm->paths, &vm->record, NULL) != 0)
		return 0;
	record_get_cause(&vm->record, &cause);
	fd_close(&vm->record.fd);
	return error_set(error, EIO, "%s: %s", vm->paths.name, cause.message);
}

static int finish_stop(struct stopping *stopping, struct vmm_error *error)
{
	AUTO_CLOSE int process = stopping->process;
	struct named_vm *vm = &stopping->vm;

	if (process < 0)
		return 0;
	if (has_ended(process, stopping->deadline))
		return check_end(vm, error);
	pidfd_send_signal(process, SIGKILL, NULL, 0);
	if (has_ended(process, clock_now() + KILL_WAIT_MS * NS_PER_MS) &&
	    names_look_up(&vm->paths, &vm->record, error) < 0)
		return error_set(error, ETIMEDOUT, "the VM named %s did not stop in time, and was killed",
				 vm->paths.name);
	return error_set(error, ETIMEDOUT, "the VM named %s does not stop; its process is %u", vm->paths.name,
			 vm->record.header.pid);
}

int stop_main(char **argv)
{
	struct settings settings = { .grace_ns = UINT64_MAX };
	AUTO_FREE struct stopping *all = NULL;
	struct arguments arguments;
	struct vmm_error error;
	int status = manage_parse(&stop_syntax, argv, &settings, &arguments);

	if (status >= 0)
		return status;
	all = calloc(arguments.operand_count, sizeof(*all));
	if (!all) {
		logger_report("out of memory");
		return VMM_STATUS_FAILED;
	}
	status = 0;
	for (size_t i = 0; i < arguments.operand_count; i++)
		if (begin_stop(&all[i], arguments.operands[i], settings.grace_ns, &error) < 0)
			status = run_report(&error);
	for (size_t i = 0; i < arguments.operand_count; i++)
		if (finish_stop(&all[i], &error) < 0)
			status = run_report(&error);
	return status;
}
