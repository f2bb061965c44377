#include "image/directory.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/file.h"
#include "image/attributes.h"
#include "image/erofs_format.h"

struct reader {
	struct pool *pool;
	struct blocks *blocks;
	const struct directory_source *source;
	struct stat images[2];
	void *linked;        /* a search tree of struct linked_file */
	char path[PATH_MAX]; /* of the entry at hand, for messages */
	char attribute_names[XATTR_LIST_MAX];
	uint8_t attribute_values[IMAGE_MOST_ATTRIBUTES + XATTR_SIZE_MAX];
};

struct linked_file {
	dev_t device;
	ino_t number;
	struct inode *inode;
};

static int compare_linked(const void *a, const void *b)
{
	return memcmp(a, b, offsetof(struct linked_file, inode));
}

static int read_attributes(struct reader *reader, int fd, struct metadata *metadata, struct vmm_error *error)
{
	ssize_t length = flistxattr(fd, reader->attribute_names, sizeof(reader->attribute_names));
	AUTO_FREE struct attribute *attributes = NULL;
	size_t count = 0, used = 0;

	if (length <= 0)
		return length < 0 && errno != ENOTSUP ? error_errno(error, "cannot list its attributes") : 0;
	attributes = calloc((size_t)length, sizeof(*attributes));
	if (!attributes)
		return error_no_memory(error);
	for (const char *name = reader->attribute_names; name < reader->attribute_names + length;
	     name += strlen(name) + 1) {
		uint8_t *value = reader->attribute_values + used;
		ssize_t size = fgetxattr(fd, name, value, XATTR_SIZE_MAX);

		if (size < 0)
			return error_errno(error, "cannot read its attribute \"%s\"", name);
		attributes[count++] = (struct attribute){ name, value, (size_t)size };
		used += (size_t)size;
		if (used > IMAGE_MOST_ATTRIBUTES)
			break; /* for attributes_set to refuse */
	}
	return attributes_set(reader->pool, metadata, attributes, count, error);
}

static void set_metadata(const struct reader *reader, struct metadata *metadata, const struct stat *status)
{
	bool owned = status->st_uid == reader->source->user;
	bool own_group = status->st_gid == reader->source->group || (owned && reader->source->user);

	metadata->mode = status->st_mode;
	metadata->uid = owned ? 0 : status->st_uid;
	metadata->gid = own_group ? 0 : status->st_gid;
	metadata->seconds = status->st_mtim.tv_sec;
	metadata->nanoseconds = (uint32_t)status->st_mtim.tv_nsec;
}

static int read_file(struct reader *reader, int fd, struct inode *file, struct vmm_error *error)
{
	struct stat after;
	int result = blocks_take(reader->blocks, file, error);

	if (result < 0)
		return result;
	result = file_overlay((struct file_range){ fd, 0, file->size }, reader->blocks->fd, file->offset);
	if (result < 0)
		return error_set(error, -result, "cannot copy it: %s", error_text(-result));
	if (fstat(fd, &after) < 0 || !S_ISREG(after.st_mode) || (uint64_t)after.st_size < file->size)
		return error_set(error, EAGAIN, "it changed while it was read");
	return 0;
}

static int read_link(struct reader *reader, int folder, const char *name, struct inode *link, struct vmm_error *error)
{
	char target[PATH_MAX];
	ssize_t length = readlinkat(folder, name, target, sizeof(target) - 1);

	if (length <= 0)
		return error_errno(error, "cannot read the link");
	target[length] = '\0';
	link->size = (uint64_t)length;
	link->target = pool_string(reader->pool, target, error);
	return link->target ? 0 : -ENOMEM;
}

static int read_entries(struct reader *reader, int fd, struct inode *directory, struct vmm_error *error);

/* Kept out of read_entry, whose frame is on the stack once for each level. */
static __attribute__((noinline)) int read_special(struct reader *reader, int folder, const char *name,
						  const struct stat *status, struct inode *inode,
						  struct vmm_error *error)
{
	if (S_ISCHR(status->st_mode) || S_ISBLK(status->st_mode))
		inode->device = erofs_device(major(status->st_rdev), minor(status->st_rdev));
	return S_ISLNK(status->st_mode) ? read_link(reader, folder, name, inode, error) : 0;
}

