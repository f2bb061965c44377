#include <stdio.h>
#include <string.h>

#include "api/api.h"
#include "api/firecracker.h"
#include "cli/doctor.h"
#include "cli/image.h"
#include "cli/jail.h"
#include "cli/monitor.h"
#include "cli/process.h"
#include "cli/run/commands.h"
#include "cli/snapshot.h"
#include "container/runtime.h"
#include "jail/startup.h"

static const struct command {
	char name[12];
	int (*run)(int argc, char **argv);
	char summary[60];
} commands[] = {
	{ "run", run_main, "run one command in a throwaway VM" },
	{ "template", template_main, "boot once and keep the result, for run --template" },
	{ "exec", exec_main, "run a command in a VM that is already running" },
	{ "cp", cp_main, "copy files into such a VM, or out of it" },
	{ "ps", ps_main, "list the VMs that run has started with --detach or --name" },
	{ "logs", logs_main, "print the output of a detached VM's command" },
	{ "wait", wait_main, "wait for that command, and give its status" },
	{ "stop", stop_main, "stop a named VM, after a grace period" },
	{ "image", image_main, "build, pull, list or remove root images" },
	{ "jail", jail_main, "run a VM in a jail, as Firecracker's jailer does" },
	{ "snapshot", snapshot_main, "inspect or merge snapshot files" },
	{ "doctor", doctor_main, "say what this host or a guest's kernel lacks" },
};

static void print_help(void)
{
	puts("vmm runs a micro-VM on KVM.\n"
	     "\n"
	     "Usage: vmm --config-file vm.json [--no-api]   boot from a file\n"
	     "       vmm --api-sock PATH                    wait for the API\n"
	     "       vmm COMMAND [--help]\n"
	     "\n"
	     "Commands:");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-10s%s\n", commands[i].name, commands[i].summary);
	options_print_help(&monitor_syntax);
}

static int monitor_main(int argc, char **argv)
{
	struct vmm_error error;
	struct flags flags;

	if (flags_parse(argv, &flags, &error) < 0) {
		logger_report("%s", error.message);
		process_exit(STATUS_BAD_FLAG);
	}
	if (argc == 1 && !as_firecracker())
		logger_report("no flags given, so the API is to be at %s; see vmm --help", flags.api_sock);

	if (flags.help)
		print_help();
	else if (flags.version)
		printf("%svmm %s\n", as_firecracker() ? "Firecracker v" API_LEVEL "\n" : "", vmm_version());
	else if (flags.snapshot_version)
		printf("v%d.0.0\n", VMM_SNAPSHOT_VERSION);
	else if (flags.describe_snapshot)
		return snapshot_describe(flags.describe_snapshot);
	else
		monitor_run(&flags);
	return STATUS_OK;
}

static int dispatch(int argc, char **argv)
{
	if (called("jailer"))
		return jail_main(argc, argv);
	if (called("vmm-runtime"))
		return runtime_main(argv);
	if (called("vmm-image"))
		return image_build_main(argc, argv);
	for (size_t i = 0; i < ARRAY_SIZE(commands) && argc > 1; i++)
		if (strcmp(argv[1], commands[i].name) == 0)
			return commands[i].run(argc - 1, argv + 1);
	return monitor_main(argc, argv);
}

int main(int argc, char **argv)
{
	int status;

	process_open_standard_streams();
	startup_begin(&argc, &argv);
	status = dispatch(argc, argv);
	if (status == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout))) {
		logger_report("cannot write the output: %s", error_text(error_number()));
		return STATUS_FAILURE;
	}
	return status;
}
