#include "cli/run/options.h"

#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/clock.h"
#include "cli/docker.h"

#define MIN_MEMORY_MIB 48
#define MIN_DISK_MIB 16
#define MAX_SIZE_BYTES (4096 * GIB)

enum key {
	ENV = 1,
	ENV_FILE,
	SHARE,
	DISK,
	COPY_IN,
	COPY_OUT,
	LIMIT,
	EXCLUDE,
	TIMEOUT,
	GRACE,
	PULL,
	ROOT_DEVICE,
	MEMORY,
	DISK_SIZE,
	NAME,
	NET,
	ALLOW,
	PUBLISH
};

enum {
	MAKES_VM = VERB_RUN | VERB_TEMPLATE,
	RUNS = MAKES_VM | VERB_EXEC,
	ANY = RUNS | VERB_CP,
	AT_BOOT = VERB_FORK << 1, /* a template has settled it */
	BOOTS = MAKES_VM | AT_BOOT,
};

#define IN(member) OPTION_IN(run_options, member)
#define TEXT_IN(member) IN(sandbox.member), .flags = OPTION_NOT_EMPTY

/* clang-format off */
static const struct option_row rows[] = {
	{ "env", "NAME[=VALUE]", "set a variable; without a value, pass the host's",
		.letter = 'e', .key = ENV, .use = RUNS | VERB_FORK },
	{ "env-file", "FILE", "the same for each line of a file", .key = ENV_FILE, .use = RUNS | VERB_FORK },
	{ "workdir", "DIR", "where the command runs (/work)", TEXT_IN(workdir), .letter = 'w', .use = ANY | VERB_FORK },
	{ "user", "USER[:GROUP]", "whom it runs as, and who owns what is copied in (root)",
		TEXT_IN(user), .letter = 'u', .use = ANY | VERB_FORK },
	{ "tty", "", "give it a terminal", IN(tty), .letter = 't', .use = RUNS },
	{ "interactive", "", "accepted out of habit: stdin is always passed", .letter = 'i', .use = RUNS },
	{ "share", "HOST:GUEST[:ro]", "share a directory or a file with the guest", .letter = 'v', .key = SHARE, .use = MAKES_VM | VERB_FORK },
	{ "volume", "HOST:GUEST[:ro]", "Docker's name for that", .key = SHARE, .use = MAKES_VM | VERB_FORK },
	{ "disk", "FILE:GUEST[:ro]", "mount a volume, an ext4 image that is made if it is missing", .key = DISK, .use = MAKES_VM | VERB_FORK },
	{ "copy-in", "HOST[:GUEST]", "copy a file or directory in before it", .key = COPY_IN, .use = RUNS },
	{ "copy-out", "GUEST[:HOST]", "copy one out after it, even if it fails", .key = COPY_OUT, .use = RUNS },
	{ "copy-out-limit", "SIZE", "the most that the guest may copy out (4G)", .key = LIMIT, .use = ANY },
	{ "exclude", "PATTERN", "leave what matches out of the copies",
		.flags = OPTION_NOT_EMPTY, .key = EXCLUDE, .use = ANY },
	{ "mirror", "", "delete what a copy's destination has and its source lacks", IN(mirror), .use = ANY },
	{ "timeout", "TIME", "end it after 90, 10m or 2h, with status 124", .key = TIMEOUT, .use = ANY | VERB_FORK },
	{ "grace", "TIME", "how long it has to end after a signal or the timeout (5s)", .key = GRACE, .use = RUNS | VERB_FORK },
	{ "image", "REF", "a container image, with its own command, user and environment", IN(image), .flags = OPTION_NOT_EMPTY, .use = BOOTS },
	{ "pull", "WHEN", "when to ask its registry: missing, always or never (missing)", .key = PULL, .use = BOOTS },
	{ "entrypoint", "PROGRAM", "in place of the image's entry point and command; \"\" for none", IN(entrypoint), .use = MAKES_VM },
	{ "init", "", "with an image: do not make the command process 1", IN(with_init), .use = VERB_RUN },
	{ "root", "IMAGE", "the root: a file from `vmm image build`, or a directory (BusyBox)", TEXT_IN(root), .use = BOOTS },
	{ "root-device", "KIND", "how the guest reads it: pmem, block or auto", .key = ROOT_DEVICE, .use = BOOTS },
	{ "kernel", "FILE", "another kernel", TEXT_IN(kernel), .use = BOOTS },
	{ "kernel-args", "TEXT", "more for its command line", IN(sandbox.kernel_args), .use = BOOTS },
	{ "cpus", "N", "processors (1)", IN(sandbox.cpus), .min = 1, .max = VMM_MAX_VCPUS, .use = BOOTS },
	{ "memory", "SIZE", "memory (512M)", .letter = 'm', .key = MEMORY, .use = BOOTS },
	{ "disk-size", "SIZE", "room for what the guest writes (4G)", .key = DISK_SIZE, .use = BOOTS },
	{ "template", "DIR", "start from a template instead of booting", TEXT_IN(template_dir), .use = MAKES_VM },
	{ "cache-dir", "DIR", "where booted guests are kept, to start from (~/.cache/vmm/bases)", TEXT_IN(cache_dir), .use = MAKES_VM },
	{ "no-cache", "", "always boot, and keep no booted guest", IN(no_cache), .use = MAKES_VM },
	{ "from", "NAME", "start as a fork of that running VM instead of booting", IN(from), .flags = OPTION_NOT_EMPTY, .use = MAKES_VM },
	{ "name", "NAME", "the hostname, and the name by which `vmm exec` reaches the VM", .key = NAME, .use = MAKES_VM },
	{ "detach", "", "keep the VM running, for `vmm exec`", IN(detach), .letter = 'd', .use = VERB_RUN },
	{ "rm", "", "with --detach: end the VM when its command ends, as other runs always do", IN(remove), .use = VERB_RUN | VERB_FORK },
	{ "net", "MODE", "none, user or tap:NAME (none)", .key = NET, .use = MAKES_VM | VERB_FORK },
	{ "publish", "[ADDR:]HOST:GUEST", "with user: forward a port of 127.0.0.1 or ADDR; add /udp for UDP",
		.letter = 'p', .key = PUBLISH, .use = MAKES_VM | VERB_FORK },
	{ "allow", "DESTINATION", "with user: reach only these, each NAME[:PORT] or RANGE[:PORT]", .key = ALLOW, .use = MAKES_VM | VERB_FORK },
	{ "allow-private", "", "with user: let the guest reach private networks",
		IN(sandbox.allow_private), .use = MAKES_VM | VERB_FORK },
	{ "ip", "ADDR/BITS", "with a tap: the guest's address", TEXT_IN(ip), .use = MAKES_VM | VERB_FORK },
	{ "gateway", "ADDR", "with a tap: its router", TEXT_IN(gateway), .use = MAKES_VM | VERB_FORK },
	{ "dns", "ADDR", "with a tap: its name server", TEXT_IN(dns), .use = MAKES_VM | VERB_FORK },
	{ "no-seccomp", "", "run without system call filters", IN(no_seccomp), .use = ANY | VERB_FORK },
	{ .name = "" },
};
/* clang-format on */

