#include "base/mount.h"

#include <sys/mount.h>
#include <sys/statvfs.h>

bool mount_change_flags(const char *path, uint64_t added, uint64_t removed)
{
	struct statvfs now;
	uint64_t kept;

	if (statvfs(path, &now) < 0)
		return false;
	/* These have the values of their MS_ namesakes. The kernel itself keeps those for access times. */
	kept = now.f_flag & (ST_RDONLY | ST_NOSUID | ST_NODEV | ST_NOEXEC);
	kept |= now.f_flag & STATFS_NOSYMFOLLOW ? MS_NOSYMFOLLOW : 0;
	return !mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | (kept & ~removed) | added, NULL);
}
