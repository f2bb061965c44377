#include "cli/flags.h"

#include <string.h>

#include "api/api.h"

#define DEFAULT_SOCKET "/run/firecracker.socket"
#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"

static const struct option_row rows[] = {
	{ "config-file", "FILE", "boot or restore the VM that this JSON describes", OPTION_IN(flags, config_file) },
	{ "api-sock", "PATH", "the API's socket (" DEFAULT_SOCKET ")", OPTION_IN(flags, api_sock) },
	{ "no-api", "", "with --config-file: have no socket", OPTION_IN(flags, no_api) },
	{ "id", "ID", "the VM's name in the API, the log and the metrics", OPTION_IN(flags, id) },
	{ "metadata", "FILE", "JSON for the metadata service", OPTION_IN(flags, metadata) },
	{ "log-path", "PATH", "a file or FIFO for the log (stderr)", OPTION_IN(flags, logger.log_path) },
	{ "level", "LEVEL", "Off, Error, Warning, Info, Debug or Trace", OPTION_IN(flags, logger.level) },
	{ "module", "TEXT", "log only from sources with this in their path", OPTION_IN(flags, logger.module) },
	{ "show-level", "", "put the level in each line of the log", OPTION_IN(flags, logger.show_level) },
	{ "show-log-origin", "", "put the source file and line there", OPTION_IN(flags, logger.show_log_origin) },
	{ "metrics-path", "PATH", "a file or FIFO for the metrics", OPTION_IN(flags, metrics_path) },
	{ "boot-timer", "", "log the time at which the guest says that it is up", OPTION_IN(flags, boot_timer) },
	{ "seccomp-filter", "FILE", "a BPF program to apply beside the built-in ones",
	  OPTION_IN(flags, seccomp_filter) },
	{ "no-seccomp", "", "turn the system call filters off", OPTION_IN(flags, no_seccomp) },
	{ "allow-helpers", "", "let PUT /sandbox run programs, such as passt", OPTION_IN(flags, allow_helpers) },
	{ "allow-fork", "", "let other processes fork this VM, through its API", OPTION_IN(flags, allow_fork) },
	{ "http-api-max-payload-size", "BYTES", "the largest body of a request (51200)",
	  OPTION_IN(flags, payload_limit) },
	{ "mmds-size-limit", "BYTES", "the most metadata (as the largest body)", OPTION_IN(flags, metadata_limit) },
	{ "start-time-us", "TIME", "from the jailer, for the metrics", OPTION_IN(flags, start_time_us) },
	{ "start-time-cpu-us", "TIME", "likewise", OPTION_IN(flags, start_time_cpu_us) },
	{ "parent-cpu-time-us", "TIME", "likewise", OPTION_IN(flags, parent_cpu_time_us) },
	{ "enable-pci", "", "", OPTION_IN(flags, enable_pci) },
	{ "describe-snapshot", "FILE", "print the format version of a state file",
	  OPTION_IN(flags, describe_snapshot) },
	{ "snapshot-version", "", "print the format version that this release writes",
	  OPTION_IN(flags, snapshot_version) },
	{ "version", "", "print the version", OPTION_IN(flags, version) },
	{ .name = "" },
};

/* main prints the usage, with the list of commands. */
const struct syntax monitor_syntax = { "vmm", "", .rows = rows, .once = true, .no_dashed_values = true };

bool flags_is_id(const char *text)
{
	size_t length = strspn(text, ID_CHARACTERS);

	return length && length <= MAX_ID_LENGTH && !text[length];
}

static int check(const struct flags *flags, struct vmm_error *error)
{
	if (flags->enable_pci)
		return error_set(error, ENOTSUP, "--enable-pci: PCI is not supported; all devices are on virtio-mmio");
	if (flags->no_api && !flags->config_file)
		return error_set(error, EINVAL, "--no-api needs --config-file");
	if (flags->no_seccomp && flags->seccomp_filter)
		return error_set(error, EINVAL, "give either --no-seccomp or --seccomp-filter");
	if (!flags_is_id(flags->id))
		return error_set(error, EINVAL, "--id takes 1 to %d letters, digits and hyphens, not \"%s\"",
				 MAX_ID_LENGTH, flags->id);
	return 0;
}

int flags_parse(char **argv, struct flags *flags, struct vmm_error *error)
{
	struct arguments arguments;
	int result;

	*flags = (struct flags){
		.api_sock = DEFAULT_SOCKET,
		.id = LOGGER_DEFAULT_ID,
		.payload_limit = API_DEFAULT_PAYLOAD_LIMIT,
	};
	result = options_parse(&monitor_syntax, argv, flags, &arguments, error);
	flags->help = arguments.help;
	if (result < 0 || flags->help)
		return result;
	flags->stray_word = *arguments.rest;
	if (flags->stray_word)
		return 0;
	if (!options_given(&monitor_syntax, &arguments, "mmds-size-limit"))
		flags->metadata_limit = flags->payload_limit;
	return flags->version ? 0 : check(flags, error);
}
