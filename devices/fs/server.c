/* A server's beginning and end. */
#include "devices/fs/server.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/place.h"

static int open_single_file(const struct vmm_share *config, const struct place *place, struct vmm_error *error)
{
	const char *path = config->path_on_host;
	int flags = (config->read_only ? O_RDONLY : O_RDWR) | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
	int fd = openat(place->parent, place->name, flags | place_no_follow(place));

	if (fd >= 0)
		return fd;
	if (config->read_only)
		return error_errno(error, "cannot open \"%s\"", path);
	return error_errno(error, "cannot open \"%s\" for writing, which a read-only share would not need", path);
}

static int open_place(const struct vmm_share *config, const struct place *place, struct vmm_error *error)
{
	const char *path = config->path_on_host;
	AUTO_CLOSE int fd = openat(place->parent, place->name, O_PATH | O_CLOEXEC | place_no_follow(place));
	struct statfs filesystem;
	struct stat status;

	if (fd < 0 || fstat(fd, &status) < 0 || fstatfs(fd, &filesystem) < 0)
		return error_errno(error, "cannot open \"%s\"", path);
	if (filesystem.f_type == PROC_SUPER_MAGIC)
		return error_set(error, EINVAL, "\"%s\" is part of /proc, which would give the guest the VMM itself",
				 path);
	if (S_ISREG(status.st_mode))
		return open_single_file(config, place, error);
	if (S_ISLNK(status.st_mode))
		return error_set(error, ELOOP, "\"%s\" is a symbolic link; name the real path", path);
	if (!S_ISDIR(status.st_mode))
		return error_set(error, EINVAL, "\"%s\" is neither a directory nor a regular file", path);
	return fd_take(&fd);
}

int fs_open_share(const struct vmm_share *config, struct vmm_error *error)
{
	struct place place;
	int result = config->refuse_links ? place_open_guarded(&place, config->path_on_host, error)
					  : place_open(&place, config->path_on_host, PLACE_FOLLOW, OWNER_CALLER, error);

	if (result < 0)
		return result;
	result = open_place(config, &place, error);
	fd_close(&place.parent);
	return result;
}

/* The root of a single file's share is made up. It has the file's device, so that the file keeps its inode number.
 * A detached share is like that of a file. */
static int add_root(struct fs_server *server, const char *path, struct vmm_error *error)
{
	struct fs_identity identity;
	struct statx status = { .stx_mode = S_IFREG };
	int result = server->fd < 0 ? 0 : fs_stat(server->fd, "", &status);

	if (result < 0)
		return error_set(error, -result, "cannot examine \"%s\": %s", path, error_text(-result));
	identity = fs_identity_of(&status);
	server->single_file = identity.type == S_IFREG;
	identity.type = S_IFDIR;
	server->root = fs_node_add(server, FUSE_ROOT_ID, &identity);
	if (!server->root)
		return error_no_memory(error);
	if (!server->single_file) {
		AUTO_CLOSE int fd = fs_open_directory(server, server->root, O_PATH);

		if (fd < 0)
			return error_set(error, -fd, "cannot enter \"%s\" with openat2: %s", path, error_text(-fd));
	}
	return 0;
}

int fs_server_create(const struct vmm_share *config, int fd, uint32_t max_descriptors, struct fs_server **created,
		     struct vmm_error *error)
{
	struct fs_server *server = calloc(1, sizeof(*server));
	int result;

	if (!server)
		return error_no_memory(error);
	server->fd = fd;
	server->read_only = config->read_only;
	server->is_remote = fd >= 0 && !config->read_only && file_is_remote(fd);
	server->host_uid = geteuid();
	server->privileged = server->host_uid == 0;
	server->default_owner = (struct fs_owner){ .uid = config->uid, .gid = config->gid };
	server->cache_ms = config->cache_ms ? config->cache_ms : FS_DEFAULT_CACHE_MS;
	server->max_descriptors = max_descriptors;
	server->max_nodes = FS_MAX_NODES;
	server->names = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
	server->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	TAILQ_INIT(&server->idle_files);
	TAILQ_INIT(&server->idle_directories);
	TAILQ_INIT(&server->open_files);
	for (size_t i = 0; i < FS_LISTINGS; i++)
		server->listings[i].fd = -1;

	result = add_root(server, config->path_on_host, error);
	if (result < 0) {
		fs_server_destroy(server);
		return result;
	}
	*created = server;
	return 0;
}

static void forget_node(struct fs_server *server, struct fs_node *node)
{
	fs_files_close_all(server, node);
	node->lookups = 0;
}

void fs_server_reset(struct fs_server *server)
{
	pthread_mutex_lock(&server->lock);
	if (server->node_count > 1)
		fs_nodes_visit(server, forget_node);
	for (size_t i = 0; i < FS_LISTINGS; i++)
		fd_close(&server->listings[i].fd);
	pthread_mutex_unlock(&server->lock);
}

void fs_server_destroy(struct fs_server *server)
{
	if (!server)
		return;
	fs_server_reset(server);
	free(server->root);
	free(server);
}
