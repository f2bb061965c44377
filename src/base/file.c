#include "base/file.h"

#include <fcntl.h>
#include <libgen.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

#define COPY_BYTES (256 * KIB)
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

int file_clone(struct file_range from, int to, uint64_t to_offset)
{
	struct file_clone_range range = { from.fd, from.offset, from.length, to_offset };

	if (ftruncate(to, (off_t)(to_offset + from.length)) < 0)
		return -error_number();
	if (!from.length || !ioctl(to, FICLONERANGE, &range))
		return 0;
	return file_overlay(from, to, to_offset);
}

static int open_folder_of(const char *path, int flags)
{
	char copy[PATH_MAX];

	snprintf(copy, sizeof(copy), "%s", path);
	return open(dirname(copy), flags | O_CLOEXEC, 0600);
}

int file_private_copy(struct file_range from, const char *folder, const char *near, struct vmm_error *error)
{
	const int flags = O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC;
	AUTO_CLOSE int fd = -1;
	struct stat status;
	int result;

	/* Beside a block device lies /dev, which is memory. */
	if (!folder && near && !fstat(from.fd, &status) && S_ISREG(status.st_mode))
		fd = open_folder_of(near, flags);
	if (fd < 0) {
		folder = folder ? folder : FALLBACK_FOLDER;
		fd = open(folder, flags, 0600);
	}
	if (fd < 0)
		return error_errno(error, "cannot make a private copy in \"%s\"", folder);
	result = file_clone(from, fd, 0);
	if (result < 0)
		return error_set(error, -result, "cannot make a private copy: %s", error_text(-result));
	return fd_take(&fd);
}

static const char *name_of(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

static int open_temporary(struct file_draft *draft, const struct statx *old, struct vmm_error *error)
{
	int folder_length = (int)(name_of(draft->target) - draft->target);

	do {
		snprintf(draft->temporary, sizeof(draft->temporary), "%.*s.vmm-%08x", folder_length, draft->target,
			 (uint32_t)clock_now());
		draft->fd = open(draft->temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666);
	} while (draft->fd < 0 && errno == EEXIST);
	if (draft->fd < 0) {
		draft->temporary[0] = 0;
		return error_errno(error, "cannot create \"%s\"", draft->target);
	}
	if (old && fchmod(draft->fd, old->stx_mode & 0777) < 0)
		return error_errno(error, "cannot keep the mode of \"%s\"", draft->target);
	return 0;
}

int file_draft_open(struct file_draft *draft, const char *path, struct vmm_error *error)
{
	struct statx old;

	if (!path || !*path)
		return error_set(error, EINVAL, "a path is needed");
	if (!realpath(path, draft->target)) {
		if (errno != ENOENT)
			return error_errno(error, "cannot create \"%s\"", path);
		snprintf(draft->target, sizeof(draft->target), "%s", path);
		return open_temporary(draft, NULL, error);
	}

	draft->old_fd = fd_open_file(draft->target, O_RDONLY, error);
	if (draft->old_fd < 0)
		return fd_take(&draft->old_fd);
	if (statx(draft->old_fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &old) < 0)
		return error_errno(error, "cannot examine \"%s\"", path);
	if (!S_ISREG(old.stx_mode))
		return error_set(error, EINVAL, "\"%s\" is not a regular file", path);
	draft->in_place = (old.stx_attributes & STATX_ATTR_MOUNT_ROOT) || (old.stx_nlink > 1 && !old.stx_size);
	if (!draft->in_place)
		return open_temporary(draft, &old, error);
	draft->fd = fd_open_file(draft->target, O_RDWR, error);
	return draft->fd < 0 ? fd_take(&draft->fd) : 0;
}

bool file_drafts_collide(const struct file_draft *a, const struct file_draft *b)
{
	AUTO_CLOSE int a_folder = open_folder_of(a->target, O_PATH);
	AUTO_CLOSE int b_folder = open_folder_of(b->target, O_PATH);

	return file_same(a->fd, b->fd) ||
	       (file_same(a_folder, b_folder) && !strcmp(name_of(a->target), name_of(b->target)));
}

int file_draft_check(const struct file_draft *draft, int result, struct vmm_error *error)
{
	return result < 0 ? error_set(error, -result, "cannot write \"%s\": %s", draft->target, error_text(-result))
			  : 0;
}

int file_draft_sync(struct file_draft *draft, struct vmm_error *error)
{
	return file_draft_check(draft, fsync(draft->fd) < 0 ? -error_number() : 0, error);
}

int file_draft_commit(struct file_draft *draft, struct vmm_error *error)
{
	AUTO_CLOSE int folder = -1;

	if (draft->in_place)
		return 0;
	if (rename(draft->temporary, draft->target) < 0)
		return error_errno(error, "cannot replace \"%s\"", draft->target);
	draft->temporary[0] = 0;

	/* A folder that may be written but not read cannot be synced. */
	folder = open_folder_of(draft->target, O_RDONLY | O_DIRECTORY);
	if (folder < 0 ? errno != EACCES : fsync(folder) < 0)
		return error_errno(error, "cannot sync the folder of \"%s\"", draft->target);
	return 0;
}

void file_draft_close(struct file_draft *draft)
{
	if (draft->temporary[0])
		unlink(draft->temporary);
	fd_close(&draft->fd);
	fd_close(&draft->old_fd);
}

bool file_same(int a, int b)
{
	struct stat first, second;

	return !fstat(a, &first) && !fstat(b, &second) && first.st_dev == second.st_dev &&
	       first.st_ino == second.st_ino;
}