static int read_inode(struct reader *reader, int folder, const char *name, const struct stat *status,
		      struct inode *inode, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	int result;

	if (reader->source->only_own &&
	    (status->st_uid != reader->source->user || status->st_gid != reader->source->group))
		return error_set(error, EPERM, "it is somebody else's");
	set_metadata(reader, &inode->metadata, status);
	if (!S_ISREG(status->st_mode) && !S_ISDIR(status->st_mode))
		return read_special(reader, folder, name, status, inode, error);
	fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (fd < 0)
		return error_errno(error, "cannot open it");
	result = read_attributes(reader, fd, &inode->metadata, error);
	if (result < 0)
		return result;
	if (S_ISDIR(status->st_mode))
		return read_entries(reader, fd, inode, error);
	inode->size = (uint64_t)status->st_size;
	return read_file(reader, fd, inode, error);
}

/* Returns where the inode of a file with several names is kept, or NULL if memory is short. */
static struct linked_file *find_linked(struct reader *reader, const struct stat *status)
{
	struct linked_file *new = calloc(1, sizeof(*new)), **found = NULL;

	if (new) {
		*new = (struct linked_file){ status->st_dev, status->st_ino, NULL };
		found = tsearch(new, &reader->linked, compare_linked);
	}
	if (!found || *found != new)
		free(new);
	return found ? *found : NULL;
}

static bool is_our_image(const struct reader *reader, const struct stat *status)
{
	for (size_t i = 0; i < ARRAY_SIZE(reader->images); i++)
		if (file_same_inode(status, &reader->images[i]))
			return true;
	return false;
}

static int read_entry(struct reader *reader, int folder, struct inode *directory, const char *name,
		      struct vmm_error *error)
{
	struct linked_file alone = { 0 }, *file = &alone;
	struct stat status;

	if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
		return error_errno(error, "cannot examine it");
	if (is_our_image(reader, &status))
		return 0;
	if (status.st_nlink > 1 && !S_ISDIR(status.st_mode))
		file = find_linked(reader, &status);
	if (!file)
		return error_no_memory(error);
	if (!file->inode) {
		int result;

		file->inode = pool_inode(reader->pool, status.st_mode, error);
		result = file->inode ? read_inode(reader, folder, name, &status, file->inode, error) : -ENOMEM;
		if (result < 0)
			return result;
	}
	return tree_add(reader->pool, directory, name, file->inode, error);
}

static int read_named(struct reader *reader, int folder, struct inode *directory, const char *name,
		      struct vmm_error *error)
{
	size_t length = strlen(reader->path), room = sizeof(reader->path) - length;
	int result;

	if ((size_t)snprintf(reader->path + length, room, "%s%s", length ? "/" : "", name) >= room)
		return error_set(error, ENAMETOOLONG, "a path is longer than %d bytes", PATH_MAX - 1);
	result = read_entry(reader, folder, directory, name, error);
	if (!result)
		reader->path[length] = '\0';
	return result;
}

static int is_no_dot(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

static int compare_names(const struct dirent **a, const struct dirent **b)
{
	return strcmp((*a)->d_name, (*b)->d_name);
}

/* In sorted order, so that the image does not depend on the host's file system. */
static int read_entries(struct reader *reader, int fd, struct inode *directory, struct vmm_error *error)
{
	AUTO_FREE struct dirent **names = NULL;
	int count = scandirat(fd, ".", &names, is_no_dot, compare_names);
	int result = count < 0 ? error_errno(error, "cannot list it") : 0;

	for (int i = 0; i < count; i++) {
		result = result ?: read_named(reader, fd, directory, names[i]->d_name, error);
		free(names[i]);
	}
	return result;
}

int directory_read(struct pool *pool, struct blocks *blocks, struct inode *root, const struct directory_source *source,
		   struct vmm_error *error)
{
	AUTO_FREE struct reader *reader = calloc(1, sizeof(*reader));
	struct stat status;
	int result;

	if (!reader)
		return error_no_memory(error);
	reader->pool = pool;
	reader->blocks = blocks;
	reader->source = source;
	if (fstat(source->fd, &status) < 0 || fstat(blocks->fd, &reader->images[0]) < 0 ||
	    (source->old_image >= 0 && fstat(source->old_image, &reader->images[1]) < 0))
		return error_errno(error, "cannot examine it");
	result = read_inode(reader, source->fd, ".", &status, root, error);
	tdestroy(reader->linked, free);
	return *reader->path ? error_prefix(error, result, "\"%.100s\"", reader->path) : result;
}
