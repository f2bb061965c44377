#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/fd.h"

struct sender {
	struct channel *channel;
	struct vmm_error *error;
	char path[PATH_MAX]; /* of the entry at hand, for messages */
	size_t depth;
	DIR *folders[TREE_MAX_DEPTH];
	size_t path_lengths[TREE_MAX_DEPTH];
	char buffer[64 * KIB];
};

static int cannot_read(const struct sender *sender)
{
	return error_errno(sender->error, "cannot read \"%s\"", sender->path);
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
		return cannot_read(sender);
	target[length] = '\0';
	return send_entry(sender, FRAME_LINK, status, name, target);
}

static int send_file(struct sender *sender, int fd, const char *name, const struct stat *status)
{
	int result = send_entry(sender, FRAME_FILE, status, name, NULL);
	ssize_t count;

	while (!result && (count = read(fd, sender->buffer, sizeof(sender->buffer)))) {
		if (count < 0)
			return cannot_read(sender);
		result = channel_send(sender->channel, FRAME_CONTENTS, 0, sender->buffer, (size_t)count);
	}
	return result ?: channel_send(sender->channel, FRAME_END, 0, NULL, 0);
}

static int enter_folder(struct sender *sender, int *fd, const char *name, const struct stat *status)
{
	int result;

	if (sender->depth == TREE_MAX_DEPTH)
		return error_set(sender->error, ELOOP, "directories are nested more than %d deep in \"%s\"",
				 TREE_MAX_DEPTH, sender->path);
	result = send_entry(sender, FRAME_DIRECTORY, status, name, NULL);
	if (result < 0)
		return result;
	sender->folders[sender->depth] = fdopendir(*fd);
	if (!sender->folders[sender->depth])
		return cannot_read(sender);
	*fd = -1;
	sender->path_lengths[sender->depth++] = strlen(sender->path);
	return 0;
}

static int visit(struct sender *sender, int parent, const char *name, bool follow)
{
	AUTO_CLOSE int fd = -1;
	struct stat status;

	if (fstatat(parent, name, &status, follow ? 0 : AT_SYMLINK_NOFOLLOW) < 0)
		return cannot_read(sender);
	if (S_ISLNK(status.st_mode))
		return send_link(sender, parent, name, &status);
	if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))
		return sender->depth ? 0
				     : error_set(sender->error, EINVAL, "\"%s\" is neither a file nor a directory",
						 sender->path);
	fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | (follow ? 0 : O_NOFOLLOW));
	if (fd < 0)
		return cannot_read(sender);
	return S_ISDIR(status.st_mode) ? enter_folder(sender, &fd, name, &status)
				       : send_file(sender, fd, name, &status);
}

/* Sends the next entry of the innermost directory, or its end. */
static int step(struct sender *sender)
{
	DIR *folder = sender->folders[sender->depth - 1];
	size_t length = sender->path_lengths[sender->depth - 1];
	const struct dirent *entry;

	sender->path[length] = '\0';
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
	snprintf(sender->path + length, sizeof(sender->path) - length, "/%s", entry->d_name);
	return visit(sender, dirfd(folder), entry->d_name, false);
}

int tree_send(struct channel *channel, const struct place *place, struct vmm_error *error)
{
	AUTO_FREE struct sender *sender = calloc(1, sizeof(*sender));
	int result;

	if (!sender)
		return error_no_memory(error);
	sender->channel = channel;
	sender->error = error;
	snprintf(sender->path, sizeof(sender->path), "%s", place->path);
	result = visit(sender, place->parent, place->name, place->follow);
	while (!result && sender->depth)
		result = step(sender);
	while (sender->depth)
		closedir(sender->folders[--sender->depth]);
	return result;
}
