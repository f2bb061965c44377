/* The flags of `vmm jail`: those of Firecracker's jailer, and a few more. */
#include "cli/jail.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api/logger.h"
#include "cli/flags.h"
#include "cli/options.h"
#include "cli/process.h"
#include "jail/jail.h"
#include "jail/pool.h"

#define MAX_POOL_SIZE 65536
#define NO_ID UINT32_MAX /* to the kernel, "leave it as it is" */

enum flag {
	FLAG_ID,
	FLAG_UID,
	FLAG_GID,
	FLAG_EXEC_FILE,
	FLAG_BASE,
	FLAG_NETNS,
	FLAG_NEW_NET_NS,
	FLAG_NEW_PID_NS,
	FLAG_DAEMONIZE,
	FLAG_LIMIT,
	FLAG_CGROUP,
	FLAG_PARENT,
	FLAG_CGROUP_VERSION,
	FLAG_POOL,
	FLAG_CREATE_POOL,
	FLAG_POOL_SIZE,
	FLAG_REMOVE_POOL,
	FLAG_VERSION,
};

enum key { KEY_ID = 1, KEY_LIMIT, KEY_SETTING, KEY_CGROUP_PATH };

struct request {
	uint64_t given; /* a bit for each flag */
	struct jail jail;
	const char **settings; /* has room for every argument */
	size_t setting_count;
	uint32_t pool_size;
};

/* clang-format off */
static const struct option_row options[] = {
	[FLAG_ID] = { "id", "ID", "1 to 64 letters, digits and hyphens", OPTION_IN(request, jail.id), .key = KEY_ID },
	[FLAG_UID] = { "uid", "UID", "whom the VMM runs as; give each VM its own",
		OPTION_IN(request, jail.uid), .max = NO_ID - 1 },
	[FLAG_GID] = { "gid", "GID", "its group", OPTION_IN(request, jail.gid), .max = NO_ID - 1 },
	[FLAG_EXEC_FILE] = { "exec-file", "PATH",
		"copy this VMM in and run it; NAME is its name (default: this one, uncopied)",
		OPTION_IN(request, jail.exec_file) },
	[FLAG_BASE] = { "chroot-base-dir", "BASE", "default: /srv/jailer",
		OPTION_IN(request, jail.base), .flags = OPTION_NOT_EMPTY },
	[FLAG_NETNS] = { "netns", "PATH", "join this network namespace", OPTION_IN(request, jail.netns) },
	[FLAG_NEW_NET_NS] = { "new-net-ns", "", "make an empty one", OPTION_IN(request, jail.new_net_ns) },
	[FLAG_NEW_PID_NS] = { "new-pid-ns", "", "run as process 1 of a PID namespace; return once it is up",
		OPTION_IN(request, jail.new_pid_ns) },
	[FLAG_DAEMONIZE] = { "daemonize", "", "run in a new session on /dev/null; return once it is up",
		OPTION_IN(request, jail.daemonize) },
	[FLAG_LIMIT] = { "resource-limit", "NAME=N", "no-file (default: 2048) or fsize, in bytes",
		.key = KEY_LIMIT, .flags = OPTION_REPEATS },
	[FLAG_CGROUP] = { "cgroup", "FILE=VALUE", "make the cgroup PARENT/ID with this setting; may be repeated",
		.key = KEY_SETTING, .flags = OPTION_REPEATS },
	[FLAG_PARENT] = { "parent-cgroup", "PARENT", "default: NAME; without --cgroup, the cgroup to join",
		OPTION_IN(request, jail.parent_cgroup), .key = KEY_CGROUP_PATH },
	[FLAG_CGROUP_VERSION] = { "cgroup-version", "1|2", "default: whichever has the controller",
		OPTION_IN(request, jail.cgroup.version), .min = 1, .max = 2 },
	[FLAG_POOL] = { "cgroup-pool", "CGROUP", "take a free cgroup from this pool",
		OPTION_IN(request, jail.cgroup_pool), .key = KEY_CGROUP_PATH },
	[FLAG_CREATE_POOL] = { "create-pool", "CGROUP", "make a pool of cgroups with the --cgroup settings",
		OPTION_IN(request, jail.cgroup_pool), .key = KEY_CGROUP_PATH },
	[FLAG_POOL_SIZE] = { "pool-size", "N", "how many cgroups it has",
		OPTION_IN(request, pool_size), .min = 1, .max = MAX_POOL_SIZE },
	[FLAG_REMOVE_POOL] = { "remove-pool", "CGROUP", "remove a pool that no VM uses",
		OPTION_IN(request, jail.cgroup_pool), .key = KEY_CGROUP_PATH },
	[FLAG_VERSION] = { "version", "", "print the version" },
	{ .name = "" },
};
/* clang-format on */

