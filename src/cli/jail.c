/* The flags of `vmm jail`: those of Firecracker's jailer, and a few more. */
#include "cli/jail.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/process.h"
#include "jail/jail.h"
#include "jail/pool.h"

#define MAX_ID_LENGTH 64
#define MAX_POOL_SIZE 65536
#define NO_ID UINT32_MAX /* to the kernel, "leave it as it is" */

static const char help[] =
	"usage: vmm jail --id ID --uid UID --gid GID [OPTIONS] [-- VMM FLAGS...]\n"
	"       vmm jail --create-pool CGROUP --pool-size N --cgroup FILE=VALUE...\n"
	"       vmm jail --remove-pool CGROUP\n"
	"\n"
	"Runs a VMM without privileges, with BASE/NAME/ID/root as its whole filesystem. Needs root.\n"
	"\n"
	"  --id ID                    1 to 64 letters, digits and hyphens\n"
	"  --uid UID, --gid GID       whom the VMM runs as; give each VM its own\n"
	"  --exec-file PATH           copy this VMM in and run it; NAME is its name (default: this one, uncopied)\n"
	"  --chroot-base-dir BASE     default: /srv/jailer\n"
	"  --netns PATH               join this network namespace\n"
	"  --new-net-ns               make an empty one\n"
	"  --new-pid-ns               run as the first process of a PID namespace, and return at once\n"
	"  --daemonize                run in a new session on /dev/null, and return at once\n"
	"  --resource-limit NAME=N    no-file (default: 2048) or fsize, in bytes\n"
	"  --cgroup FILE=VALUE        make the cgroup PARENT/ID with this setting; may be repeated\n"
	"  --parent-cgroup PARENT     default: NAME; without --cgroup, the cgroup to join\n"
	"  --cgroup-version 1|2       default: whichever has the controller\n"
	"  --cgroup-pool CGROUP       take a free cgroup from this pool\n"
	"  --create-pool CGROUP       make a pool of --pool-size cgroups with the --cgroup settings\n"
	"  --remove-pool CGROUP       remove a pool that no VM uses\n"
	"  --help, --version\n";

#define FLAGS(X)                                                                                                       \
	X(ID, "id", required_argument)                                                                                 \
	X(UID, "uid", required_argument)                                                                               \
	X(GID, "gid", required_argument)                                                                               \
	X(EXEC_FILE, "exec-file", required_argument)                                                                   \
	X(BASE, "chroot-base-dir", required_argument)                                                                  \
	X(NETNS, "netns", required_argument)                                                                           \
	X(NEW_NET_NS, "new-net-ns", no_argument)                                                                       \
	X(NEW_PID_NS, "new-pid-ns", no_argument)                                                                       \
	X(DAEMONIZE, "daemonize", no_argument)                                                                         \
	X(LIMIT, "resource-limit", required_argument)                                                                  \
	X(CGROUP, "cgroup", required_argument)                                                                         \
	X(PARENT, "parent-cgroup", required_argument)                                                                  \
	X(CGROUP_VERSION, "cgroup-version", required_argument)                                                         \
	X(POOL, "cgroup-pool", required_argument)                                                                      \
	X(CREATE_POOL, "create-pool", required_argument)                                                               \
	X(POOL_SIZE, "pool-size", required_argument)                                                                   \
	X(REMOVE_POOL, "remove-pool", required_argument)                                                               \
	X(HELP, "help", no_argument)                                                                                   \
	X(VERSION, "version", no_argument)

#define FLAG_CONSTANT(constant, name, argument) FLAG_##constant,
#define FLAG_OPTION(constant, name, argument) { name, argument, NULL, FLAG_##constant },

enum flag { FLAGS(FLAG_CONSTANT) FLAG_COUNT };
static const struct option options[FLAG_COUNT + 1] = { FLAGS(FLAG_OPTION) };

struct request {
	uint64_t given; /* a bit for each flag */
	struct jail jail;
	const char **settings; /* has room for every argument */
	size_t setting_count;
	unsigned pool_size;
};

static int parse_number(const char *text, uint64_t least, uint64_t most, uint64_t *value, struct vmm_error *error)
{
	errno = 0;
	*value = strtoull(text, NULL, 10);
	if (!*text || text[strspn(text, "0123456789")] || errno || *value < least || *value > most)
		return error_set(error, EINVAL, "\"%s\" is not a number from %ju to %ju", text, (uintmax_t)least,
				 (uintmax_t)most);
	return 0;
}

