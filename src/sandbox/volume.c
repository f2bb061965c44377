#include "sandbox/volume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/place.h"
#include "sandbox/ext4.h"

#define DEFAULT_MIB (16 * KIB)

/* The image gets its name only once it is whole, and never takes the name from a file that has appeared meanwhile. */
static int create(const char *path, uint64_t size, const struct place *place, struct vmm_error *error)
{
	AUTO_CLOSE int folder = openat(place->parent, ".", O_RDONLY | O_CLOEXEC);
	AUTO_CLOSE int fd = -1;
	char name[PLACE_PASSING_BYTES];
	int result;

	place_passing_name(name);
	if (folder >= 0)
		fd = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return error_errno(error, "cannot make \"%s\"", path);
	result = ext4_format(fd, size, EXT4_VOLUME);
	if (!result && (fsync(fd) < 0 || (linkat(folder, name, folder, place->name, 0) < 0 && errno != EEXIST)))
		result = -error_number();
	unlinkat(folder, name, 0);
	if (!result && fsync(folder) < 0)
		result = -error_number();
	return result < 0 ? error_set(error, -result, "cannot make \"%s\": %s", path, error_text(-result)) : 0;
}

static int lock(const struct vmm_mount *volume, int fd, struct vmm_error *error)
{
	if (!flock(fd, (volume->read_only ? LOCK_SH : LOCK_EX) | LOCK_NB))
		return 0;
	if (errno != EWOULDBLOCK)
		return error_errno(error, "cannot lock \"%s\"", volume->host_path);
	return error_set(error, EBUSY, "\"%s\" is in use; a volume can have one writer, or any number of readers",
			 volume->host_path);
}

static int check(const struct vmm_mount *volume, int fd, struct vmm_error *error)
{
	const char *path = volume->host_path;
	struct ext4_summary summary;
	uint64_t size = 0;

	if (fd_size(fd, &size) < 0 || !ext4_examine(fd, &summary))
		return error_set(
			error, EINVAL,
			"\"%s\" is not an ext4 image, and was left as it is; name a missing file for a new volume",
			path);
	if (size < summary.bytes)
		return error_set(error, EINVAL, "\"%s\" has been cut short: it has %lu bytes of its filesystem's %lu",
				 path, size, summary.bytes);
	if (!volume->read_only && !summary.has_journal)
		return error_set(error, EINVAL,
				 "\"%s\" has no journal, so a crash could ruin it; mount it read-only, or add one with "
				 "`tune2fs -O has_journal`",
				 path);
	if (volume->read_only && summary.needs_recovery)
		return error_set(
			error, EINVAL,
			"\"%s\" was not unmounted cleanly; mount it for writing once, which replays its journal", path);
	return 0;
}

static int open_twice(const struct vmm_mount *volume, const struct place *place, struct volume *opened,
		      struct vmm_error *error)
{
	const char *path = volume->host_path;
	int flags = (volume->read_only ? O_RDONLY : O_RDWR) | place_no_follow(place);

	opened->lock = fd_open_file_at(place->parent, place->name, path, flags, error);
	if (opened->lock < 0)
		return opened->lock;
	opened->data = fd_open_file_at(place->parent, place->name, path, flags, error);
	if (opened->data < 0)
		return opened->data;
	if (!file_same(opened->lock, opened->data))
		return error_set(error, ESTALE, "\"%s\" was replaced while it was being opened", path);
	return 0;
}

int volume_open(const struct vmm_mount *volume, bool may_make, struct volume *opened, struct vmm_error *error)
{
	struct place place;
	int result = place_open_guarded(&place, volume->host_path, error);
	AUTO_CLOSE int parent = place.parent;
	struct stat status;

	*opened = (struct volume){ -1, -1 };
	if (result == -ENOENT && !volume->read_only)
		return error_set(error, ENOENT, "cannot make \"%s\": %s", volume->host_path, error_text(ENOENT));
	if (result < 0)
		return result;
	if (!volume->read_only && fstatat(parent, place.name, &status, AT_SYMLINK_NOFOLLOW) < 0 && errno == ENOENT) {
		uint64_t size = (volume->size_mib ? volume->size_mib : DEFAULT_MIB) * MIB;

		result = file_check_size_limit(size, "a new volume", error);
		if (result < 0 || !may_make)
			return result;
		result = create(volume->host_path, size, &place, error);
	}
	if (!result)
		result = open_twice(volume, &place, opened, error);
	if (!result)
		result = lock(volume, opened->lock, error);
	return result < 0 ? result : check(volume, opened->lock, error);
}

void volume_close(struct volume *opened)
{
	fd_close(&opened->data);
	fd_close(&opened->lock);
}

bool volume_is(const struct volume *opened, const struct stat *file)
{
	struct stat own;

	return opened->lock >= 0 && !fstat(opened->lock, &own) && file_same_inode(&own, file);
}
