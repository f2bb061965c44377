/*
 * What the runtime knows of a container between two of its calls: a folder under --root, named by the id.
 *
 *	state.json	struct oci_state, replaced whole
 *	seccomp		the compiled profile, for exec
 *	socket		where a container that has a VM hands out connections to its agent
 *	share, users	that VM's trees; see trees.h
 *
 *	creating --create--> created --start--> running <--pause, resume--> paused
 *
 * A container is stopped once its process on the host is gone, whatever the file says.
 */
#pragma once

#include <limits.h>
#include <string.h>
#include <sys/types.h>

#include "container/reader.h"

#define OCI_VERSION "1.2.0"

enum status { CREATING, CREATED, RUNNING, PAUSED, STOPPED };
extern const struct word status_names[];

struct oci_state {
	const char *id;
	char path[PATH_MAX / 2]; /* of the folder; absolute */
	int lock;
	int process; /* a pidfd, or -1 */
	struct reader reader;

	enum status status;
	pid_t pid;
	uint64_t start_time; /* of that process, since another may get its pid */
	const char *bundle, *rootfs, *created;
	const char *vm; /* the id of the container whose VM it is in; its own, if it has one */
	const char *cgroup, *network_path;
	uint64_t memory_mib; /* of its VM */
	uint32_t cpus;
	int64_t cpu_quota, cpu_period; /* its own limit, of which an update may change one half */
	json_t *annotations, *hooks, *process_json;
};

#define STATE_NONE                                                                                                     \
	{                                                                                                              \
		.lock = -1, .process = -1                                                                              \
	}

/* Makes the folder and locks it. */
int oci_state_create(struct oci_state *state, const char *root, const char *id, struct vmm_error *error);

/* Returns -ENOENT if there is no such container. With lock, it waits for any other call that changes the container. */
int oci_state_open(struct oci_state *state, const char *root, const char *id, bool lock, struct vmm_error *error);

/* Opens the container whose VM another is in, which may be that same one. */
int oci_state_open_vm(struct oci_state *vm, const struct oci_state *state, struct vmm_error *error);

int oci_state_save(const struct oci_state *state, struct vmm_error *error);

/* Makes pid the container's process. */
int oci_state_adopt(struct oci_state *state, pid_t pid, struct vmm_error *error);

/* Waits for that process to end, and returns whether it has. */
bool oci_state_await_end(const struct oci_state *state, int timeout_ms);

static inline bool oci_state_has_vm(const struct oci_state *state)
{
	return state->vm && !strcmp(state->vm, state->id);
}

/* Returns buffer, with the path of a file in the folder. */
const char *oci_state_file(const struct oci_state *state, const char *name, char buffer[PATH_MAX]);

/* What the specification calls the state: for hooks, `state` and `list`. NULL if memory is short. */
json_t *oci_state_describe(const struct oci_state *state);

/* Removes the folder, in which only files and empty folders may be left. */
int oci_state_remove(const struct oci_state *state, struct vmm_error *error);

void oci_state_close(struct oci_state *state);
#define AUTO_STATE __attribute__((cleanup(oci_state_close)))
