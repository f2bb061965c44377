/* ps, stop, logs and wait. They read a VM's record and never ask its process, which may be stopped or stuck. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "api/document.h"
#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/unix_socket.h"
#include "cli/docker.h"
#include "cli/run/commands.h"
#include "cli/run/session.h"

#define LOOK_AGAIN_US 20000
#define STOP_WAIT_MS 15000 /* after the grace period; longer than the VM itself waits for its guest */
#define KILL_WAIT_MS 10000

struct settings {
	bool all, quiet, json, follow;
	uint64_t grace_ns;
};

struct named_vm {
	struct name_paths paths;
	struct record record;
	bool is_running;
};

static int take_grace(void *target, UNUSED const struct option_row *row, const char *value, struct vmm_error *error)
{
	return value_duration(value, &((struct settings *)target)->grace_ns, error);
}

static const struct option_row ps_rows[] = {
	{ "all", "", "those that have failed too", OPTION_IN(settings, all), .letter = 'a' },
	{ "quiet", "", "only their names", OPTION_IN(settings, quiet), .letter = 'q' },
	{ "json", "", "as a JSON array", OPTION_IN(settings, json) },
	{ .name = "" },
};

static const struct option_row stop_rows[] = {
	{ "grace", "TIME", "how long its processes have to end (the VM's own --grace)", .key = 1 },
	{ .name = "" },
};

static const struct option_row logs_rows[] = {
	{ "follow", "", "go on until the command ends", OPTION_IN(settings, follow), .letter = 'f' },
	{ .name = "" },
};