static int take_mib(const char *text, uint64_t least, uint64_t *mib, struct vmm_error *error)
{
	uint64_t bytes = 0;
	int result = value_size(text, least * MIB, MAX_SIZE_BYTES, &bytes, error);

	*mib = bytes / MIB;
	return result;
}

static int take_net(const char *text, struct vmm_sandbox_options *sandbox, struct vmm_error *error)
{
	sandbox->tap = !strncmp(text, "tap:", 4) && text[4] ? text + 4 : NULL;
	if (sandbox->tap)
		sandbox->net = VMM_SANDBOX_NET_TAP;
	else if (!strcmp(text, "user"))
		sandbox->net = VMM_SANDBOX_NET_USER;
	else if (!strcmp(text, "none"))
		sandbox->net = VMM_SANDBOX_NET_NONE;
	else
		return error_set(error, EINVAL, "\"%s\" is not none, user or tap:NAME", text);
	return 0;
}

static int take_root_device(const char *text, enum vmm_root_device *device, struct vmm_error *error)
{
	*device = !strcmp(text, "pmem") ? VMM_ROOT_PMEM : !strcmp(text, "block") ? VMM_ROOT_BLOCK : VMM_ROOT_AUTO;
	if (*device == VMM_ROOT_AUTO && strcmp(text, "auto") != 0)
		return error_set(error, EINVAL, "\"%s\" is not pmem, block or auto", text);
	return 0;
}