static int parse_unsigned(const char *text, unsigned least, unsigned most, unsigned *value, struct vmm_error *error)
{
	uint64_t wide;
	int result = parse_number(text, least, most, &wide, error);

	*value = (unsigned)wide;
	return result;
}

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
	return parse_number(strchr(text, '=') + 1, 0, UINT64_MAX, &limit->value, error);
}

static int check_id(const char *id, struct vmm_error *error)
{
	size_t length = strspn(id, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-");

	if (!length || length > MAX_ID_LENGTH || id[length])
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

static int take_flag(struct request *request, enum flag flag, const char *text, struct vmm_error *error)
{
	struct jail *jail = &request->jail;

	if (request->given & BIT(flag) && flag != FLAG_CGROUP && flag != FLAG_LIMIT)
		return error_set(error, EINVAL, "given twice");
	request->given |= BIT(flag);

	switch (flag) {
	case FLAG_ID:
		return check_id(jail->id = text, error);
	case FLAG_UID:
		return parse_unsigned(text, 0, NO_ID - 1, &jail->uid, error);
	case FLAG_GID:
		return parse_unsigned(text, 0, NO_ID - 1, &jail->gid, error);
	case FLAG_EXEC_FILE:
		jail->exec_file = text;
		return 0;
	case FLAG_BASE:
		jail->base = text;
		return *text ? 0 : error_set(error, EINVAL, "the path is empty");
	case FLAG_NETNS:
		jail->netns = text;
		return 0;
	case FLAG_LIMIT:
		return parse_limit(jail, text, error);
	case FLAG_CGROUP:
		return check_setting(request->settings[request->setting_count++] = text, error);
	case FLAG_PARENT:
		return check_cgroup_path(jail->parent_cgroup = text, error);
	case FLAG_CGROUP_VERSION:
		return parse_unsigned(text, 1, 2, &jail->cgroup.version, error);
	case FLAG_POOL:
	case FLAG_CREATE_POOL:
	case FLAG_REMOVE_POOL:
		return check_cgroup_path(jail->cgroup_pool = text, error);
	case FLAG_POOL_SIZE:
		return parse_unsigned(text, 1, MAX_POOL_SIZE, &request->pool_size, error);
	default:
		return 0;
	}
}

static int parse(struct request *request, int argc, char **argv, struct vmm_error *error)
{
	for (;;) {
		const char *word = argv[optind];
		int flag = getopt_long(argc, argv, "+:h", options, NULL);
		int result;

		if (flag == -1 && word && strcmp(word, "--") != 0)
			return error_set(error, EINVAL, "\"%s\" is not a flag; the VMM's arguments go after --", word);
		if (flag == -1)
			break;
		if (flag == ':')
			return error_set(error, EINVAL, "%s needs a value", word);
		/* An abbreviation is refused, since a later flag could change its meaning. */
		if (flag == '?' || (flag != 'h' && strcspn(word, "=") != strlen("--") + strlen(options[flag].name)))
			return error_set(error, EINVAL, "the jailer has no flag %s; the VMM's flags go after --", word);
		if (flag == 'h')
			flag = FLAG_HELP;
		result = take_flag(request, (enum flag)flag, optarg, error);
		if (result < 0)
			return error_prefix(error, result, "--%s", options[flag].name);
	}
	request->jail.arguments = argv + optind;
	return 0;
}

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
	jail->new_net_ns = request->given & BIT(FLAG_NEW_NET_NS);
	jail->new_pid_ns = request->given & BIT(FLAG_NEW_PID_NS);
	jail->daemonize = request->given & BIT(FLAG_DAEMONIZE);
	return jail_start(jail, error);
}

int jail_main(int argc, char **argv)
{
	AUTO_FREE const char **settings = calloc((size_t)argc, sizeof(*settings));
	struct request request = { .jail.base = "/srv/jailer", .settings = settings };
	struct vmm_error error;
	int result = settings ? parse(&request, argc, argv, &error) : error_no_memory(&error);

	if (!result && request.given & BIT(FLAG_HELP))
		fputs(help, stdout);
	else if (!result && request.given & BIT(FLAG_VERSION))
		printf("vmm %s\n", vmm_version());
	else if (!result)
		result = carry_out(&request, strcmp(basename(argv[0]), "jailer") == 0, &error);
	if (result < 0)
		fprintf(stderr, "vmm: %s\n", error.message);
	return result < 0 ? STATUS_FAILURE : STATUS_OK;
}
