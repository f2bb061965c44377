#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/tree.h"
#include "base/fd.h"

struct sender {
	struct channel *channel;
	struct vmm_error *error;
	const struct tree_filter *filter;
	struct tree_path path; /* of the entry at hand */
	size_t depth;
	DIR *folders[TREE_MAX_DEPTH];
	size_t path_lengths[TREE_MAX_DEPTH];
	char buffer[64 * KIB];
};

static int cannot_read(const struct sender *sender)
{
	return error_errno(sender->error, "cannot read \"%s\"", sender->path.text);
}

/* Other processes go on changing the tree. What has vanished since the listing is no longer a part of it. */
static int skip_if_gone(const struct sender *sender)
{
	bool has_changed_kind = errno == ELOOP || errno == EINVAL; /* a file has become a link, or a link a file */

	return sender->depth && (errno == ENOENT || errno == ESTALE || has_changed_kind) ? 0 : cannot_read(sender);
}

static int send_entry(struct sender *sender, enum frame_type type, const struct stat *status, const char *name,
		      const char *target)
{
	struct tree_entry entry = { status->st_mtim.tv_sec, (uint64_t)status->st_mtim.tv_nsec };
	char *end = mempcpy(sender->buffer, &entry, sizeof(entry));

	/* The receiver has its own name for the top. */
	end = stpcpy(end, sender->depth ? name : "top") + 1;
	if (target)
		end = stpcpy(end, target) + 1;
	return channel_send(sender->channel, type, status->st_mode & ACCESSPERMS, sender->buffer,
			    (size_t)(end - sender->buffer));
}

static int send_link(struct sender *sender, int parent, const char *name, const struct stat *status)
{
	char target[PATH_MAX];
	ssize_t length = readlinkat(parent, name, target, sizeof(target) - 1);

	if (length < 0)
		return skip_if_gone(sender);
	target[length] = '\0';
	return send_entry(sender, FRAME_LINK, status, name, target);
}

/* Sends the hole at *offset if there is one, and finds the end of the data after it: all ones if none follows. */
static int skip_hole(struct sender *sender, int fd, uint64_t *offset, uint64_t *data_end)
{
	off_t data = lseek(fd, (off_t)*offset, SEEK_DATA);
	uint64_t length;

	if (data < 0 && errno == ENXIO)
		data = lseek(fd, 0, SEEK_END);
	if (data < 0)
		return cannot_read(sender);
	length = (uint64_t)data - min_u64(*offset, (uint64_t)data);
	*offset += length;
	*data_end = (uint64_t)lseek(fd, data, SEEK_HOLE);
	return length ? channel_send(sender->channel, FRAME_HOLE, 0, &length, sizeof(length)) : 0;
}

static int send_file(struct sender *sender, int fd, const char *name, const struct stat *status)
{
	/* Files in /sys have a size and no blocks too, but are no more than a page. */
	bool is_sparse = (uint64_t)status->st_size > max_u64((uint64_t)status->st_blocks * 512, PAGE_BYTES);
	uint64_t offset = 0, data_end = is_sparse && (sender->channel->features & FEATURE_HOLES) ? 0 : UINT64_MAX;
	int result = send_entry(sender, FRAME_FILE, status, name, NULL);

	while (!result) {
		ssize_t count;

		if (offset >= data_end && (result = skip_hole(sender, fd, &offset, &data_end)) < 0)
			break;
		count = pread(fd, sender->buffer, min_u64(sizeof(sender->buffer), data_end - offset), (off_t)offset);
		if (count <= 0)
			return count ? cannot_read(sender) : channel_send(sender->channel, FRAME_END, 0, NULL, 0);
		offset += (uint64_t)count;
		result = channel_send(sender->channel, FRAME_CONTENTS, 0, sender->buffer, (size_t)count);
	}
	return result;
}

static int enter_folder(struct sender *sender, int *fd, const char *name, const struct stat *status)
{
	int result;

	if (sender->depth == TREE_MAX_DEPTH)
		return error_set(sender->error, ELOOP, "directories are nested more than %d deep in \"%s\"",
				 TREE_MAX_DEPTH, sender->path.text);
	result = send_entry(sender, FRAME_DIRECTORY, status, name, NULL);
	if (result < 0)
		return result;
	sender->folders[sender->depth] = fdopendir(*fd);
	if (!sender->folders[sender->depth])
		return cannot_read(sender);
	*fd = -1;
	sender->path_lengths[sender->depth++] = sender->path.length;
	return 0;
}

static bool is_special(const struct stat *status)
{
	return !S_ISREG(status->st_mode) && !S_ISDIR(status->st_mode);
}

static int visit(struct sender *sender, int parent, const char *name, bool follow)
{
	AUTO_CLOSE int fd = -1;
	struct stat status;

	if (fstatat(parent, name, &status, follow ? 0 : AT_SYMLINK_NOFOLLOW) < 0)
		return skip_if_gone(sender);
	if (sender->depth && tree_spares(sender->filter, &sender->path, parent, name, &status))
		return 0;
	if (S_ISLNK(status.st_mode))
		return send_link(sender, parent, name, &status);
	if (is_special(&status) && !sender->depth)
		return error_set(sender->error, EINVAL, "\"%s\" is neither a file nor a directory", sender->path.text);
	if (is_special(&status))
		return 0;
	fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | (follow ? 0 : O_NOFOLLOW));
	if (fd < 0 || fstat(fd, &status) < 0)
		return skip_if_gone(sender);
	if (S_ISDIR(status.st_mode))
		return enter_folder(sender, &fd, name, &status);
	return is_special(&status) ? 0 : send_file(sender, fd, name, &status);
}

/* Sends the next entry of the innermost directory, or its end. */
static int step(struct sender *sender)
{
	DIR *folder = sender->folders[sender->depth - 1];
	size_t length = sender->path_lengths[sender->depth - 1];
	const struct dirent *entry;

	tree_path_set(&sender->path, length, NULL);
	errno = 0;
	entry = readdir(folder);
	if (!entry && errno)
		return cannot_read(sender);
	if (!entry) {
		closedir(sender->folders[--sender->depth]);
		return channel_send(sender->channel, FRAME_END, 0, NULL, 0);
	}
	if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
		return 0;
	tree_path_set(&sender->path, length, entry->d_name);
	if (tree_excludes(sender->filter, &sender->path))
		return 0;
	return visit(sender, dirfd(folder), entry->d_name, false);
}

int tree_send(struct channel *channel, const struct place *place, const struct tree_filter *filter,
	      struct vmm_error *error)
{
	AUTO_FREE struct sender *sender = calloc(1, sizeof(*sender));
	int result;

	if (!sender)
		return error_no_memory(error);
	sender->channel = channel;
	sender->error = error;
	sender->filter = filter;
	tree_path_init(&sender->path, place->path);
	result = visit(sender, place->parent, place->name, place->follow);
	while (!result && sender->depth)
		result = step(sender);
	while (sender->depth)
		closedir(sender->folders[--sender->depth]);
	return result;
}
