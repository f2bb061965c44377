/*
 * A sandbox's shares and volumes. Each is a device of the VM and an entry in the agent's table. A guest that boots has
 * the devices from the start. A clone gets them in places that were empty when its template booted.
 *
 * A share's id follows from where and how the guest mounts it. So a clone's share takes over from the template's at
 * the same path, with the files that are open there, and the template's other shares are detached.
 */
#pragma once

#include <sys/stat.h>

#include "agent/protocol.h"
#include "sandbox/volume.h"

struct mount {
	char *host_path;
	uint64_t size_mib;    /* of a volume that has to be made */
	struct volume volume; /* -1 twice for a share */
	struct vmm_share share;
	struct vmm_drive drive;
};

/* Starts zeroed. */
struct mounts {
	size_t count;
	const struct vmm_share *shares[VMM_SANDBOX_MAX_MOUNTS + 1]; /* these two end with NULL */
	const struct vmm_drive *drives[VMM_SANDBOX_MAX_MOUNTS + 1];
	struct mount items[VMM_SANDBOX_MAX_MOUNTS];
	struct agent_mount table[VMM_SANDBOX_MAX_MOUNTS];
	size_t inherited_count;
	int inherited_locks[VMM_SANDBOX_MAX_MOUNTS]; /* on the read-only volumes that came with a fork */
};

/* Checks and lists them, and opens nothing. Whatever it returns, mounts_close is to follow. */
int mounts_plan(struct mounts *mounts, const struct vmm_sandbox_options *options, struct vmm_error *error);
void mounts_close(struct mounts *mounts);

/* Locks and checks the volumes that exist, and only then makes the others. */
int mounts_open(struct mounts *mounts, struct vmm_error *error);

/* Sets their devices on a VM that is to boot. */
int mounts_configure(const struct mounts *mounts, struct vmm *vm, struct vmm_error *error);

/* Refuses a volume that would write to the root image. */
int mounts_check_image(const struct mounts *mounts, const struct stat *image, struct vmm_error *error);

/* Whether the agent has anything to mount, or a template's share to take away. */
bool mounts_need_agent(const struct mounts *mounts, struct vmm *vm);

/* The file of the volume with that drive, or NULL. */
const char *mounts_find_volume(const struct mounts *mounts, const char *drive_id);
