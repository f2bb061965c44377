/*
 * Containers in the guest. The session that runs a container's first command owns the container: its cgroup is the
 * container's, and a link under CONTAINERS names the first process. Other sessions find both by the id.
 */
#pragma once

#include <vmm_container.h>

#include "agent/agent.h"
#include "agent/items.h"

#define CONTAINERS "/run/vmm-containers"

struct item {
	struct item *next;
	enum item_kind kind;
	int fd; /* of a bind mount's source */
	uint64_t n[5];
	const char *strings[ITEM_MAX_STRINGS];
	size_t length;
	_Alignas(uint64_t) char bytes[];
};

#define FOR_ITEMS(each, list, wanted)                                                                                  \
	for (struct item * (each) = items_find(list, wanted); each; (each) = items_find((each)->next, wanted))

/* items.c */

/* Returns the first of that kind, or NULL. */
struct item *items_find(struct item *list, enum item_kind kind);

/* container_root.c */

/* In the session: lays the guest's disk over the root, if the items ask for that, and makes the result their root. */
int container_add_upper(struct item *items, struct vmm_error *error);
void container_remove_upper(void);

/* In the first process: enters the root and makes the mounts and devices; and later protects what is to be protected.
 */
int container_enter_root(struct item *items, struct vmm_error *error);
int container_seal_root(struct item *items, const char *workdir, struct vmm_error *error);

/* Sees at once what the host has done to bound files. Engines write /etc/hosts just before they start a container. */
void container_refresh_mounts(struct item *items);

/* container_process.c: makes the calling process the command. It reports to the session on the socket. */
struct report {
	int code; /* 0, or a positive errno */
	uint16_t status;
	struct vmm_error error;
};
/* first is a pidfd for the container that it is to enter, or -1. */
_Noreturn void container_become(const struct command *command, int report, int first);

/* interface.c: applies ITEM_LINK and the items that follow it. */
int interface_set(struct item *items, struct vmm_error *error);
