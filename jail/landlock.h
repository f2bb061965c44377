/* Giving up the filesystem, which needs no privilege. */
#pragma once

#include <vmm.h>

/* From now on the calling thread can open, make and remove no file; it can only remove those in the folders that hold
 * the given sockets. Open descriptors work as before. The list ends with NULL. Call it between vmm_start and
 * seccomp_confine(ROLE_CONTROL). Returns 0, -ENOSYS if the kernel has no Landlock, or another negative errno. */
int landlock_confine(const char *const *sockets, struct vmm_error *error);

/* The same, except that all it can still do is read what lies beneath the open folder. */
int landlock_confine_reader(int folder, struct vmm_error *error);

/* The steps of those, for a list of one's own. */

enum landlock_rights {
	LANDLOCK_READ_FILE, /* the only one for a file; the others are for all that lies beneath a folder */
	LANDLOCK_READ,
	LANDLOCK_REMOVE_FILES,
	LANDLOCK_WRITE, /* and read; but run nothing, and make no special file */
};

/* Returns a ruleset that allows nothing yet, or -ENOSYS. */
int landlock_create(struct vmm_error *error);

/* Returns 0, or -1 with errno set. */
int landlock_allow(int ruleset, int fd, enum landlock_rights rights);

/* Confines the calling thread, and those that it starts from now on. */
int landlock_enforce(int ruleset, struct vmm_error *error);
