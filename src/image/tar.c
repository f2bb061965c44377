#include "image/tar.h"

#include <archive_entry.h>
#include <string.h>

#include "base/clock.h"
#include "image/attributes.h"
#include "image/erofs_format.h"

#define INDEX_READ_BYTES (4 * KIB)

/* A path without ".", ".." and spare slashes, cut before its last name. That is empty for the root. */
struct split_path {
	char folder[PATH_MAX + 1];
	const char *name;
};

/* As for container engines, ".." stops at the root. */
static int split(const char *path, struct split_path *out, struct vmm_error *error)
{
	char *start = out->folder, *end = start;

	if (strlen(path) >= PATH_MAX)
		return error_set(error, ENAMETOOLONG, "a path is longer than %d bytes", PATH_MAX - 1);
	while (*path) {
		size_t length = strcspn(path, "/");

		if (length == 2 && path[0] == '.' && path[1] == '.') {
			end = memrchr(start, '/', (size_t)(end - start)) ?: start;
		} else if (length && !(length == 1 && path[0] == '.')) {
			*end++ = '/';
			end = mempcpy(end, path, length);
		}
		path += length + (path[length] == '/');
	}
	*end = '\0';
	out->name = "";
	end = strrchr(start, '/');
	if (end) {
		*end = '\0';
		out->name = end + 1;
	}
	return 0;
}

static int refuse(struct archive *archive, struct vmm_error *error)
{
	return error_set(error, EINVAL, "cannot unpack it: %s", archive_error_string(archive) ?: "it is cut short");
}

static int read_attributes(struct pool *pool, struct archive_entry *header, struct metadata *metadata,
			   struct vmm_error *error)
{
	size_t count = (size_t)archive_entry_xattr_reset(header);
	AUTO_FREE struct attribute *attributes = NULL;

	if (!count)
		return 0;
	attributes = calloc(count, sizeof(*attributes));
	if (!attributes)
		return error_no_memory(error);
	for (struct attribute *next = attributes; next < attributes + count; next++)
		archive_entry_xattr_next(header, &next->name, &next->value, &next->size);
	return attributes_set(pool, metadata, attributes, count, error);
}

static int read_metadata(struct pool *pool, struct archive_entry *header, struct metadata *metadata,
			 struct vmm_error *error)
{
	uint64_t uid = (uint64_t)archive_entry_uid(header), gid = (uint64_t)archive_entry_gid(header);

	if (uid >= UINT32_MAX || gid >= UINT32_MAX)
		return error_set(error, EINVAL, "its owner or group is out of range");
	metadata->uid = (uint32_t)uid;
	metadata->gid = (uint32_t)gid;
	metadata->seconds = archive_entry_mtime(header);
	metadata->nanoseconds = (uint32_t)((uint64_t)archive_entry_mtime_nsec(header) % NS_PER_S);
	return read_attributes(pool, header, metadata, error);
}

static int copy_data(const struct tar_target *target, struct archive *archive, struct inode *file,
		     struct vmm_error *error)
{
	int result = blocks_take(target->blocks, file, error);

	while (!result) {
		const void *data;
		la_int64_t offset;
		size_t size;
		int status = archive_read_data_block(archive, &data, &size, &offset);

		if (status == ARCHIVE_EOF)
			break;
		if (status != ARCHIVE_OK)
			return refuse(archive, error);
		if (!range_fits((uint64_t)offset, size, file->size))
			return error_set(error, EINVAL, "its data lies beyond its size");
		result = blocks_write(target->blocks, data, size, file->offset + (uint64_t)offset, error);
	}
	return result;
}

static int read_file(const struct tar_target *target, struct archive *archive, struct archive_entry *header,
		     struct inode *file, struct vmm_error *error)
{
	file->size = (uint64_t)archive_entry_size(header);
	if (target->blocks)
		return copy_data(target, archive, file, error);
	file->offset = (uint64_t)archive_filter_bytes(archive, 0);
	if (archive_entry_sparse_count(header) || file->size > target->pool->limits.size)
		return error_set(error, EINVAL, "it cannot be read in place");
	return 0;
}

static int read_link(struct pool *pool, const char *target, struct inode *link, struct vmm_error *error)
{
	if (!target || !*target || strlen(target) >= PATH_MAX)
		return error_set(error, EINVAL, "a link's target is empty, or longer than %d bytes", PATH_MAX - 1);
	link->metadata.mode = S_IFLNK | ACCESSPERMS;
	link->size = strlen(target);
	link->target = pool_string(pool, target, error);
	return link->target ? 0 : -ENOMEM;
}

