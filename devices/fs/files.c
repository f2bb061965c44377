/*
 * Open files. A guest may open more than the VMM has descriptors for, so the one that was used least recently is
 * closed to make room, and is opened again by name when it is needed. A file that could not be opened again, because
 * it has lost its name or its permissions, keeps its descriptor.
 */
#include <fcntl.h>
#include <unistd.h>

#include "devices/fs/server.h"

int fs_access_flags(enum fs_access access)
{
	if (access == FS_READ_WRITE)
		return O_RDWR;
	return access == FS_READ ? O_RDONLY : O_WRONLY;
}

static struct fs_file *find_file(const struct fs_node *node, uint64_t handle)
{
	return handle >= FS_READ && handle <= FS_READ_WRITE ? node->files[handle - 1] : NULL;
}

static void drop_descriptor(struct fs_server *server, struct fs_file *file)
{
	if (file->fd < 0)
		return;
	if (close(fd_take(&file->fd)) < 0)
		file->lost_write = errno;
	TAILQ_REMOVE(&server->open_files, file, recent);
	server->descriptor_count--;
}

static void mark_used(struct fs_server *server, struct fs_file *file)
{
	TAILQ_REMOVE(&server->open_files, file, recent);
	TAILQ_INSERT_TAIL(&server->open_files, file, recent);
}

static bool can_reopen(const struct fs_server *server, const struct fs_file *file)
{
	uint32_t needed = (file->access & FS_READ ? S_IRUSR : 0) | (file->access & FS_WRITE ? S_IWUSR : 0);
	struct statx status;

	if (file->node->removed || fs_stat(file->fd, "", &status) < 0 || !status.stx_nlink)
		return false;
	return server->privileged || (status.stx_mode & needed) == needed;
}

static bool make_room(struct fs_server *server)
{
	for (uint32_t tries = server->descriptor_count; tries; tries--) {
		struct fs_file *oldest = TAILQ_FIRST(&server->open_files);

		if (server->descriptor_count < server->max_descriptors)
			break;
		if (!oldest->users && can_reopen(server, oldest))
			drop_descriptor(server, oldest);
		else
			mark_used(server, oldest);
	}
	return server->descriptor_count < server->max_descriptors;
}

/* Takes *fd if the file needs it. */
static int give_descriptor(struct fs_server *server, struct fs_file *file, int *fd)
{
	if (file->fd >= 0)
		return 0;
	if (!make_room(server))
		return -ENFILE;
	file->fd = fd_take(fd);
	TAILQ_INSERT_TAIL(&server->open_files, file, recent);
	server->descriptor_count++;
	return 0;
}

static void free_if_unused(struct fs_server *server, struct fs_file *file)
{
	if (file->opens || file->users)
		return;
	drop_descriptor(server, file);
	file->node->files[file->access - 1] = NULL;
	fs_node_release(server, file->node);
	free(file);
}

static int count_open(struct fs_server *server, struct fs_node *node, enum fs_access access, int *fd)
{
	struct fs_file *file = find_file(node, access);
	int result;

	if (!file) {
		file = malloc(sizeof(*file));
		if (!file)
			return -ENOMEM;
		*file = (struct fs_file){ .node = node, .access = access, .fd = -1 };
		node->files[access - 1] = file;
		fs_node_hold(server, node);
	}
	result = give_descriptor(server, file, fd);
	file->opens += !result;
	free_if_unused(server, file);
	return result;
}

int fs_file_open(struct fs_server *server, struct fs_node *node, enum fs_access access, int fd)
{
	int result;

	pthread_mutex_lock(&server->lock);
	result = count_open(server, node, access, &fd);
	pthread_mutex_unlock(&server->lock);
	fd_close(&fd);
	return result;
}

int fs_file_close(struct fs_server *server, struct fs_node *node, uint64_t handle)
{
	struct fs_file *file;
	int result = -EBADF;

	pthread_mutex_lock(&server->lock);
	file = find_file(node, handle);
	if (file && file->opens) {
		file->opens--;
		free_if_unused(server, file);
		result = 0;
	}
	pthread_mutex_unlock(&server->lock);
	return result;
}

int fs_file_flush(struct fs_server *server, struct fs_node *node, uint64_t handle)
{
	struct fs_file *file;
	int copy = -1, result = 0;

	pthread_mutex_lock(&server->lock);
	file = handle == FS_READ ? NULL : find_file(node, handle);
	if (file && file->lost_write) {
		result = -file->lost_write;
		file->lost_write = 0;
	} else if (file && file->fd >= 0) {
		copy = fd_duplicate(file->fd, NULL);
		result = copy < 0 ? copy : 0;
	}
	pthread_mutex_unlock(&server->lock);
	return copy >= 0 && close(copy) < 0 ? -error_number() : result;
}

void fs_files_close_all(struct fs_server *server, struct fs_node *node)
{
	for (size_t i = 0; i < ARRAY_SIZE(node->files); i++) {
		if (!node->files[i])
			continue;
		node->files[i]->opens = 0;
		free_if_unused(server, node->files[i]);
	}
}

static int reopen(struct fs_server *server, struct fs_file *file)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_open_node(server, file->node, fs_access_flags(file->access), &status);
	int result;

	if (fd < 0)
		return fd;
	pthread_mutex_lock(&server->lock);
	result = give_descriptor(server, file, &fd);
	pthread_mutex_unlock(&server->lock);
	return result;
}

int fs_file_get(struct fs_server *server, struct fs_node *node, uint64_t handle, struct fs_file **found)
{
	struct fs_file *file;
	bool is_open;
	int result;

	pthread_mutex_lock(&server->lock);
	file = find_file(node, handle);
	is_open = file && file->fd >= 0;
	if (file)
		file->users++;
	if (is_open)
		mark_used(server, file);
	pthread_mutex_unlock(&server->lock);
	if (!file)
		return -EBADF;

	result = is_open ? 0 : reopen(server, file);
	if (result < 0)
		fs_file_put(server, file);
	else
		*found = file;
	return result;
}

void fs_file_put(struct fs_server *server, struct fs_file *file)
{
	if (!file)
		return;
	pthread_mutex_lock(&server->lock);
	file->users--;
	free_if_unused(server, file);
	pthread_mutex_unlock(&server->lock);
}

int fs_file_borrow(struct fs_server *server, const struct fs_node *node, bool writable)
{
	int fd = -EBADF;

	pthread_mutex_lock(&server->lock);
	for (uint64_t access = writable ? FS_WRITE : FS_READ; access <= FS_READ_WRITE && fd < 0; access++) {
		const struct fs_file *file = find_file(node, access);

		if (file && file->fd >= 0)
			fd = fd_duplicate(file->fd, NULL);
	}
	pthread_mutex_unlock(&server->lock);
	return fd;
}

int fs_files_secure(struct fs_server *server, struct fs_node *node)
{
	struct fs_file *files[FS_READ_WRITE] = { NULL };
	int result = 0;

	if (node->identity.type != S_IFREG)
		return 0;
	/* Each is kept in use until the end, or the next might take its descriptor. */
	for (size_t i = 0; i < ARRAY_SIZE(files); i++)
		if (fs_file_get(server, node, i + 1, &files[i]) == -ENFILE)
			result = -ENFILE;
	for (size_t i = 0; i < ARRAY_SIZE(files); i++)
		fs_file_put(server, files[i]);
	return result;
}
