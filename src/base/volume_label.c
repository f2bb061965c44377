#include "base/volume_label.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/fd.h"

#define SUPERBLOCK_OFFSET KIB
#define LEAST_BYTES MIB /* no journal fits into less */

bool volume_is_at(int parent, const char *name)
{
	struct {
		uint8_t unused[56];
		uint16_t magic;
		uint8_t unused_too[62];
		char label[16];
	} super;
	AUTO_CLOSE int fd = -1;
	struct stat status;

	if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode) ||
	    (uint64_t)status.st_size < LEAST_BYTES)
		return false;
	fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
	if (fd < 0 || fd_read_at(fd, &super, sizeof(super), SUPERBLOCK_OFFSET) < 0 || super.magic != EXT4_SUPER_MAGIC)
		return false;
	return !memcmp(super.label, VOLUME_LABEL, sizeof(VOLUME_LABEL)) ||
	       (flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK);
}
