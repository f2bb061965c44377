#include "cli/run/options.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/run/scratch.h"
#include "cli/run/values.h"

#define MEMORY_MIN_BYTES (48 * MIB)
#define SIZE_MAX_BYTES (4096 * GIB)

/* An option with a short form has that letter as its key. */
enum option_key {
	ALLOW_PRIVATE = 256,
	COPY_IN,
	COPY_OUT,
	COPY_OUT_LIMIT,
	CPUS,
	DISK_SIZE,
	DNS,
	ENV_FILE,
	GATEWAY,
	GRACE,
	IP,
	KERNEL,
	KERNEL_ARGS,
	NAME,
	NET,
	NO_SECCOMP,
	ROOT,
	ROOT_DEVICE,
	TEMPLATE,
	TIMEOUT,
};

enum {
	MAKES_VM = VERB_RUN | VERB_TEMPLATE,
	ANY = MAKES_VM | VERB_EXEC,
	AT_BOOT = 8, /* a template has settled it */
	BOOTS = MAKES_VM | AT_BOOT,
};

static const struct option_row {
	const char *name;
	int key;
	unsigned int use;
	const char *value;
	const char *help;
} rows[] = {
	{ "env", 'e', ANY, "NAME[=VALUE]", "set a variable; without a value, pass the host's" },
	{ "env-file", ENV_FILE, ANY, "FILE", "the same for each line of a file" },
	{ "workdir", 'w', ANY, "DIR", "where the command runs (/work)" },
	{ "user", 'u', ANY, "USER[:GROUP]", "whom it runs as (root)" },
	{ "tty", 't', ANY, NULL, "give it a terminal" },
	{ "interactive", 'i', ANY, NULL, "accepted out of habit: stdin is always passed" },
	{ "copy-in", COPY_IN, ANY, "HOST[:GUEST]", "copy a file or directory in before it" },
	{ "copy-out", COPY_OUT, ANY, "GUEST[:HOST]", "copy one out after it, even if it fails" },
	{ "copy-out-limit", COPY_OUT_LIMIT, ANY, "SIZE", "the most that the guest may copy out (4G)" },
	{ "timeout", TIMEOUT, ANY, "TIME", "end it after 90, 10m or 2h, with status 124" },
	{ "grace", GRACE, ANY, "TIME", "how long it has to end after a signal or the timeout (5s)" },
	{ "root", ROOT, BOOTS, "IMAGE", "the root image, as vmm-image makes it (BusyBox)" },
	{ "root-device", ROOT_DEVICE, BOOTS, "KIND", "how the guest reads it: pmem, block or auto" },
	{ "kernel", KERNEL, BOOTS, "FILE", "another kernel" },
	{ "kernel-args", KERNEL_ARGS, BOOTS, "TEXT", "more for its command line" },
	{ "cpus", CPUS, BOOTS, "N", "processors (1)" },
	{ "memory", 'm', BOOTS, "SIZE", "memory (512M)" },
	{ "disk-size", DISK_SIZE, BOOTS, "SIZE", "room for what the guest writes (4G)" },
	{ "template", TEMPLATE, MAKES_VM, "DIR", "start from a template instead of booting" },
	{ "name", NAME, MAKES_VM, "NAME", "the hostname, and the name of a detached VM" },
	{ "detach", 'd', VERB_RUN, NULL, "keep the VM running, for `vmm exec`" },
	{ "net", NET, MAKES_VM, "MODE", "none, user or tap:NAME (none)" },
	{ "publish", 'p', MAKES_VM, "[ADDR:]HOST:GUEST", "with user: forward a TCP port of 127.0.0.1 or ADDR" },
	{ "allow-private", ALLOW_PRIVATE, MAKES_VM, NULL, "with user: let the guest reach private networks" },
	{ "ip", IP, MAKES_VM, "ADDR/BITS", "with a tap: the guest's address" },
	{ "gateway", GATEWAY, MAKES_VM, "ADDR", "with a tap: its router" },
	{ "dns", DNS, MAKES_VM, "ADDR", "with a tap: its name server" },
	{ "no-seccomp", NO_SECCOMP, ANY, NULL, "run without system call filters" },
	{ "help", 'h', ANY, NULL, "show this" },
};