static int take_pull(const char *text, enum image_pull_when *when, struct vmm_error *error)
{
	if (!strcmp(text, "missing"))
		*when = IMAGE_PULL_MISSING;
	else if (!strcmp(text, "always"))
		*when = IMAGE_PULL_ALWAYS;
	else if (!strcmp(text, "never"))
		*when = IMAGE_PULL_NEVER;
	else
		return error_set(error, EINVAL, "\"%s\" is not missing, always or never", text);
	return 0;
}

static int take(void *target, const struct option_row *row, const char *text, struct vmm_error *error)
{
	struct run_options *options = target;

	switch ((enum key)row->key) {
	case ENV:
		return value_variable(text, &options->environment, error);
	case ENV_FILE:
		return value_variable_file(text, &options->environment, error);
	case SHARE:
		return value_mount(text, &options->shares, error);
	case DISK:
		return value_mount(text, &options->disks, error);
	case COPY_IN:
		return value_copy(text, &options->copy_in, error);
	case COPY_OUT:
		return value_copy(text, &options->copy_out, error);
	case LIMIT:
		return take_mib(text, 1, &options->copy_out_limit_mib, error);
	case EXCLUDE:
		return strings_add(&options->exclude, error, "%s", text);
	case TIMEOUT:
		return value_duration(text, &options->timeout_ns, error);
	case GRACE:
		return value_duration(text, &options->grace_ns, error);
	case PULL:
		return take_pull(text, &options->pull, error);
	case ROOT_DEVICE:
		return take_root_device(text, &options->sandbox.root_device, error);
	case MEMORY:
		return take_mib(text, MIN_MEMORY_MIB, &options->sandbox.memory_mib, error);
	case DISK_SIZE:
		return take_mib(text, MIN_DISK_MIB, &options->sandbox.disk_size_mib, error);
	case NAME:
		options->is_named = true;
		snprintf(options->name, sizeof(options->name), "%s", text);
		return vmm_sandbox_check_name(text, error);
	case NET:
		return take_net(text, &options->sandbox, error);
	case ALLOW:
		return strings_add(&options->allow, error, "%s", text);
	case PUBLISH:
		return strings_add(&options->publish, error, "%s", text);
	}
	return 0;
}

const char *const run_shell[] = { "sh", NULL };

const struct syntax run_syntax = {
	.command = "vmm run",
	.usage = "usage: vmm run [OPTIONS] [--] [COMMAND...]\n\n"
		 "Runs a command, or else the image's own or a shell, in a throwaway VM.\n",
	.rows = rows,
	.take = take,
	.foreign = docker_run_options,
	.use = VERB_RUN,
};

const struct syntax template_syntax = {
	.command = "vmm template",
	.usage = "usage: vmm template [OPTIONS] DIR [-- WARMUP...]\n\n"
		 "Boots a VM, runs the warm-up and keeps the result in DIR, for `vmm run --template DIR`.\n",
	.rows = rows,
	.take = take,
	.foreign = docker_run_options,
	.use = VERB_TEMPLATE,
	.operands = 1,
};

const struct syntax fork_syntax = {
	.command = "vmm fork",
	.usage = "usage: vmm fork [OPTIONS] NAME NEW...\n\n"
		 "Starts detached copies of a running VM, with its processes, memory and files.\n"
		 "Its network, defaults and grace period apply unless an option changes them.\n",
	.rows = rows,
	.take = take,
	.use = VERB_FORK,
	.operands = ANY_OPERANDS,
};

const struct syntax exec_syntax = {
	.command = "vmm exec",
	.usage = "usage: vmm exec [OPTIONS] NAME [--] [COMMAND...]\n\n"
		 "Runs a command, or else a shell, in a VM that `vmm run` has started with --detach or --name.\n",
	.rows = rows,
	.take = take,
	.foreign = docker_exec_options,
	.use = VERB_EXEC,
	.operands = 1,
};

