/* `vmm logs` and `vmm wait`, which follow a VM's command. */
#include <stdio.h>
#include <unistd.h>

#include "api/logger.h"
#include "cli/docker.h"
#include "cli/run/commands.h"
#include "cli/run/manage.h"
#include "cli/run/options.h"

#define LOOK_AGAIN_US 20000

struct settings {
	bool follow;
};

static const struct option_row logs_rows[] = {
	{ "follow", "", "go on until the command ends", OPTION_IN(settings, follow), .letter = 'f' },
	{ .name = "" },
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

static int open_for_following(struct named_vm *vm, const char *name, struct vmm_error *error)
{
	int result = manage_look_up(vm, name, error);

	if (!result && vm->record.header.output == OUTPUT_LOST)
		return error_set(
			error, EPROTONOSUPPORT,
			"following the command of %s needs a newer agent than its guest has; make the template again",
			name);
	return result;
}

/* Returns whether the command is still running, or a VM that is ending still holds its files. */
static bool look_again(struct named_vm *vm)
{
	vm->is_running = record_refresh(&vm->record);
	return vm->is_running && vm->record.header.state != RECORD_EXITED;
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
	int status = manage_parse(&logs_syntax, argv, &settings, &arguments);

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
	struct arguments arguments;
	struct vmm_error error;
	struct named_vm vm;
	int status = manage_parse(&wait_syntax, argv, NULL, &arguments);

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
