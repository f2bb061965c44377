/* The shares and volumes that the guest has mounted. */
#pragma once

#include "agent/protocol.h"
#include "base/place.h"

/* Each comes after those that it is inside. */
struct mount_table {
	size_t count;
	struct agent_mount entries[VMM_SANDBOX_MAX_MOUNTS];
};

/* ---- mounts.c ---- */

/* Makes the table what a MOUNTS frame says; a fork also keeps what it has. user is whom commands run as. */
int mounts_set(struct mount_table *table, const struct frame *frame, bool is_fork, struct owner user,
	       struct vmm_error *error);

/* Whether a writable share holds a file that identity_set writes. */
bool mounts_cover_identity(const struct mount_table *table);

/* Takes away whatever is mounted at a path or inside it. Files that are open there stay open. */
void mounts_uncover(struct mount_table *table, const char *path);

/* Writes everything out, for the guest's end. Fails if a volume could not be written whole. */
int mounts_close(struct mount_table *table, struct vmm_error *error);

/* ---- devices.c ---- */

/* Has the kernel look again at the places that were empty when it booted. */
void devices_probe(void);

#define DEVICE_PATH_BYTES 16
bool devices_find_drive(const char *id, char path[DEVICE_PATH_BYTES]);