static int read_inode(const struct tar_target *target, struct archive *archive, struct archive_entry *header,
		      struct inode **made, struct vmm_error *error)
{
	uint32_t type = archive_entry_filetype(header);
	struct inode *inode = pool_inode(target->pool, type | (archive_entry_perm(header) & ALLPERMS), error);
	int result = inode ? read_metadata(target->pool, header, &inode->metadata, error) : -ENOMEM;

	if (result < 0)
		return result;
	*made = inode;
	switch (type) {
	case S_IFREG:
		return read_file(target, archive, header, inode, error);
	case S_IFLNK:
		return read_link(target->pool, archive_entry_symlink(header), inode, error);
	case S_IFCHR:
	case S_IFBLK:
		inode->device = erofs_device((uint32_t)archive_entry_rdevmajor(header),
					     (uint32_t)archive_entry_rdevminor(header));
		return 0;
	case S_IFDIR:
	case S_IFIFO:
		return 0;
	default:
		return error_set(error, EINVAL, "it is of no known type");
	}
}

static struct inode *find_unfollowed(struct inode *root, const struct split_path *path)
{
	const struct inode *folder = root ? tree_find(root, root, path->folder) : NULL;

	return is_directory(folder) ? tree_get(folder, path->name) : NULL;
}

static int find_linked(const struct tar_target *target, const char *name, struct inode **found, struct vmm_error *error)
{
	struct split_path path;
	int result = split(name, &path, error);

	if (result < 0)
		return result;
	*found = find_unfollowed(target->root, &path) ?: find_unfollowed(target->lower, &path);
	if (!*found || is_directory(*found))
		return error_set(error, EINVAL, "it is a hard link to \"%.100s\", which is no file of the image", name);
	return 0;
}

static int set_root(struct inode *root, const struct inode *inode, struct vmm_error *error)
{
	if (!is_directory(inode))
		return error_set(error, EINVAL, "the root must be a directory");
	root->metadata = inode->metadata;
	root->implied = false;
	return 0;
}

static int read_entry(const struct tar_target *target, struct archive *archive, struct archive_entry *header,
		      const char *name, struct vmm_error *error)
{
	const char *linked = archive_entry_hardlink(header);
	struct inode *inode = NULL, *folder;
	struct split_path path;
	int result = split(name, &path, error);

	if (result < 0)
		return result;
	result = linked ? find_linked(target, linked, &inode, error)
			: read_inode(target, archive, header, &inode, error);
	if (result < 0)
		return result;
	if (!*path.name) {
		target->pool->entries++;
		return set_root(target->root, inode, error);
	}
	result = tree_make_directories(target->pool, target->root, path.folder, &folder, error);
	return result ?: tree_add(target->pool, folder, path.name, inode, error);
}

static int read_entries(const struct tar_target *target, struct archive *archive, struct vmm_error *error)
{
	for (;;) {
		struct archive_entry *header;
		int status = archive_read_next_header(archive, &header);
		const char *name;
		int result;

		if (status == ARCHIVE_EOF)
			return 0;

		/* We stay in the C locale. There libarchive warns of a name that is not ASCII, and keeps its bytes. */
		if (status != ARCHIVE_OK && !(status == ARCHIVE_WARN && archive_errno(archive) == EILSEQ))
			return refuse(archive, error);
		name = archive_entry_pathname(header) ?: "";
		result = read_entry(target, archive, header, name, error);
		if (result < 0)
			return error_prefix(error, result, "\"%.100s\"", name);
	}
}

static int parse(const struct tar_target *target, struct stream *stream, struct vmm_error *error)
{
	struct archive *archive = archive_read_new();
	int result;

	if (!archive)
		return error_no_memory(error);
	archive_read_support_format_tar(archive);
	archive_read_support_format_empty(archive);
	if (archive_read_open(archive, stream, NULL, stream_read, NULL) == ARCHIVE_OK)
		result = read_entries(target, archive, error);
	else
		result = refuse(archive, error);
	archive_read_free(archive);
	return result;
}

int tar_read(const struct tar_target *target, const struct stream_source *source, struct stream_totals *totals,
	     struct vmm_error *error)
{
	struct stream *stream = stream_open(source, totals, error);
	struct vmm_error parser_error;

	if (!stream)
		return error_no_memory(error);
	return stream_finish(stream, parse(target, stream, &parser_error), &parser_error);
}

bool tar_index(struct pool *pool, struct inode *root, int fd)
{
	struct tar_target target = { .pool = pool, .root = root };
	struct archive *archive = archive_read_new();
	bool indexed;

	if (!archive)
		return false;
	archive_read_support_format_tar(archive);
	indexed = archive_read_open_fd(archive, fd, INDEX_READ_BYTES) == ARCHIVE_OK &&
		  !read_entries(&target, archive, NULL);
	archive_read_free(archive);
	return indexed;
}
