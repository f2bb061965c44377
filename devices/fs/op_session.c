/* Mounting, unmounting, forgetting, and the filesystem as a whole. */
#include <fcntl.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "devices/fs/request.h"

#define OUR_MINOR 37
#define OLDEST_MINOR 27 /* virtio-fs is younger than this */
#define MAX_BACKGROUND 64
#define MAX_FORGETS 4096

/*
 * There is no FUSE_WRITEBACK_CACHE: with it Linux trusts its own idea of a file's size and time over ours, and so
 * misses changes on the host. Without FUSE_HANDLE_KILLPRIV_V2 it would ask for an attribute before every write.
 */
#define OUR_FLAGS                                                                                                      \
	(FUSE_ASYNC_READ | FUSE_ATOMIC_O_TRUNC | FUSE_BIG_WRITES | FUSE_AUTO_INVAL_DATA | FUSE_DO_READDIRPLUS |        \
	 FUSE_READDIRPLUS_AUTO | FUSE_ASYNC_DIO | FUSE_PARALLEL_DIROPS | FUSE_MAX_PAGES | FUSE_HANDLE_KILLPRIV_V2)

int fs_op_init(struct fs_request *request)
{
	const struct fuse_init_in *offer = &request->argument.init;
	const struct fuse_init_out reply = {
		.major = FUSE_KERNEL_VERSION,
		.minor = (uint32_t)min_u64(offer->minor, OUR_MINOR),
		.max_readahead = offer->max_readahead,
		.flags = offer->flags & OUR_FLAGS,
		.max_background = MAX_BACKGROUND,
		.congestion_threshold = MAX_BACKGROUND * 3 / 4,
		.max_write = FS_MAX_TRANSFER,
		.time_gran = 1,
		.max_pages = FS_MAX_TRANSFER / PAGE_BYTES,
	};

	if (offer->major != FUSE_KERNEL_VERSION || offer->minor < OLDEST_MINOR)
		return -EPROTO;
	return fs_reply(request, &reply, sizeof(reply));
}

int fs_op_destroy(struct fs_request *request)
{
	fs_server_reset(request->server);
	return 0;
}

int fs_op_forget(struct fs_request *request)
{
	fs_node_forget(request->server, request->header.nodeid, request->argument.forget.nlookup);
	return 0;
}

int fs_op_batch_forget(struct fs_request *request)
{
	for (uint64_t left = min_u64(request->argument.batch_forget.count, MAX_FORGETS); left; left--) {
		struct fuse_forget_one one;

		if (!iov_read(&request->input, &one, sizeof(one)))
			return -EINVAL;
		fs_node_forget(request->server, one.nodeid, one.nlookup);
	}
	return 0;
}

int fs_op_statfs(struct fs_request *request)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_reach_node(request->server, request->node, O_PATH, &status);
	struct fuse_statfs_out reply;
	struct statfs host;

	if (fstatfs(fd < 0 ? request->server->fd : fd, &host) < 0)
		return -error_number();
	reply.st = (struct fuse_kstatfs){
		.blocks = host.f_blocks,
		.bfree = host.f_bfree,
		.bavail = host.f_bavail,
		.files = host.f_files,
		.ffree = host.f_ffree,
		.bsize = (uint32_t)host.f_bsize,
		.namelen = (uint32_t)min_u64((uint64_t)host.f_namelen, NAME_MAX),
		.frsize = (uint32_t)host.f_frsize,
	};
	return fs_reply(request, &reply, sizeof(reply));
}

/* The host has no call that flushes one directory tree, so this flushes its whole filesystem. */
int fs_op_syncfs(struct fs_request *request)
{
	struct fs_server *server = request->server;
	AUTO_CLOSE int fd = -1;

	if (server->read_only)
		return 0;
	if (server->single_file)
		return fsync(server->fd) < 0 ? -error_number() : 0;
	fd = fs_open_directory(server, server->root, O_RDONLY);
	if (fd < 0)
		return fd;
	return syncfs(fd) < 0 ? -error_number() : 0;
}

/* No ioctl reaches the host. The one that there is changes only what the guest sees. */
int fs_op_ioctl(struct fs_request *request)
{
	uint32_t ids[2];

	if (request->argument.ioctl.cmd != VMM_SHARE_SET_OWNER)
		return -ENOTTY;
	if (request->header.uid)
		return -EPERM;
	if (!iov_read(&request->input, ids, sizeof(ids)) || ids[0] == UINT32_MAX || ids[1] == UINT32_MAX)
		return -EINVAL;
	request->server->default_owner = (struct fs_owner){ .uid = ids[0], .gid = ids[1] };
	return fs_reply(request, &(struct fuse_ioctl_out){ 0 }, sizeof(struct fuse_ioctl_out));
}
