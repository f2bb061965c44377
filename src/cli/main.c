#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api/api.h"
#include "api/firecracker.h"
#include "cli/docker.h"
#include "cli/doctor.h"
#include "cli/image.h"
#include "cli/jail.h"
#include "cli/monitor.h"
#include "cli/process.h"
#include "cli/run/commands.h"
#include "cli/snapshot.h"
#include "container/runtime.h"
#include "jail/startup.h"

static int help_main(char **argv);
static int version_main(char **argv);

static const struct command {
	char name[12];
	int (*run)(char **argv);
	char summary[60];
} commands[] = {
	{ "run", run_main, "run one command in a throwaway VM" },
	{ "template", template_main, "boot once and keep the result, for run --template" },
	{ "fork", fork_main, "copy a running VM, with its processes and files" },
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
	{ "help", help_main, "print this text, or a command's" },
	{ "version", version_main, "print the version" },
};

static const struct syntax help_syntax = {
	.command = "vmm help",
	.usage = "Usage: vmm help [COMMAND]\n\nLists the commands, or prints the options of one.\n",
	.operands = ANY_OPERANDS,
};

static const struct syntax version_syntax = {
	.command = "vmm version",
	.usage = "Usage: vmm version\n\nPrints the version.\n",
};

static const struct command *find_command(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (strcmp(name, commands[i].name) == 0)
			return &commands[i];
	return NULL;
}

static int refuse(const struct vmm_error *error)
{
	logger_report("%s", error->message);
	return STATUS_BAD_FLAG;
}

static int explain_word(const char *word, struct vmm_error *error)
{
	struct suggestion suggestion = { .word = word, .length = strlen(word) };
	const char *advice = advice_for(docker_commands, word, strlen(word));

	if (find_command(word))
		return error_set(error, EINVAL, "a command comes before its options: vmm %s [OPTIONS]", word);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		suggestion_offer(&suggestion, commands[i].name);
	if (!advice && suggestion.best)
		return error_set(error, EINVAL, "unknown command \"%s\"; did you mean `vmm %s`?", word,
				 suggestion.best);
	return error_set(error, EINVAL, "unknown command \"%s\"; %s", word, advice ?: "see `vmm help`");
}

static void print_help(void)
{
	puts("vmm runs a micro-VM on KVM.\n"
	     "\n"
	     "Usage: vmm COMMAND [--help]\n"
	     "       vmm --config-file vm.json [--no-api]   boot from a file\n"
	     "       vmm --api-sock PATH                    wait for the API\n"
	     "\n"
	     "Commands:");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-10s%s\n", commands[i].name, commands[i].summary);
	options_print_help(&monitor_syntax);
}

static void print_version(void)
{
	printf("%svmm %s\n", as_firecracker() ? "Firecracker v" API_LEVEL "\n" : "", vmm_version());
}

/* Words after the command are not passed on: `vmm help run ls` must not run anything. */
static int help_main(char **argv)
{
	const struct command *command;
	struct arguments arguments;
	struct vmm_error error;

	if (options_parse(&help_syntax, argv, NULL, &arguments, &error) < 0)
		return refuse(&error);
	if (arguments.help) {
		options_print_help(&help_syntax);
		return STATUS_OK;
	}
	if (!arguments.operand_count) {
		print_help();
		return STATUS_OK;
	}
	command = find_command(arguments.operands[0]);
	if (command)
		return command->run((char *[]){ arguments.operands[0], "--help", NULL });
	explain_word(arguments.operands[0], &error);
	return refuse(&error);
}

static int version_main(char **argv)
{
	struct arguments arguments;
	struct vmm_error error;
	int result = options_parse(&version_syntax, argv, NULL, &arguments, &error);

	if (!result && !arguments.help && *arguments.rest)
		result = error_set(&error, EINVAL, "vmm version takes no argument");
	if (result < 0)
		return refuse(&error);
	if (arguments.help)
		options_print_help(&version_syntax);
	else
		print_version();
	return STATUS_OK;
}

static int monitor_main(int argc, char **argv)
{
	struct vmm_error error;
	struct flags flags;
	int result = flags_parse(argv, &flags, &error);

	if (!result && flags.stray_word)
		result = explain_word(flags.stray_word, &error);
	if (result < 0)
		process_exit(refuse(&error));
	if (argc == 1 && !as_firecracker() && isatty(STDERR_FILENO))
		logger_report("with no arguments, vmm serves its API at %s until you press Ctrl-C; "
			      "`vmm run` opens a shell in a VM, and `vmm help` lists the commands",
			      flags.api_sock);

	if (flags.help)
		print_help();
	else if (flags.version)
		print_version();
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
	const struct command *command = argc > 1 ? find_command(argv[1]) : NULL;

	if (called("jailer"))
		return jail_main(argv);
	if (called("vmm-runtime"))
		return runtime_main(argv);
	if (called("vmm-image"))
		return image_build_main(argv);
	return command ? command->run(argv + 1) : monitor_main(argc, argv);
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
