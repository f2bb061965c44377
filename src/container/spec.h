/* A bundle's config.json, as the OCI runtime specification 1.2 has it. Reading it touches nothing else. */
#pragma once

#include "container/reader.h"
#include "container/settings.h"

/* What to run: the key "process", or the file of `exec --process`. */
struct process_spec {
	const char **argv;
	const char **env;
	const char *cwd;
	uint16_t rows, columns;
	bool terminal;
	bool has_capabilities;
};

/* "linux.resources". 0 means not set, and -1 no limit. */
struct resources {
	int64_t memory, memory_reservation;
	int64_t cpu_quota, cpu_period, cpu_shares;
	int64_t pids;
	const char *cpus, *mems;
	const char **unified;
};

enum pod_role { POD_NONE, POD_SANDBOX, POD_MEMBER };

struct spec {
	/* The root and the sources of bind mounts are still the host's paths, and limits is not set. */
	struct vmm_container container;
	struct vmm_container_mount *mounts; /* the same as the container's, to be changed */
	bool *is_all_read_only;             /* for each mount: "rro" */
	struct process_spec process;
	struct resources resources;

	const char *cgroups_path;
	/* The paths of namespaces on the host. NULL asks for a new one. */
	const char *network_path, *ipc_path, *uts_path, *pid_path;

	enum pod_role role;
	const char *pod; /* the id of its sandbox */
	struct resources pod_resources;

	json_t *annotations, *hooks, *process_json;
};

/* Each leaves its result in the node's reader. */
void spec_read(struct spec *spec, struct node top, const struct settings *settings);

/* spec_process.c: also fills in the command's members of the container, all but seccomp. */
void spec_read_process(struct process_spec *process, struct vmm_container *container, struct node node,
		       const struct settings *settings);
void spec_check_label(struct node label, const struct settings *settings);

/* spec_mounts.c */
void spec_read_mounts(struct spec *spec, struct node mounts, const struct settings *settings);
extern const struct word spec_mount_options[];

/* spec_devices.c */
void spec_read_devices(struct spec *spec, struct node linux_node);

/* The guest's path of a character device that means the same there as on the host; else NULL. */
const char *spec_virtual_device(uint32_t major, uint32_t minor);

/* spec_resources.c */
void spec_read_resources(struct resources *resources, struct node node);

/* spec_seccomp.c */
void spec_read_seccomp(struct vmm_container *container, struct node node);
extern const struct word spec_seccomp_actions[], spec_seccomp_operators[];
