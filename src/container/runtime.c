#include "container/runtime.h"

#include <stdio.h>
#include <unistd.h>

#include "cli/options.h"
#include "cli/process.h"
#include "container/commands.h"
#include "container/log.h"

#define NAME "vmm-runtime"

/* Which rows a command has. */
enum { CREATE = 1, RUN = 2, EXEC = 4, KILL = 8, DELETE = 16, UPDATE = 32, FORMAT = 64, LIST = 128 };
enum { KEY_ENV = 1 };

static const struct option_row global_options[] = {
	{ "root", "DIR", "where the containers' state is kept", OPTION_IN(call, root), .flags = OPTION_NOT_EMPTY },
	{ "config", "FILE", "the operator's settings (" SETTINGS_PATH ")", OPTION_IN(call, config) },
	{ "log", "FILE", "add errors to this file too", OPTION_IN(call, log) },
	{ "log-format", "FORMAT", "text or json", OPTION_IN(call, log_format) },
	{ "systemd-cgroup", "", "cgroupsPath names a scope: SLICE:PREFIX:NAME", OPTION_IN(call, systemd_cgroup) },
	{ .name = "rootless", .value = "BOOL" },
	{ .name = "debug" },
	{ .name = "version", .help = "print the version", .letter = 'v' },
	{ .name = "" },
};

/* --no-pivot and --no-new-keyring are about the host, where the container's process does not run. */
static const struct option_row options[] = {
	{ "bundle", "DIR", "the folder with config.json", OPTION_IN(call, bundle), .letter = 'b', .use = CREATE | RUN },
	{ "process", "FILE", "the process, as in config.json", OPTION_IN(call, process), .letter = 'p', .use = EXEC },
	{ "console-socket", "PATH", "send the terminal's master there", OPTION_IN(call, launch.console_socket),
	  .use = CREATE | RUN | EXEC },
	{ "pid-file", "FILE", "write the pid of the process on the host there", OPTION_IN(call, launch.pid_file),
	  .use = CREATE | RUN | EXEC },
	{ "detach", "", "do not wait for its end", OPTION_IN(call, launch.detach), .letter = 'd', .use = RUN | EXEC },
	{ "tty", "", "give it a terminal", OPTION_IN(call, tty), .letter = 't', .use = EXEC },
	{ "cwd", "DIR", "its working directory", OPTION_IN(call, cwd), .use = EXEC },
	{ "env", "NAME=VALUE", "set a variable", .letter = 'e', .key = KEY_ENV, .use = EXEC },
	{ "user", "UID[:GID]", "run as this user", OPTION_IN(call, user), .letter = 'u', .use = EXEC },
	{ "preserve-fds", "N", "", OPTION_IN(call, preserve_fds), .use = CREATE | RUN | EXEC },
	{ .name = "no-pivot", .use = CREATE | RUN },
	{ .name = "no-new-keyring", .use = CREATE | RUN },
	{ "all", "", "signal every process in it", OPTION_IN(call, all), .letter = 'a', .use = KILL },
	{ "force", "", "kill it first if it runs", OPTION_IN(call, force), .letter = 'f', .use = DELETE },
	{ "resources", "FILE", "linux.resources as JSON; - is stdin", OPTION_IN(call, resources), .letter = 'r',
	  .use = UPDATE },
	{ "format", "FORMAT", "table or json", OPTION_IN(call, format), .letter = 'f', .use = FORMAT | LIST },
	{ "quiet", "", "print only the ids", OPTION_IN(call, quiet), .letter = 'q', .use = LIST },
	{ .name = "" },
};

static const struct command {
	char name[12];
	char operands[20];
	char summary[56];
	uint8_t use;
	int (*run)(struct call *call);
} commands[] = {
	{ "create", "ID", "make a container from a bundle", CREATE, command_create },
	{ "start", "ID", "run the program of a created container", 0, command_start },
	{ "run", "ID", "create, start, wait and delete", RUN, command_run },
	{ "state", "ID", "print a container's state", 0, command_state },
	{ "kill", "ID [SIGNAL]", "send a signal, by default TERM", KILL, command_kill },
	{ "delete", "ID", "remove a container", DELETE, command_delete },
	{ "exec", "ID [COMMAND...]", "run another process in a container", EXEC, command_exec },
	{ "ps", "ID", "list a container's processes on the host", FORMAT, command_ps },
	{ "list", "", "list the containers", LIST, command_list },
	{ "pause", "ID", "freeze a container's processes", 0, command_pause },
	{ "resume", "ID", "let them go on", 0, command_resume },
	{ "update", "ID", "change a container's limits", UPDATE, command_update },
	{ "features", "", "print what is supported", 0, command_features },
};

