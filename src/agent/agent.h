/* The guest's side of `vmm run`. init.c is process 1; each session is a child of it. */
#pragma once

#include <limits.h>
#include <sys/ioctl.h>

#include "agent/protocol.h"

/* root.c: lays the scratch disk over the image, moves into the result and mounts what a userland expects. */
int root_assemble(const char *image, const char *type, struct vmm_error *error);

/* machine.c: gives a new VM or clone its randomness, time, name and network. */
int machine_prepare(const struct agent_machine *machine, struct vmm_error *error);

/* user.c */
struct user {
	uid_t uid;
	gid_t gid;
	size_t group_count;
	gid_t groups[64];
};

/* Looks up USER[:GROUP] in the image, and sets HOME, USER and LOGNAME where they are not set. */
int user_find(const char *text, struct user *user, struct vmm_error *error);

/* command.c */
struct command {
	char **argv;
	struct user user;
	enum start_mode mode;
	struct winsize size;
};

/* Runs the command up to and including its EXIT. On failure *status says what to end with. */
int command_run(const struct command *command, struct channel *channel, uint16_t *status, struct vmm_error *error);

/* Reads and drops what the command's children still write, so that a daemon outlives its session. */
void command_linger(void);

/* session.c */

/* What the session that prepared the machine chose, in memory that all sessions share. Later ones start from it. */
struct defaults {
	char user[256];
	char workdir[PATH_MAX];
	size_t environment_size;
	char environment[2 * MIB]; /* one string after another */
};

/* Serves one connection. boot_error, unless it is NULL, is all that the host is told. */
void session_serve(int fd, struct defaults *defaults, const struct vmm_error *boot_error);