const struct syntax cp_syntax = {
	.command = "vmm cp",
	.usage = "usage: vmm cp [OPTIONS] PATH NAME:PATH\n       vmm cp [OPTIONS] NAME:PATH PATH\n\n"
		 "Copies a file or directory into a running VM, or out of it. If the destination is a directory,\n"
		 "the copy goes inside it. DIR/. stands for what DIR holds.\n",
	.rows = rows,
	.take = take,
	.use = VERB_CP,
	.operands = ANY_OPERANDS,
};

static int check_together(const struct run_options *options, const struct arguments *arguments, struct vmm_error *error)
{
	const struct vmm_sandbox_options *sandbox = &options->sandbox;
	bool may_be_user = sandbox->net == VMM_SANDBOX_NET_USER || options->inherits_net;

	for (size_t i = 0; *rows[i].name && sandbox->template_dir; i++)
		if ((rows[i].use & AT_BOOT) && (arguments->given & BIT(i)))
			return error_set(error, EINVAL, "--%s cannot go with --template; give it to `vmm template`",
					 rows[i].name);
	for (size_t i = 0; *rows[i].name && options->from; i++)
		if (((rows[i].use & AT_BOOT) || !strcmp(rows[i].name, "template")) && (arguments->given & BIT(i)))
			return error_set(error, EINVAL, "--%s cannot go with --from, since a fork has its parent's",
					 rows[i].name);
	if (options->image && sandbox->root)
		return error_set(error, EINVAL, "--image cannot go with --root");
	if (!options->image && options_given(&run_syntax, arguments, "pull"))
		return error_set(error, EINVAL, "--pull needs --image");
	if (sandbox->workdir && *sandbox->workdir != '/')
		return error_set(error, EINVAL, "--workdir: \"%s\" is not an absolute path", sandbox->workdir);
	if (!may_be_user && (options->publish.count || sandbox->allow_private))
		return error_set(error, EINVAL, "%s needs --net user",
				 options->publish.count ? "--publish" : "--allow-private");
	if (!may_be_user && options->allow.count)
		return error_set(error, EINVAL, "--allow needs --net user");
	if (sandbox->net != VMM_SANDBOX_NET_TAP && (sandbox->ip || sandbox->gateway || sandbox->dns))
		return error_set(error, EINVAL, "--ip, --gateway and --dns need --net tap:NAME");
	if (options->detach && (options->tty || options->copy_out.count))
		return error_set(error, EINVAL, "%s cannot go with --detach; give it to `vmm exec`",
				 options->tty ? "--tty" : "--copy-out");
	if ((options->mirror || options->exclude.count) && !options->copy_in.count && !options->copy_out.count)
		return error_set(error, EINVAL, "%s needs --copy-in or --copy-out",
				 options->mirror ? "--mirror" : "--exclude");
	return 0;
}

/* As with Docker, a colon in a path that starts with a slash or a dot is a part of that path. */
static char *find_colon(char *operand)
{
	char *colon = operand + strcspn(operand, ":/");

	return *colon == ':' && *operand != '.' ? colon : NULL;
}

static int take_cp_operands(struct run_options *options, const struct arguments *arguments, struct vmm_error *error)
{
	char **paths = arguments->operands;
	struct strings *copies;
	size_t guest;
	char *colon;

	if (arguments->operand_count != 2 || !find_colon(paths[0]) == !find_colon(paths[1]))
		return error_set(error, EINVAL, "cp needs two paths, of which one is NAME:PATH; see `vmm cp --help`");
	guest = find_colon(paths[0]) ? 0 : 1;
	colon = find_colon(paths[guest]);
	*colon = '\0';
	options->operand = paths[guest];
	paths[guest] = colon[1] ? colon + 1 : ".";
	if (!*paths[!guest])
		return error_set(error, EINVAL, "a path cannot be empty");
	copies = guest ? &options->copy_in : &options->copy_out;
	return strings_add(copies, error, "%s", paths[0]) ?: strings_add(copies, error, "%s", paths[1]);
}

