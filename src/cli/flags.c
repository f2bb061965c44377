/* getopt_long would accept every abbreviation, and a later flag could then break somebody's script. */
#include "cli/flags.h"

#include <stdio.h>
#include <string.h>

#include "api/api.h"

#define DEFAULT_SOCKET "/run/firecracker.socket"
#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"
#define MAX_ID_LENGTH 64
#define UNSET UINT64_MAX

enum flag_type { SWITCH, TEXT, NUMBER };

/* It holds no pointers, so that the table costs a process no page of its own. */
struct flag {
	char name[28];
	char value[6];
	uint8_t type;
	uint8_t offset;
	char help[76];
};

/* clang-format off */
#define FLAG(name, value, member, help) { name, value,							\
	_Generic(((struct flags *)NULL)->member, bool: SWITCH, const char *: TEXT, uint64_t: NUMBER),	\
	offsetof(struct flags, member), help }
/* clang-format on */

static const struct flag table[] = {
	FLAG("--config-file", "FILE", config_file, "boot or restore the VM that this JSON describes"),
	FLAG("--api-sock", "PATH", api_sock, "the API's socket (" DEFAULT_SOCKET ")"),
	FLAG("--no-api", "", no_api, "with --config-file: have no socket"),
	FLAG("--id", "ID", id, "the VM's name in the API, the log and the metrics"),
	FLAG("--metadata", "FILE", metadata, "JSON for the metadata service"),
	FLAG("--log-path", "PATH", logger.log_path, "a file or FIFO for the log (stderr)"),
	FLAG("--level", "LEVEL", logger.level, "Off, Error, Warning, Info, Debug or Trace"),
	FLAG("--module", "TEXT", logger.module, "log only from sources with this in their path"),
	FLAG("--show-level", "", logger.show_level, "put the level in each line of the log"),
	FLAG("--show-log-origin", "", logger.show_log_origin, "put the source file and line there"),
	FLAG("--metrics-path", "PATH", metrics_path, "a file or FIFO for the metrics"),
	FLAG("--boot-timer", "", boot_timer, "log the time at which the guest says that it is up"),
	FLAG("--seccomp-filter", "FILE", seccomp_filter, "a BPF program to apply beside the built-in ones"),
	FLAG("--no-seccomp", "", no_seccomp, "turn the system call filters off"),
	FLAG("--http-api-max-payload-size", "BYTES", payload_limit, "the largest body of a request (51200)"),
	FLAG("--mmds-size-limit", "BYTES", metadata_limit, "the most metadata (as the largest body)"),
	FLAG("--start-time-us", "TIME", start_time_us, "from the jailer, for the metrics"),
	FLAG("--start-time-cpu-us", "TIME", start_time_cpu_us, "likewise"),
	FLAG("--parent-cpu-time-us", "TIME", parent_cpu_time_us, "likewise"),
	FLAG("--enable-pci", "", enable_pci, ""),
	FLAG("--describe-snapshot", "FILE", describe_snapshot, "print the format version of a state file"),
	FLAG("--snapshot-version", "", snapshot_version, "print the format version that this release writes"),
	FLAG("--version", "", version, "print the version"),
	FLAG("--help", "", help, "print this text"),
	FLAG("-h", "", help, ""),
};

static const struct flag *find(const char *word)
{
	size_t length = strcspn(word, "=");

	for (size_t i = 0; i < ARRAY_SIZE(table); i++)
		if (strlen(table[i].name) == length && memcmp(table[i].name, word, length) == 0)
			return &table[i];
	return NULL;
}

static int store(const struct flag *flag, const char *value, struct flags *flags, struct vmm_error *error)
{
	void *member = (char *)flags + flag->offset;

	if (flag->type == SWITCH) {
		*(bool *)member = true;
		return value ? error_set(error, EINVAL, "%s takes no value", flag->name) : 0;
	}
	if (!value)
		return error_set(error, EINVAL, "%s needs a value: %s %s", flag->name, flag->name, flag->value);
	if (flag->type == TEXT) {
		*(const char **)member = value;
		return 0;
	}
	*(uint64_t *)member = strtoull(value, NULL, 10);
	if (!*value || value[strspn(value, "0123456789")] || *(uint64_t *)member == UNSET)
		return error_set(error, EINVAL, "%s takes a whole number, not \"%s\"", flag->name, value);
	return 0;
}

static int check(const struct flags *flags, struct vmm_error *error)
{
	size_t id_length = strspn(flags->id, ID_CHARACTERS);

	if (flags->enable_pci)
		return error_set(error, ENOTSUP, "--enable-pci: PCI is not supported; all devices are on virtio-mmio");
	if (flags->no_api && !flags->config_file)
		return error_set(error, EINVAL, "--no-api needs --config-file");
	if (flags->no_seccomp && flags->seccomp_filter)
		return error_set(error, EINVAL, "give either --no-seccomp or --seccomp-filter");
	if (!id_length || id_length > MAX_ID_LENGTH || flags->id[id_length])
		return error_set(error, EINVAL, "--id takes 1 to %d letters, digits and hyphens, not \"%s\"",
				 MAX_ID_LENGTH, flags->id);
	return 0;
}

int flags_parse(int argc, char **argv, struct flags *flags, struct vmm_error *error)
{
	uint64_t seen = 0;

	*flags = (struct flags){
		.api_sock = DEFAULT_SOCKET,
		.id = LOGGER_DEFAULT_ID,
		.payload_limit = API_DEFAULT_PAYLOAD_LIMIT,
		.metadata_limit = UNSET,
	};
	for (int i = 1; i < argc; i++) {
		const struct flag *flag = find(argv[i]);
		const char *value = strchr(argv[i], '=');
		int result;

		if (!flag)
			return error_set(error, EINVAL, "unknown %s \"%s\"", argv[i][0] == '-' ? "flag" : "command",
					 argv[i]);
		if (seen & BIT(flag - table))
			return error_set(error, EINVAL, "%s is given twice", flag->name);
		seen |= BIT(flag - table);
		if (value)
			value++;
		else if (flag->type != SWITCH && i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0)
			value = argv[++i];
		result = store(flag, value, flags, error);
		if (result < 0)
			return result;
	}
	if (flags->metadata_limit == UNSET)
		flags->metadata_limit = flags->payload_limit;
	return flags->help || flags->version ? 0 : check(flags, error);
}

void flags_print(void)
{
	for (const struct flag *flag = table; flag < table + ARRAY_SIZE(table); flag++) {
		int room = 26 - (int)strlen(flag->name);

		if (!*flag->help)
			continue;
		if (room < (int)strlen(flag->value))
			printf("  %s %s\n%30s%s\n", flag->name, flag->value, "", flag->help);
		else
			printf("  %s %-*s %s\n", flag->name, room, flag->value, flag->help);
	}
}
