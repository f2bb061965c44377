/* The commands of vmm-runtime. Each returns the status to exit with, or a negative errno. */
#pragma once

#include "container/launch.h"

#define MAX_ENV_OPTIONS 256

/* The command line. */
struct call {
	const char *root, *log, *log_format, *config;
	bool systemd_cgroup;

	const char *id;
	char **rest; /* what follows the id */
	struct launch_options launch;
	const char *bundle, *process, *resources, *format, *cwd, *user;
	const char *env[MAX_ENV_OPTIONS + 1];
	uint32_t preserve_fds;
	bool tty, all, force, quiet;

	uint32_t failure_status; /* a command may set it */
	struct vmm_error error;
};

/* create.c */
int command_create(struct call *call);
int command_run(struct call *call);

/* exec.c */
int command_exec(struct call *call);

/* manage.c */
int command_start(struct call *call);
int command_kill(struct call *call);
int command_pause(struct call *call);
int command_resume(struct call *call);
int command_update(struct call *call);
int command_delete(struct call *call);

/* Ends a locked container, and removes all that it has left. */
int container_destroy(struct oci_state *state, struct vmm_error *error);

/* report.c */
int command_state(struct call *call);
int command_list(struct call *call);
int command_ps(struct call *call);
int command_features(struct call *call);