static void print_help(enum run_verb verb)
{
	if (verb == VERB_RUN)
		puts("usage: vmm run [OPTIONS] [--] [COMMAND...]\n\nRuns a command, or else a shell, in a throwaway "
		     "VM.\n");
	else if (verb == VERB_TEMPLATE)
		puts("usage: vmm template [OPTIONS] DIR [-- WARMUP...]\n\n"
		     "Boots a VM, runs the warm-up and keeps the result in DIR, for `vmm run --template DIR`.\n");
	else
		puts("usage: vmm exec [OPTIONS] NAME [--] [COMMAND...]\n\n"
		     "Runs a command, or else a shell, in a VM that `vmm run --detach` has left running.\n");
	for (const struct option_row *row = rows; row < rows + ARRAY_SIZE(rows); row++) {
		char letter[] = { '-', (char)row->key, ',', '\0' };

		if (row->use & verb)
			printf("  %3s --%s %-*s %s\n", row->key < ALLOW_PRIVATE ? letter : "", row->name,
			       25 - (int)strlen(row->name), row->value ? row->value : "", row->help);
	}
}

static int parse_net(const char *text, struct net_options *net, struct vmm_error *error)
{
	net->tap = !strncmp(text, "tap:", 4) && text[4] ? text + 4 : NULL;
	net->kind = net->tap ? NET_TAP : !strcmp(text, "user") ? NET_USER : NET_NONE;
	if (net->kind == NET_NONE && strcmp(text, "none") != 0)
		return error_set(error, EINVAL, "\"%s\" is not none, user or tap:NAME", text);
	return 0;
}

static int parse_root_device(const char *text, enum root_device *device, struct vmm_error *error)
{
	*device = !strcmp(text, "pmem") ? ROOT_PMEM : !strcmp(text, "block") ? ROOT_BLOCK : ROOT_AUTO;
	if (*device == ROOT_AUTO && strcmp(text, "auto") != 0)
		return error_set(error, EINVAL, "\"%s\" is not pmem, block or auto", text);
	return 0;
}

static int parse_text(const char *text, const char **value, struct vmm_error *error)
{
	*value = text;
	return *text ? 0 : error_set(error, EINVAL, "the value is empty");
}

static int parse_value(struct run_options *options, int key, const char *text, struct vmm_error *error)
{
	switch (key) {
	case 'e':
		return value_variable(text, &options->environment, error);
	case ENV_FILE:
		return value_variable_file(text, &options->environment, error);
	case 'w':
		return *text == '/' ? parse_text(text, &options->workdir, error)
				    : error_set(error, EINVAL, "\"%s\" is not an absolute path", text);
	case 'u':
		return parse_text(text, &options->user, error);
	case COPY_IN:
		return value_copy(text, &options->copy_in, error);
	case COPY_OUT:
		return value_copy(text, &options->copy_out, error);
	case COPY_OUT_LIMIT:
		return value_size(text, MIB, SIZE_MAX_BYTES, &options->copy_out_limit, error);
	case TIMEOUT:
		return value_duration(text, &options->timeout_ns, error);
	case GRACE:
		return value_duration(text, &options->grace_ns, error);
	case ROOT:
		return parse_text(text, &options->root, error);
	case ROOT_DEVICE:
		return parse_root_device(text, &options->root_device, error);
	case KERNEL:
		return parse_text(text, &options->kernel, error);
	case KERNEL_ARGS:
		options->kernel_args = text;
		return 0;
	case CPUS:
		return value_number(text, 1, VMM_MAX_VCPUS, &options->cpus, error);
	case 'm':
		return value_size(text, MEMORY_MIN_BYTES, SIZE_MAX_BYTES, &options->memory, error);
	case DISK_SIZE:
		return value_size(text, SCRATCH_MIN_BYTES, SCRATCH_MAX_BYTES, &options->disk_size, error);
	case TEMPLATE:
		return parse_text(text, &options->template, error);
	case NAME:
		snprintf(options->name, sizeof(options->name), "%s", text);
		return value_name(text, error);
	case NET:
		return parse_net(text, &options->net, error);
	case 'p':
		return value_port(text, &options->net, error);
	case IP:
		return value_subnet(text, &options->net.tap_addresses, error);
	case GATEWAY:
		return value_address(text, &options->net.tap_addresses.gateway, error);
	default:
		return value_address(text, &options->net.tap_addresses.dns, error);
	}
}