static const struct syntax ps_syntax = {
	"vmm ps",
	"usage: vmm ps [OPTIONS]\n\nLists your named VMs.\n",
	.foreign = docker_ps_options,
	.rows = ps_rows,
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

static const struct syntax logs_syntax = {
	"vmm logs",
	"usage: vmm logs [OPTIONS] NAME\n\nPrints the last megabyte of the output of a detached VM's command.\n",
	.foreign = docker_logs_options,
	.rows = logs_rows,
	.operands = 1,
};

static const struct syntax wait_syntax = {
	"vmm wait",
	"usage: vmm wait NAME\n\nWaits for a VM's command, or else for the VM's end.\n"
	"Prints the status, and exits with it.\n",
	.operands = 1,
};

/* Returns -1 to go on, or else the exit status. */
static int parse(const struct syntax *syntax, char **argv, struct settings *settings, struct arguments *arguments)
{
	struct vmm_error error;
	int result = options_parse(syntax, argv, settings, arguments, &error);

	if (!result && arguments->help) {
		options_print_help(syntax);
		return 0;
	}
	if (!result && syntax->operands && !arguments->operand_count)
		result = error_set(&error, EINVAL, "%s needs the name of a VM; see `%s --help`", argv[0],
				   syntax->command);
	if (!result && *arguments->rest)
		result = error_set(&error, EINVAL, "\"%s\" is one word too many; see `%s --help`", *arguments->rest,
				   syntax->command);
	return result < 0 ? run_report(&error) : -1;
}

static int look_up(struct named_vm *vm, const char *name, struct vmm_error *error)
{
	int result = names_find(&vm->paths, name, error) ?: names_look_up(&vm->paths, &vm->record, error);

	vm->is_running = result > 0;
	return result < 0 ? result : 0;
}

/* ---- ps ---- */

static const char *state_name(const struct record_header *header)
{
	static const char names[][12] = { "starting", "running", "exited", "ending", "failed" };

	return header->started_ns && header->state < ARRAY_SIZE(names) ? names[header->state] : "unknown";
}

static uint64_t seconds_up(const struct record_header *header)
{
	return header->started_ns ? (clock_read(CLOCK_BOOTTIME) - header->started_ns) / NS_PER_S : 0;
}

static json_t *describe(const struct named_vm *vm)
{
	const struct record_header *header = &vm->record.header;
	struct record_cause cause;

	record_get_cause(&vm->record, &cause);
	return json_pack("{ss ss sI sI sI sI so so?}", "name", vm->paths.name, "state", state_name(header), "pid",
			 (json_int_t)header->pid, "cpus", (json_int_t)header->cpus, "memory_mib",
			 (json_int_t)header->memory_mib, "up_s", (json_int_t)seconds_up(header), "status",
			 header->status < 0 ? json_null() : json_integer(header->status), "cause",
			 *cause.message ? document_string(cause.message) : NULL);
}

static void print_row(const struct named_vm *vm)
{
	const struct record_header *header = &vm->record.header;
	uint64_t up = seconds_up(header);

	printf("%-20s %8u %4u %7luM %4lu:%02lu:%02lu  %s", vm->paths.name, header->pid, header->cpus,
	       header->memory_mib, up / 3600, up / 60 % 60, up % 60, state_name(header));
	if (header->state == RECORD_EXITED)
		printf(" (%d)", header->status);
	putchar('\n');
}

static const char *name_of(const struct dirent *entry)
{
	return entry->d_name + (entry->d_name[0] == '.');
}

static int is_named(const struct dirent *entry)
{
	return !vmm_sandbox_check_name(name_of(entry), NULL);
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
	return strcmp(name_of(*a), name_of(*b));
}

static int list_vm(const char *name, const struct settings *settings, json_t *list)
{
	struct vmm_error error;
	struct named_vm vm;
	int result = look_up(&vm, name, &error);

	if (result < 0)
		return result == -ENOENT ? 0 : run_report(&error);
	if (!vm.is_running && !settings->all)
		result = 0;
	else if (settings->json)
		result = json_array_append_new(list, describe(&vm)) < 0 ? error_no_memory(&error) : 0;
	else if (settings->quiet)
		puts(name);
	else
		print_row(&vm);
	fd_close(&vm.record.fd);
	return result < 0 ? run_report(&error) : 0;
}

int ps_main(char **argv)
{
	AUTO_FREE struct dirent **entries = NULL;
	json_auto_t *list = json_array();
	struct settings settings = { 0 };
	struct arguments arguments;
	struct name_paths paths;
	struct vmm_error error;
	int count, status = parse(&ps_syntax, argv, &settings, &arguments);

	if (status >= 0)
		return status;
	if (names_find(&paths, NULL, &error) < 0)
		return run_report(&error);
	count = scandir(paths.folder, &entries, is_named, by_name);
	if (count < 0) {
		logger_report("cannot read \"%s\": %s", paths.folder, error_text(errno));
		return VMM_STATUS_FAILED;
	}
	if (!settings.quiet && !settings.json)
		printf("%-20s %8s %4s %8s %10s  %s\n", "NAME", "PID", "CPUS", "MEMORY", "UP", "STATE");
	status = 0;
	/* A VM has two entries: its socket and its record. */
	for (int i = 0; i < count; i++) {
		if (i + 1 == count || strcmp(name_of(entries[i]), name_of(entries[i + 1])) != 0)
			status |= list_vm(name_of(entries[i]), &settings, list);
		free(entries[i]);
	}
	if (settings.json && (json_dumpf(list, stdout, JSON_INDENT(2)) < 0 || putchar('\n') < 0))
		return VMM_STATUS_FAILED;
	return status;
}

/* ---- stop ---- */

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
	int result = look_up(vm, name, error);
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
	int status = parse(&stop_syntax, argv, &settings, &arguments);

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

/* ---- logs and wait ---- */

static int open_for_following(struct named_vm *vm, const char *name, struct vmm_error *error)
{
	int result = look_up(vm, name, error);

	if (!result && vm->record.header.output == OUTPUT_LOST)
		return error_set(
			error, EPROTONOSUPPORT,
			"following the command of %s needs a newer agent than its guest has; make the template again",
			name);
	return result;
}

/* Returns whether the command, or a VM without one, is still running. */
static bool look_again(struct named_vm *vm)
{
	vm->is_running = record_refresh(&vm->record);
	return vm->is_running && vm->record.header.state < RECORD_EXITED;
}

/* Returns false if the VM's process was killed before it could tell. */
static bool report_cause(const struct named_vm *vm)
{
	struct record_cause cause;

	record_get_cause(&vm->record, &cause);
	if (*cause.message)
		logger_report("%s", cause.message);
	logger_report_console(cause.console);
	if (vm->is_running || vm->record.header.state >= RECORD_EXITED)
		return true;
	logger_report("the process of the VM named %s was killed", vm->paths.name);
	return false;
}

int logs_main(char **argv)
{
	struct settings settings = { 0 };
	struct arguments arguments;
	struct vmm_error error;
	struct named_vm vm;
	uint64_t next = 0;
	bool goes_on;
	int status = parse(&logs_syntax, argv, &settings, &arguments);

	if (status >= 0)
		return status;
	if (open_for_following(&vm, arguments.operands[0], &error) < 0)
		return run_report(&error);
	if (vm.record.header.output == OUTPUT_FOREGROUND) {
		logger_report("%s runs in the foreground, so its output is not kept", vm.paths.name);
		return VMM_STATUS_FAILED;
	}
	do {
		goes_on = look_again(&vm) && settings.follow;
		if (record_replay(&vm.record, &next, &error) < 0)
			return run_report(&error);
	} while (goes_on && !usleep(LOOK_AGAIN_US));
	return report_cause(&vm) ? 0 : VMM_STATUS_FAILED;
}

int wait_main(char **argv)
{
	struct settings settings = { 0 };
	struct arguments arguments;
	struct vmm_error error;
	struct named_vm vm;
	int status = parse(&wait_syntax, argv, &settings, &arguments);

	if (status >= 0)
		return status;
	if (open_for_following(&vm, arguments.operands[0], &error) < 0)
		return run_report(&error);
	while (look_again(&vm))
		usleep(LOOK_AGAIN_US);
	status = report_cause(&vm) ? vm.record.header.status : VMM_STATUS_FAILED;
	printf("%d\n", status);
	return status;
}