static int take_fork_operands(struct run_options *options, const struct arguments *arguments, struct vmm_error *error)
{
	char **names = arguments->operands + 1;

	if (arguments->operand_count < 2)
		return error_set(error, EINVAL, "fork needs the name of a VM and a new name; see `vmm fork --help`");
	options->from = options->operand;
	options->new_names = names;
	options->detach = true;
	if (names[1] && (options->publish.count || options->sandbox.tap || options->disks.has_writable))
		return error_set(error, EINVAL,
				 "two VMs cannot have one port, tap or writable volume; fork one at a time");
	for (size_t i = 0; names[i]; i++) {
		int result = vmm_sandbox_check_name(names[i], error);

		if (result < 0)
			return result;
		for (size_t other = 0; other < i; other++)
			if (!strcmp(names[other], names[i]))
				return error_set(error, EINVAL, "the name %s is given twice", names[i]);
	}
	return 0;
}

static void fill_in(struct run_options *options, enum run_verb verb)
{
	uint32_t random = 0;

	if (!options->is_named && (verb & MAKES_VM) && getrandom(&random, sizeof(random), 0) > 0)
		snprintf(options->name, sizeof(options->name), "vmm-%08x", random);
	if (!*options->command && (verb & (VERB_RUN | VERB_EXEC)) && !options->detach)
		options->tty |= isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
	if (!*options->command && verb == VERB_EXEC)
		options->command = run_shell;
	/* A template with no warm-up runs nothing. What a warm-up leaves running must outlive it. */
	options->composes = verb == VERB_RUN || *options->command || options->entrypoint;
	options->process_one = verb == VERB_RUN && options->image && !options->with_init;
	options->sandbox.name = options->name;
	options->sandbox.env = strings_list(&options->environment);
	options->sandbox.allow = strings_list(&options->allow);
	options->sandbox.publish = strings_list(&options->publish);
	options->sandbox.shares = options->shares.list;
	options->sandbox.disks = options->disks.list;
	options->sandbox.for_template = verb == VERB_TEMPLATE;
}

int run_options_parse(struct run_options *options, const struct syntax *syntax, char **argv, struct vmm_error *error)
{
	struct arguments arguments;
	int result;

	*options = (struct run_options){ .sandbox.size = sizeof(options->sandbox),
					 .fork = { .size = sizeof(options->fork), .fork = -1 },
					 .copy_in_name = syntax->use == VERB_CP ? "cp" : "--copy-in",
					 .copy_out_name = syntax->use == VERB_CP ? "cp" : "--copy-out",
					 .copy_out_limit_mib = 4 * KIB,
					 .grace_ns = 5 * NS_PER_S };
	result = options_parse(syntax, argv, options, &arguments, error);
	if (result < 0)
		return result;
	if (arguments.help) {
		options_print_help(syntax);
		return 1;
	}
	options->operand = arguments.operand_count ? arguments.operands[0] : NULL;
	options->command = (const char *const *)arguments.rest;
	options->may_mean_image = syntax->use == VERB_RUN && !arguments.after_dashes && !options->image &&
				  !options->sandbox.root && !options->sandbox.template_dir && !options->from;
	if (syntax->use == VERB_CP)
		result = take_cp_operands(options, &arguments, error);
	else if (syntax->use == VERB_FORK)
		result = take_fork_operands(options, &arguments, error);
	else if (syntax->operands && !options->operand)
		result = error_set(error, EINVAL, "%s needs %s; see `%s --help`", argv[0],
				   syntax->use == VERB_EXEC ? "the name of a VM" : "a directory", syntax->command);
	options->inherits_net =
		options->from && syntax->use != VERB_TEMPLATE && !options_given(&run_syntax, &arguments, "net");
	options->inherits_grace = options->from && !options_given(&run_syntax, &arguments, "grace");
	fill_in(options, syntax->use);
	return result ?: check_together(options, &arguments, error);
}

/* Options are named as the library's members, with dashes, and with no unit, kind or plural at the end. */
static bool stands_for(const char *option, const char *field)
{
	for (; *option; option++, field++)
		if (*field != (*option == '-' ? '_' : *option))
			return false;
	return !*field || !strcmp(field, "s") || !strcmp(field, "_mib") || !strcmp(field, "_dir");
}

int run_report(const struct vmm_error *error)
{
	const struct option_row *row = rows;

	while (*row->name && !(error->field && stands_for(row->name, error->field)))
		row++;
	if (*row->name)
		logger_report("--%s: %s", row->name, error->message);
	else
		logger_report("%s", error->message);
	return VMM_STATUS_FAILED;
}
