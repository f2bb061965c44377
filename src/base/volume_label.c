#include "base/volume_label.h"

#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/ext4_superblock.h"
#include "base/fd.h"

#define LEAST_BYTES MIB /* no journal fits into less */

bool volume_is_at(int parent, const char *name)
{
	struct ext4_superblock super;
	AUTO_CLOSE int fd = -1;
	struct stat status;

	if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode) ||
	    (uint64_t)status.st_size < LEAST_BYTES)
		return false;
	fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
	if (fd < 0 || !ext4_read_superblock(fd, &super))
		return false;
	return !memcmp(super.label, VOLUME_LABEL, sizeof(VOLUME_LABEL)) ||
	       (flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK);
}
