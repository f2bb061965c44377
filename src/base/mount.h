/* Two steps with mounts that the host and the guest both take. Each returns false with errno set. */
#pragma once

#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/util.h"

#define STATFS_NOSYMFOLLOW 0x2000 /* how f_flags shows MS_NOSYMFOLLOW */

/* Adds and removes MS_... flags of one mount, and keeps its others. Its filesystem stays as it is. */
bool mount_change_flags(const char *path, uint64_t added, uint64_t removed);

/* Makes the mount at path the root of the caller's mount namespace, and takes all else out of that. It is inline to
 * keep it out of libvmm.a, which never changes the current directory. */
static inline bool mount_become_root(const char *path)
{
	return !chdir(path) && !syscall(SYS_pivot_root, ".", ".") && !umount2(".", MNT_DETACH) && !chdir("/");
}