static int take_env(void *target, UNUSED const struct option_row *row, const char *value, struct vmm_error *error)
{
	struct call *call = target;

	for (size_t i = 0; i < MAX_ENV_OPTIONS; i++) {
		if (!call->env[i]) {
			call->env[i] = value;
			return 0;
		}
	}
	return error_set(error, E2BIG, "it can be given %d times; use --process for more", MAX_ENV_OPTIONS);
}

static int take_operands(const struct command *command, struct call *call, char **words)
{
	size_t count = 0, most = strchr(command->operands, '[') ? 2 : *command->operands != '\0';

	while (words[count])
		count++;
	if ((!count && most) || (count > most && command->use != EXEC))
		return error_set(&call->error, EINVAL, "usage: " NAME " %s [OPTION...] %s", command->name,
				 command->operands);
	call->id = *words;
	call->rest = count ? words + 1 : words;
	if (call->preserve_fds)
		return error_set(&call->error, ENOTSUP,
				 "--preserve-fds: a process in a VM cannot get the host's descriptors");
	return 0;
}

static int run_command(const struct command *command, struct call *call, char **argv)
{
	char name[32], usage[160];
	struct syntax syntax = { name,
				 usage,
				 .rows = command->use ? options : NULL,
				 .take = take_env,
				 .use = command->use,
				 .operands = command->use == EXEC ? 0 : ANY_OPERANDS };
	struct arguments arguments;
	int result;

	snprintf(name, sizeof(name), NAME " %s", command->name);
	snprintf(usage, sizeof(usage), "Usage: %s [OPTION...] %s\n\nThis will %s.\n", name, command->operands,
		 command->summary);
	result = options_parse(&syntax, argv, call, &arguments, &call->error);
	if (result < 0)
		return result;
	if (arguments.help) {
		options_print_help(&syntax);
		return 0;
	}
	result = take_operands(command, call, command->use == EXEC ? arguments.rest : arguments.operands);
	return result ?: command->run(call);
}

static void print_help(const struct syntax *syntax)
{
	options_print_help(syntax);
	puts("\nCommands:");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-10s%s\n", commands[i].name, commands[i].summary);
}

/* A rootless engine is root in its user namespace, and sets this variable for every call. */
static void choose_root(struct call *call, char *path, size_t size)
{
	const char *own = getenv("XDG_RUNTIME_DIR");

	snprintf(path, size, "%s/" NAME, own && *own && access("/run", W_OK) < 0 ? own : "/run");
	call->root = call->root ?: path;
}

static int dispatch(struct call *call, char **argv)
{
	static const struct syntax syntax = {
		.command = NAME,
		.usage = "Usage: " NAME " [OPTION...] COMMAND [--help]\n\n"
			 "An OCI runtime that runs each container or pod in a micro-VM.\n",
		.rows = global_options,
	};
	struct arguments arguments;
	char root[PATH_MAX];
	int result = options_parse(&syntax, argv, call, &arguments, &call->error);

	if (!result)
		result = runtime_log_open(call->log, call->log_format, &call->error);
	if (result < 0)
		return result;
	if (options_given(&syntax, &arguments, "version"))
		return printf(NAME " version %s\nspec: " OCI_VERSION "\n", vmm_version()) < 0;
	if (arguments.help || !*arguments.rest) {
		print_help(&syntax);
		return 0;
	}
	choose_root(call, root, sizeof(root));
	process_raise_descriptor_limit();
	signal(SIGCHLD, SIG_DFL);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (!strcmp(commands[i].name, *arguments.rest))
			return run_command(&commands[i], call, arguments.rest);
	return error_set(&call->error, EINVAL, "there is no command \"%s\"; see `" NAME " --help`", *arguments.rest);
}

int runtime_main(char **argv)
{
	struct call call = { 0 };
	int result = dispatch(&call, argv);

	if (result >= 0)
		return result;
	runtime_log("error", call.error.message);
	return call.failure_status ? (int)call.failure_status : EXIT_FAILURE;
}