static int parse_limit(struct jail *jail, const char *text, struct vmm_error *error)
{
	struct jail_limit *limit;

	if (strncmp(text, "no-file=", strlen("no-file=")) == 0)
		limit = &jail->open_files;
	else if (strncmp(text, "fsize=", strlen("fsize=")) == 0)
		limit = &jail->file_size;
	else
		return error_set(error, EINVAL, "\"%s\" is neither no-file=N nor fsize=N", text);
	limit->given = true;
	return options_number(strchr(text, '=') + 1, 0, UINT64_MAX, &limit->value, error);
}

static int check_id(const char *id, struct vmm_error *error)
{
	if (!flags_is_id(id))
		return error_set(error, EINVAL, "\"%s\" is not 1 to %d letters, digits and hyphens", id, MAX_ID_LENGTH);
	return 0;
}

static int check_setting(const char *line, struct vmm_error *error)
{
	size_t controller = strcspn(line, ".=/");
	size_t file = strcspn(line, "=/");

	if (!controller || line[controller] != '.' || line[file] != '=' || !line[file + 1])
		return error_set(error, EINVAL, "\"%s\" is not CONTROLLER.FILE=VALUE, such as pids.max=100", line);
	return 0;
}

static int check_cgroup_path(const char *path, struct vmm_error *error)
{
	const char *name = path;

	do {
		size_t length = strcspn(name, "/");

		if (length <= 2 && strspn(name, ".") == length)
			return error_set(error, EINVAL, "\"%s\" is not a relative path without \".\" and \"..\"", path);
		name += length + strspn(name + length, "/");
	} while (*name);
	return 0;
}

static int take(void *target, const struct option_row *row, const char *value, struct vmm_error *error)
{
	struct request *request = target;

	switch (row->key) {
	case KEY_ID:
		return check_id(value, error);
	case KEY_LIMIT:
		return parse_limit(&request->jail, value, error);
	case KEY_SETTING:
		request->settings[request->setting_count++] = value;
		return check_setting(value, error);
	default:
		return check_cgroup_path(value, error);
	}
}

static const struct syntax jail_syntax = {
	.command = "vmm jail",
	.usage = "Usage: vmm jail --id ID --uid UID --gid GID [OPTIONS] [-- VMM FLAGS...]\n"
		 "       vmm jail --create-pool CGROUP --pool-size N --cgroup FILE=VALUE...\n"
		 "       vmm jail --remove-pool CGROUP\n"
		 "\n"
		 "Runs a VMM without privileges, with BASE/NAME/ID/root as its whole filesystem.\n"
		 "Needs root.\n",
	.hint = "the VMM's flags go after --",
	.rows = options,
	.take = take,
	.once = true,
};

