#include "base/file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/place.h"

#define COPY_BYTES (64 * KIB) /* too few for malloc to map a buffer of its own each time */
#define FALLBACK_FOLDER "/var/tmp"

int file_next_data(int fd, uint64_t *offset, uint64_t *length, uint64_t end)
{
	off_t data, hole;

	if (*offset >= end)
		return 0;
	data = lseek(fd, (off_t)*offset, SEEK_DATA);
	if (data < 0 && errno == EINVAL) { /* a block device */
		*length = end - *offset;
		return 1;
	}
	if (data < 0)
		return errno == ENXIO ? 0 : -error_number();
	if ((uint64_t)data >= end)
		return 0;
	hole = lseek(fd, data, SEEK_HOLE);
	if (hole < 0)
		return -error_number();
	*offset = (uint64_t)data;
	*length = min_u64((uint64_t)hole, end) - *offset;
	return 1;
}

int file_overlay(struct file_range from, int to, uint64_t to_offset)
{
	AUTO_FREE void *buffer = malloc(COPY_BYTES);
	uint64_t offset = from.offset, length = 0;

	if (!buffer)
		return -ENOMEM;
	for (;;) {
		int result = length ? 1 : file_next_data(from.fd, &offset, &length, from.offset + from.length);
		size_t piece = min_u64(length, COPY_BYTES);

		if (result <= 0)
			return result;
		result = fd_read_at(from.fd, buffer, piece, offset);
		if (!result)
			result = fd_write_at(to, buffer, piece, to_offset + (offset - from.offset));
		if (result < 0)
			return result;
		offset += piece;
		length -= piece;
	}
}

int file_share_or_copy(struct file_range from, int to, uint64_t to_offset)
{
	struct file_clone_range range = { from.fd, from.offset, from.length, to_offset };

	if (!from.length || !ioctl(to, FICLONERANGE, &range))
		return 0;
	return file_overlay(from, to, to_offset);
}

int file_clone(struct file_range from, int to, uint64_t to_offset)
{
	return file_resize(to, to_offset + from.length) ?: file_share_or_copy(from, to, to_offset);
}

int file_open_folder(const char *path, int flags)
{
	char copy[PATH_MAX];

	snprintf(copy, sizeof(copy), "%s", path);
	return open(dirname(copy), flags | O_CLOEXEC, 0600);
}

/* For NFS, and for overlayfs before Linux 6.10, as in a container: they cannot make a file without a name. */
static int create_and_unlink(const char *folder)
{
	char name[PLACE_PASSING_BYTES], path[PATH_MAX + PLACE_PASSING_BYTES];
	AUTO_CLOSE int fd = -1;

	place_passing_name(name);
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	fd = open(path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
	return fd < 0 || unlink(path) < 0 ? -1 : fd_take(&fd);
}

int file_private_open(int original, const char *folder, const char *near, struct vmm_error *error)
{
	const int flags = O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC;
	struct stat status;
	int fd = -1;

	/* Beside a block device lies /dev, which is memory. */
	if (!folder && near && !fstat(original, &status) && S_ISREG(status.st_mode))
		fd = file_open_folder(near, flags);
	if (fd < 0) {
		folder = folder ? folder : FALLBACK_FOLDER;
		fd = open(folder, flags, 0600);
		if (fd < 0 && errno == EOPNOTSUPP)
			fd = create_and_unlink(folder);
	}
	return fd < 0 ? error_errno(error, "cannot make a private copy in \"%s\"", folder) : fd;
}

int file_private_copy(struct file_range from, const char *folder, const char *near, struct vmm_error *error)
{
	AUTO_CLOSE int fd = file_private_open(from.fd, folder, near, error);
	int result;

	if (fd < 0)
		return fd;
	result = file_clone(from, fd, 0);
	if (result < 0)
		return error_set(error, -result, "cannot make a private copy: %s", error_text(-result));
	return fd_take(&fd);
}

bool file_same(int a, int b)
{
	struct stat first, second;

	return !fstat(a, &first) && !fstat(b, &second) && file_same_inode(&first, &second);
}

bool file_is_at(int fd, const char *path)
{
	struct stat opened, named;

	return !fstat(fd, &opened) && !stat(path, &named) && file_same_inode(&opened, &named);
}

bool file_is_remote(int fd)
{
	/* NFS, CIFS, SMB 2, Ceph, FUSE, AFS and 9p. linux/magic.h has them all only from Linux 5.17 on. */
	static const uint32_t kinds[] = {
		0x6969, 0xff534d42, 0xfe534d42, 0x00c36400, 0x65735546, 0x6b414653, 0x01021997
	};
	struct statfs filesystem;

	if (fstatfs(fd, &filesystem) < 0)
		return true;
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		if ((uint32_t)filesystem.f_type == kinds[i])
			return true;
	return false;
}

int file_check_unlocked(int fd, const char *path, struct vmm_error *error)
{
	if (flock(fd, LOCK_SH | LOCK_NB) == 0)
		return flock(fd, LOCK_UN) < 0 ? error_errno(error, "cannot unlock \"%s\"", path) : 0;
	if (errno == EWOULDBLOCK)
		return error_set(error, EBUSY,
				 "\"%s\" is in use as a VM's image, or locked by another program; name another file",
				 path);
	return errno == ENOLCK ? 0 : error_errno(error, "cannot tell whether \"%s\" is locked", path);
}

int file_resize(int fd, uint64_t size)
{
	return ftruncate(fd, (off_t)size) < 0 ? -error_number() : 0;
}

int file_sync_data(int fd)
{
	return fdatasync(fd) < 0 ? -error_number() : 0;
}

/* The C library's getrlimit calls prlimit64, which a filter cannot keep from setting the limit too. */
uint64_t file_size_limit(void)
{
	struct rlimit limit;

	return syscall(SYS_getrlimit, RLIMIT_FSIZE, &limit) < 0 ? UINT64_MAX : limit.rlim_cur;
}

int file_check_size_limit(uint64_t size, const char *what, struct vmm_error *error)
{
	if (size <= file_size_limit())
		return 0;
	return error_set(error, EFBIG, "%s needs a file of %" PRIu64 " bytes; raise the limit on that (ulimit -f)",
			 what, size);
}

int file_create_in_memory(const char *name, uint64_t size, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	int result = file_check_size_limit(size, name, error);

	if (result < 0)
		return result;
	fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0 || file_resize(fd, size) < 0)
		return error_errno(error, "cannot make a file in memory for %s", name);
	return fd_take(&fd);
}

/* F_SEAL_WRITE would look at every page, and fail if one were pinned for a moment. No shared mapping exists. */
int file_seal(int fd, struct vmm_error *error)
{
	if (fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
		return error_errno(error, "cannot seal a file in memory");
	return 0;
}
