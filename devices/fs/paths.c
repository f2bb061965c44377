/*
 * From a node to a descriptor. This is the only place where a path is resolved, and it is resolved anew for each
 * request, from the share's descriptor, by a call that refuses to follow a link or to leave the share. Elsewhere a
 * single name is used within such a directory, by calls that do not follow it.
 *
 * A file is opened only once it has been seen to be a regular one, since merely opening a device or a FIFO has effects.
 */
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "devices/fs/server.h"

/* A path that is longer than PATH_MAX is opened in pieces. */
#define MAX_PIECES 16

bool fs_name_is_valid(const char *name)
{
	return *name && strlen(name) <= NAME_MAX && !strchr(name, '/') && strcmp(name, ".") && strcmp(name, "..");
}

int fs_stat(int fd, const char *name, struct statx *status)
{
	const int flags = AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT;

	return statx(fd, name, flags, STATX_BASIC_STATS | STATX_MNT_ID, status) < 0 ? -error_number() : 0;
}

/* Through /proc/self/mem, a guest would become the VMM. It is hidden, so that an overlay can make its own. */
static int check_filesystem(int directory, const char *name, struct statx *status)
{
	AUTO_CLOSE int fd = openat(directory, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	struct statfs filesystem;

	if (fd < 0 || fstatfs(fd, &filesystem) < 0)
		return -error_number();
	return filesystem.f_type == PROC_SUPER_MAGIC ? -ENOENT : fs_stat(fd, "", status);
}

int fs_stat_entry(const struct fs_node *parent, int directory, const char *name, struct statx *status)
{
	int result = fs_stat(directory, name, status);

	if (result < 0 || status->stx_mnt_id == parent->identity.mount)
		return result;
	return check_filesystem(directory, name, status);
}

/* Writes the path from *node upwards, for as far as it fits, and leaves *node at the directory where it starts. */
static char *write_path(const struct fs_node **node, char path[PATH_MAX], bool *removed)
{
	char *start = path + PATH_MAX - 1;

	*start = '\0';
	for (; (*node)->parent; *node = (*node)->parent) {
		size_t length = strlen((*node)->name);

		if (length >= (size_t)(start - path))
			break;
		if (*start)
			*--start = '/';
		start -= length;
		memcpy(start, (*node)->name, length);
		*removed |= (*node)->removed;
	}
	return start;
}

const char *fs_node_path(const struct fs_node *node, char path[PATH_MAX])
{
	bool removed = false;

	return write_path(&node, path, &removed);
}

static int open_beneath(int directory, const char *path, int flags)
{
	struct open_how how = { .flags = (uint32_t)(flags | O_DIRECTORY | O_CLOEXEC),
				.resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS };
	int fd = (int)syscall(SYS_openat2, directory, *path ? path : ".", &how, sizeof(how));

	if (fd >= 0)
		return fd;
	return errno == ENOENT || errno == ENOTDIR || errno == ELOOP ? -ESTALE : -error_number();
}

static int open_pieces(struct fs_server *server, const struct fs_node *node, int flags, uint32_t pieces)
{
	struct fs_node *start = NULL;
	AUTO_CLOSE int directory = -1;
	char buffer[PATH_MAX];
	bool removed = false;
	const char *path;

	if (!pieces)
		return -ENAMETOOLONG;
	pthread_mutex_lock(&server->lock);
	path = write_path(&node, buffer, &removed);
	if (node != server->root && !removed) {
		start = fs_node_by_id(server, node->id);
		fs_node_hold(server, start);
	}
	pthread_mutex_unlock(&server->lock);

	if (removed)
		return -ENOENT;
	if (!start)
		return open_beneath(server->fd, path, flags);
	directory = open_pieces(server, start, O_PATH, pieces - 1);
	fs_node_put(server, start);
	return directory < 0 ? directory : open_beneath(directory, path, flags);
}

/* A directory is whichever has its name now. Some filesystems do not even keep their directories' inode numbers. */
int fs_open_directory(struct fs_server *server, struct fs_node *node, int flags)
{
	if (node->identity.type != S_IFDIR)
		return -ENOTDIR;
	return server->single_file ? -EACCES : open_pieces(server, node, flags, MAX_PIECES);
}

static int stat_expecting(int fd, const char *name, const struct fs_identity *expected, struct statx *status)
{
	struct fs_identity found;
	int result = fs_stat(fd, name, status);

	if (result < 0)
		return result == -ENOENT ? -ESTALE : result;
	found = fs_identity_of(status);
	return fs_identity_equal(&found, expected) ? 0 : -ESTALE;
}

int fs_open_parent(struct fs_server *server, struct fs_node *node, char name[NAME_MAX + 1], struct statx *status)
{
	struct fs_node *parent;
	AUTO_CLOSE int directory = -1;
	int result;

	pthread_mutex_lock(&server->lock);
	parent = node->removed ? NULL : node->parent;
	if (parent) {
		fs_node_hold(server, parent);
		memcpy(name, node->name, strlen(node->name) + 1);
	}
	pthread_mutex_unlock(&server->lock);
	if (!parent)
		return -ESTALE;

	directory = fs_open_directory(server, parent, O_PATH);
	fs_node_put(server, parent);
	if (directory < 0)
		return directory == -ENOENT ? -ESTALE : directory;
	result = stat_expecting(directory, name, &node->identity, status);
	return result < 0 ? result : fd_take(&directory);
}

int fs_open_entry(int directory, const char *name, int flags, const struct fs_identity *identity, struct statx *status)
{
	AUTO_CLOSE int fd = openat(directory, name, flags | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	int result;

	if (fd < 0)
		return errno == ENOENT || errno == ELOOP ? -ESTALE : -error_number();
	result = stat_expecting(fd, "", identity, status);
	return result < 0 ? result : fd_take(&fd);
}

/* Takes over fd, which may be a negative errno. */
static int with_status(int fd, struct statx *status)
{
	int result = fd < 0 ? fd : fs_stat(fd, "", status);

	if (result < 0 && fd >= 0)
		close(fd);
	return result < 0 ? result : fd;
}

int fs_open_node(struct fs_server *server, struct fs_node *node, int flags, struct statx *status)
{
	AUTO_CLOSE int directory = -1;
	char name[NAME_MAX + 1];

	if (node->identity.type == S_IFDIR && flags != O_PATH && flags != O_RDONLY)
		return -EISDIR;
	if (node->identity.type == S_IFDIR)
		return with_status(fs_open_directory(server, node, flags), status);
	if (node->identity.type != S_IFREG && flags != O_PATH)
		return -EPERM;
	if (server->single_file)
		return with_status(fd_duplicate(server->fd, NULL), status);
	directory = fs_open_parent(server, node, name, status);
	return directory < 0 ? directory : fs_open_entry(directory, name, flags, &node->identity, status);
}

int fs_reach_node(struct fs_server *server, struct fs_node *node, int flags, struct statx *status)
{
	int fd = fs_file_borrow(server, node, flags == O_WRONLY);

	return fd < 0 ? fs_open_node(server, node, flags, status) : with_status(fd, status);
}