static int apply(struct run_options *options, const struct option_row *row, struct vmm_error *error)
{
	if (row->value)
		return error_prefix(error, parse_value(options, row->key, optarg, error), "--%s", row->name);
	options->tty |= row->key == 't';
	options->detach |= row->key == 'd';
	options->no_seccomp |= row->key == NO_SECCOMP;
	options->net.allow_private |= row->key == ALLOW_PRIVATE;
	return 0;
}

static int check_together(const struct run_options *options, struct vmm_error *error)
{
	const struct net_options *net = &options->net;
	const struct agent_network *tap = &net->tap_addresses;

	if (net->kind != NET_USER && (net->port_count || net->allow_private))
		return error_set(error, EINVAL, "%s needs --net user",
				 net->port_count ? "--publish" : "--allow-private");
	if (net->kind != NET_TAP && (tap->address.s_addr || tap->gateway.s_addr || tap->dns.s_addr))
		return error_set(error, EINVAL, "--ip, --gateway and --dns need --net tap:NAME");
	if (tap->gateway.s_addr &&
	    (!tap->address.s_addr || ((tap->gateway.s_addr ^ tap->address.s_addr) & tap->netmask.s_addr)))
		return error_set(error, EINVAL, "--gateway needs an --ip in the same subnet");
	if (options->detach && (options->tty || options->copy_out.count))
		return error_set(error, EINVAL, "%s cannot go with --detach; give it to `vmm exec`",
				 options->tty ? "--tty" : "--copy-out");
	return 0;
}

/* getopt_long accepts those, and a later option could then break somebody's script. */
static bool is_abbreviation(const char *word, const char *name)
{
	return word[1] == '-' && strcspn(word + 2, "=") != strlen(name);
}

/* Returns the next option's row, or NULL at the end of the options or with *result set. */
static const struct option_row *next_option(enum run_verb verb, int argc, char **argv, int *result,
					    struct vmm_error *error)
{
	struct option table[ARRAY_SIZE(rows) + 1] = { 0 };
	const char *word = argv[optind];
	int key;

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
		table[i] = (struct option){ rows[i].name, rows[i].value ? required_argument : no_argument, NULL,
					    rows[i].key };
	key = getopt_long(argc, argv, "+:de:him:p:tu:w:", table, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
		if (rows[i].key == key && (rows[i].use & verb) && !is_abbreviation(word, rows[i].name))
			return &rows[i];
	if (key == ':')
		*result = error_set(error, EINVAL, "%s needs a value", word);
	else if (key != -1)
		*result = error_set(error, EINVAL, "%s has no option %s; see `vmm %s --help`", argv[0], word, argv[0]);
	return NULL;
}

static void fill_in(struct run_options *options, enum run_verb verb)
{
	static char *shell[] = { "sh", NULL };
	uint32_t random = 0;

	if (!*options->name && getrandom(&random, sizeof(random), 0) > 0)
		snprintf(options->name, sizeof(options->name), "vmm-%08x", random);
	if (!*options->command && verb != VERB_TEMPLATE && !options->detach) {
		options->command = shell;
		options->tty |= isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
	}
}

int run_options_parse(struct run_options *options, enum run_verb verb, int argc, char **argv, struct vmm_error *error)
{
	const char *at_boot = NULL;
	int result = 0;

	*options = (struct run_options){ .kernel_args = "",
					 .cpus = 1,
					 .memory = 512 * MIB,
					 .disk_size = 4 * GIB,
					 .copy_out_limit = 4 * GIB,
					 .grace_ns = 5 * NS_PER_S };
	while (!result) {
		int before = optind;
		const struct option_row *row = next_option(verb, argc, argv, &result, error);

		if (row && row->key == 'h') {
			print_help(verb);
			return 1;
		}
		if (row) {
			at_boot = row->use & AT_BOOT ? row->name : at_boot;
			result = apply(options, row, error);
		} else if (verb != VERB_RUN && !options->operand && optind == before && optind < argc) {
			options->operand = argv[optind++];
		} else {
			break;
		}
	}
	if (result < 0)
		return result;
	if (verb != VERB_RUN && !options->operand)
		return error_set(error, EINVAL, "%s needs %s; see `vmm %s --help`", argv[0],
				 verb == VERB_EXEC ? "the name of a VM" : "a directory", argv[0]);
	if (options->template && at_boot)
		return error_set(error, EINVAL, "--%s cannot go with --template; give it to `vmm template`", at_boot);
	options->command = argv + optind;
	fill_in(options, verb);
	return check_together(options, error);
}
