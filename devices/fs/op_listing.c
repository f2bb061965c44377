/*
 * Reading directories. The guest does not open them: it names an offset, which is the host's own. The last few
 * listings that stopped halfway keep their descriptors. That saves a seek, and on the filesystems whose offsets merely
 * count entries, it keeps a program that deletes as it reads from missing some.
 */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "devices/fs/request.h"

#define MAX_LISTING (32 * KIB)
#define SMALLEST_HOST_ENTRY 24

static bool is_plus(const struct fs_request *request)
{
	return request->header.opcode == FUSE_READDIRPLUS;
}

size_t fs_dirent_bytes(const struct fs_request *request, size_t name_length)
{
	return FUSE_DIRENT_ALIGN((is_plus(request) ? FUSE_NAME_OFFSET_DIRENTPLUS : FUSE_NAME_OFFSET) + name_length);
}

void fs_reply_dirent(struct fs_request *request, const struct fuse_entry_out *entry, const struct fuse_dirent *dirent,
		     const char *name)
{
	static const char padding[sizeof(uint64_t)];

	if (is_plus(request))
		fs_reply(request, entry, sizeof(*entry));
	fs_reply(request, dirent, FUSE_NAME_OFFSET);
	fs_reply(request, name, dirent->namelen);
	fs_reply(request, padding, FUSE_DIRENT_ALIGN(dirent->namelen) - dirent->namelen);
}

static int resume_listing(struct fs_server *server, const struct fs_node *node, uint64_t offset)
{
	int fd = -1;

	pthread_mutex_lock(&server->lock);
	for (size_t i = 0; i < FS_LISTINGS && fd < 0; i++)
		if (server->listings[i].node == node->id && server->listings[i].offset == offset)
			fd = fd_take(&server->listings[i].fd);
	pthread_mutex_unlock(&server->lock);
	return fd;
}

static void keep_listing(struct fs_server *server, struct fs_listing listing)
{
	pthread_mutex_lock(&server->lock);
	for (size_t i = 0; i < FS_LISTINGS && server->listings[server->next_listing].fd >= 0; i++)
		server->next_listing = (server->next_listing + 1) % FS_LISTINGS;
	fd_close(&server->listings[server->next_listing].fd);
	server->listings[server->next_listing] = listing;
	server->next_listing = (server->next_listing + 1) % FS_LISTINGS;
	pthread_mutex_unlock(&server->lock);
}

static int open_listing(struct fs_request *request, uint64_t offset)
{
	AUTO_CLOSE int fd = offset ? resume_listing(request->server, request->node, offset) : -1;

	if (fd >= 0)
		return fd_take(&fd);
	fd = fs_open_directory(request->server, request->node, O_RDONLY);
	if (fd >= 0 && offset && lseek(fd, (off_t)offset, SEEK_SET) < 0)
		return -error_number();
	return fd_take(&fd);
}

/* A name that cannot be looked up is still listed. */
static void list_entry(struct fs_request *request, int fd, const struct dirent64 *found)
{
	const struct fs_identity identity = { .device = request->node->identity.device, .inode = found->d_ino };
	const struct fuse_dirent dirent = { .ino = fs_inode_number(request->server, &identity),
					    .off = (uint64_t)found->d_off,
					    .namelen = (uint32_t)strlen(found->d_name),
					    .type = found->d_type };
	struct fuse_entry_out entry = { 0 };

	if (is_plus(request) && fs_name_is_valid(found->d_name))
		fs_look_up(request->server, request->node, fd, found->d_name, &entry);
	fs_reply_dirent(request, &entry, &dirent, found->d_name);
}

/* Lists no more than is sure to fit, so that the descriptor stays at *offset. Returns the host's bytes. */
static ssize_t list_some(struct fs_request *request, int fd, uint64_t *offset)
{
	_Alignas(struct dirent64) char buffer[MAX_LISTING + sizeof(struct dirent64)];
	size_t room = request->output.length;
	size_t sure = room / fs_dirent_bytes(request, 1) * SMALLEST_HOST_ENTRY;
	ssize_t length = getdents64(fd, buffer, sure);

	if (length < 0)
		return -error_number();
	for (ssize_t at = 0; at < length;) {
		const struct dirent64 *found = (const void *)(buffer + at);

		list_entry(request, fd, found);
		*offset = (uint64_t)found->d_off;
		at += found->d_reclen;
	}
	return length;
}

int fs_op_readdir(struct fs_request *request)
{
	uint64_t offset = request->argument.read.offset;
	AUTO_CLOSE int fd = open_listing(request, offset);
	ssize_t length;

	if (fd < 0)
		return fd;
	iov_truncate(&request->output, min_u64(request->argument.read.size, MAX_LISTING));
	do
		length = list_some(request, fd, &offset);
	while (length > 0 && request->output.length >= fs_dirent_bytes(request, 1));

	/* EINVAL says that the next entry might not fit. */
	if (!request->replied)
		return (int)length;
	keep_listing(request->server, (struct fs_listing){ request->node->id, offset, fd_take(&fd) });
	return 0;
}

/* This may take long, so it holds `names` only while it finds the directory. */
int fs_op_fsyncdir(struct fs_request *request)
{
	struct fs_server *server = request->server;
	struct fs_node *node = fs_node_get(server, request->header.nodeid);
	AUTO_CLOSE int fd = -1;

	if (!node)
		return -ESTALE;
	pthread_rwlock_rdlock(&server->names);
	fd = fs_open_directory(server, node, O_RDONLY);
	pthread_rwlock_unlock(&server->names);
	fs_node_put(server, node);
	if (fd < 0)
		return fd;
	return fsync(fd) < 0 ? -error_number() : 0;
}
