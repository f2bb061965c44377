/* The file of a volume: an ext4 image that outlasts the sandbox. */
#pragma once

#include <sys/stat.h>

#include "base/error.h"

/* One file, opened twice. An io_uring outlives a killed process for a moment, so the lock is not on the drive's. */
struct volume {
	int lock;
	int data;
};

/* Makes the image if it is missing, locks it and checks it. Whatever it returns, volume_close is to follow. Without
 * may_make, an image that would be made is only checked for its folder and its size, and stays closed. */
int volume_open(const struct vmm_mount *volume, bool may_make, struct volume *opened, struct vmm_error *error);
void volume_close(struct volume *opened);

/* Whether it is open, and is that file. */
bool volume_is(const struct volume *opened, const struct stat *file);
