/*
 * How containers' roots and bind mounts reach the guest. A VM has one share: the folder "share" in its container's
 * state, which is also the root of the VMM's mount namespace. It is read-only there, and each tree is mounted on an
 * entry of it. The mounts exist in that namespace alone, so they end with the VMM, and removing an entry unmounts it.
 *
 * An entry is named by its source's inode. So the containers of a pod that name one volume get one tree, and share its
 * locks, sockets and cached pages. A file users/ENTRY/ID marks each container that needs it.
 */
#pragma once

#include "container/spec.h"
#include "container/state.h"

#define TREES_IN_GUEST "/run/vmm-trees"

struct tree {
	char name[56];
	const char *source;
	bool is_directory, is_recursive;
	bool is_writable;
	bool is_all_read_only; /* the mounts beneath it have to be too, even before Linux 5.12 */
	bool is_slave;         /* what the host mounts in it later comes in */
	int fd;
};

struct trees {
	struct tree *items;
	size_t count;
};

/* Examines the container's sources, which are relative to the bundle, and puts the guest's paths in their place. */
int trees_plan(struct trees *trees, struct spec *spec, struct reader *reader, const char *bundle,
	       const struct settings *settings);

/* Makes their entries in the share of vm, for the container id. */
int trees_reserve(const struct trees *trees, const struct oci_state *vm, const char *id, struct vmm_error *error);

/* For the process that is to be the VMM: gives it a mount namespace with the share and its trees. */
int trees_mount(const struct trees *trees, const struct oci_state *vm, struct vmm_error *error);

/* Mounts them in a VM that runs. */
int trees_add(struct trees *trees, const struct oci_state *vm, struct vmm_error *error);

/* Removes the entries that no other container needs; or all, if id is NULL. */
void trees_release(const struct oci_state *vm, const char *id);
