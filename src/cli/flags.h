/* The monitor's command line, which is Firecracker's. */
#pragma once

#include "api/logger.h"
#include "cli/options.h"

#define MAX_ID_LENGTH 64

struct flags {
	const char *stray_word; /* the first that is no flag; the others are then unchecked */
	const char *api_sock;
	const char *config_file;
	const char *id;
	const char *metadata;
	const char *metrics_path;
	const char *seccomp_filter;
	const char *describe_snapshot;
	struct logger_change logger;
	uint64_t payload_limit;
	uint64_t metadata_limit;
	uint64_t start_time_us;
	uint64_t start_time_cpu_us;
	uint64_t parent_cpu_time_us;
	bool no_api;
	bool no_seccomp;
	bool allow_helpers;
	bool allow_fork;
	bool boot_timer;
	bool enable_pci;
	bool help;
	bool version;
	bool snapshot_version;
};

extern const struct syntax monitor_syntax;

/* Whether it will do for --id, which the jailer passes on. */
bool flags_is_id(const char *text);

/* Fills in the defaults too. */
int flags_parse(char **argv, struct flags *flags, struct vmm_error *error);
