/* Giving up the filesystem, which needs no privilege. See landlock(7). */
#pragma once

#include <vmm.h>

/* The first version that lets a confined thread move a file from one directory to another. */
#define LANDLOCK_WITH_RENAMES 2

enum landlock_rights {
	LANDLOCK_READ_FILE, /* the only one for a file; the others are for all that lies beneath a folder */
	LANDLOCK_READ,
	LANDLOCK_REMOVE_FILES,
	LANDLOCK_WRITE, /* and read; but run nothing, and make no special file */
	LANDLOCK_SHARE, /* the same, but it may make FIFOs and sockets */
};

/* 0 if the host offers no Landlock. */
int landlock_version(void);

/* Returns a ruleset that allows nothing yet, or -ENOSYS. */
int landlock_create(struct vmm_error *error);

/* Returns 0, or -1 with errno set. */
int landlock_allow(int ruleset, int fd, enum landlock_rights rights);

/* Confines the calling thread, and those that it starts from now on. */
int landlock_enforce(int ruleset, struct vmm_error *error);