/* If the flag is given, all that it needs must be, and none that it excludes. */
static int check_with(uint64_t given, enum flag flag, uint64_t needs, uint64_t excludes, struct vmm_error *error)
{
	if (!(given & BIT(flag)))
		return 0;
	if (needs & ~given)
		return error_set(error, EINVAL, "--%s needs --%s", options[flag].name,
				 options[__builtin_ctzll(needs & ~given)].name);
	excludes &= given & ~(needs | BIT(flag));
	if (excludes)
		return error_set(error, EINVAL, "--%s cannot go with --%s", options[flag].name,
				 options[__builtin_ctzll(excludes)].name);
	return 0;
}

static int check_combination(uint64_t given, struct vmm_error *error)
{
	static const struct {
		enum flag flag;
		uint64_t needs;
		uint64_t excludes;
	} rules[] = {
		{ FLAG_CREATE_POOL, BIT(FLAG_POOL_SIZE) | BIT(FLAG_CGROUP), ~BIT(FLAG_CGROUP_VERSION) },
		{ FLAG_REMOVE_POOL, 0, ~BIT(FLAG_CGROUP_VERSION) },
		{ FLAG_POOL_SIZE, BIT(FLAG_CREATE_POOL), 0 },
		{ FLAG_ID, BIT(FLAG_UID) | BIT(FLAG_GID), 0 },
		{ FLAG_POOL, 0, BIT(FLAG_CGROUP) | BIT(FLAG_PARENT) },
		{ FLAG_NETNS, 0, BIT(FLAG_NEW_NET_NS) },
	};
	int result = 0;

	if (!(given & (BIT(FLAG_ID) | BIT(FLAG_CREATE_POOL) | BIT(FLAG_REMOVE_POOL))))
		return error_set(error, EINVAL, "a jail needs --id, --uid and --gid; see --help");
	for (size_t i = 0; i < ARRAY_SIZE(rules) && !result; i++)
		result = check_with(given, rules[i].flag, rules[i].needs, rules[i].excludes, error);
	return result;
}

static int carry_out(struct request *request, bool as_jailer, struct vmm_error *error)
{
	struct jail *jail = &request->jail;
	int result = check_combination(request->given, error);

	if (result < 0)
		return result;
	if (geteuid() != 0)
		return error_set(error, EPERM, "only root can make a jail; a VMM confines itself without one");
	jail->cgroup.lines = request->settings;
	if (request->given & BIT(FLAG_CREATE_POOL))
		return pool_create(jail->cgroup_pool, request->pool_size, &jail->cgroup, error);
	if (request->given & BIT(FLAG_REMOVE_POOL))
		return pool_remove(jail->cgroup_pool, jail->cgroup.version, error);

	jail->name = jail->exec_file ? basename(jail->exec_file) : as_jailer ? "firecracker" : "vmm";
	return jail_start(jail, error);
}

static int run(struct request *request, char **argv, struct vmm_error *error)
{
	struct arguments arguments;
	int result = options_parse(&jail_syntax, argv, request, &arguments, error);

	if (result < 0)
		return result;
	if (arguments.help) {
		options_print_help(&jail_syntax);
		return 0;
	}
	if (*arguments.rest && !arguments.after_dashes)
		return error_set(error, EINVAL, "\"%s\" is not a flag; the VMM's arguments go after --",
				 *arguments.rest);
	if (arguments.given & BIT(FLAG_VERSION)) {
		printf("vmm %s\n", vmm_version());
		return 0;
	}
	request->given = arguments.given;
	request->jail.arguments = arguments.rest;
	return carry_out(request, strcmp(basename(argv[0]), "jailer") == 0, error);
}

static size_t count_words(char *const *argv)
{
	size_t count = 0;

	while (argv[count])
		count++;
	return count;
}

int jail_main(char **argv)
{
	AUTO_FREE const char **settings = calloc(count_words(argv), sizeof(*settings));
	struct request request = { .jail.base = "/srv/jailer", .settings = settings };
	struct vmm_error error;
	int result = settings ? run(&request, argv, &error) : error_no_memory(&error);

	if (result < 0)
		logger_report("%s", error.message);
	return result < 0 ? STATUS_FAILURE : STATUS_OK;
}
