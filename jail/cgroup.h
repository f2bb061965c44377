/* One cgroup, as a folder in each hierarchy that it belongs to: one on version 2, one for each controller on 1. */
#pragma once

#include "jail/undo.h"

#define CGROUP_MAX_HIERARCHIES 16

struct cgroup_settings {
	unsigned version;         /* 1 or 2; 0 takes each controller from wherever the host has it */
	const char *const *lines; /* "memory.max=1G"; ends with NULL */
};

struct cgroup_folder {
	int fd;
	bool unified;          /* version 2 */
	char controllers[256]; /* a list, on version 1 among other options of the mount */
};

/* Starts zeroed. The caller of any function that fills one calls cgroup_close, also after a failure. */
struct cgroup {
	struct cgroup_folder folders[CGROUP_MAX_HIERARCHIES];
	unsigned count;
};

/* Opens path wherever it exists, which may be nowhere. A path is relative to a hierarchy's top. */
int cgroup_find(struct cgroup *cgroup, const char *path, unsigned version, struct vmm_error *error);

/* Makes path, as far as it is absent, in the hierarchies that the settings need, and readies it to have children with
 * those settings. */
int cgroup_make_parent(struct cgroup *cgroup, const char *path, const struct cgroup_settings *settings,
		       struct undo **undo, struct vmm_error *error);

/* Makes a child of such a parent, unless it exists, and applies the settings. */
int cgroup_make(struct cgroup *cgroup, const struct cgroup *parent, const char *name,
		const struct cgroup_settings *settings, struct undo **undo, struct vmm_error *error);

/* Opens a child that exists. */
int cgroup_open(struct cgroup *cgroup, const struct cgroup *parent, const char *name, struct vmm_error *error);

enum cgroup_use {
	CGROUP_EMPTY,
	CGROUP_EMPTYING, /* it holds only processes that are exiting, and the kernel's threads */
	CGROUP_IN_USE,
};
enum cgroup_use cgroup_use(const struct cgroup *cgroup);

/* The folder of version 2, for CLONE_INTO_CGROUP, or -1. */
int cgroup_unified(const struct cgroup *cgroup);

/* Moves the caller, which has one thread, in. One that was born in the folder of version 2 needs only the rest. */
int cgroup_join(const struct cgroup *cgroup, bool born_inside, struct vmm_error *error);

/* Moves a caller that is about to exit to the top of the hierarchies, so that the cgroup can be removed. */
void cgroup_leave(const struct cgroup *cgroup);

void cgroup_close(struct cgroup *cgroup);
#define AUTO_CLOSE_CGROUP __attribute__((cleanup(cgroup_close)))
