/* Opening files, and moving their data straight between them and guest memory. */
#include <fcntl.h>
#include <unistd.h>

#include "base/clock.h"
#include "devices/fs/request.h"

/* File times come from a coarse clock: a second change within this long may leave them as they were. */
#define TIME_GRAIN_NS (20 * NS_PER_MS)

#define FALLOCATE_MODES ((uint32_t)(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
#define MAX_COPY (64 * MIB) /* at a time, since a pause waits for it */

enum fs_access fs_access_of(uint32_t flags)
{
	if ((flags & O_ACCMODE) == O_RDONLY)
		return FS_READ;
	return (flags & O_ACCMODE) == O_WRONLY ? FS_WRITE : FS_READ_WRITE;
}

/* Linux itself goes by the size and the time of modification, which a program on the host can put back. */
static bool may_keep_cache(struct fs_server *server, struct fs_node *node, const struct statx *status)
{
	uint64_t ctime = fs_ctime(status);
	bool settled = clock_read(CLOCK_REALTIME) - ctime > TIME_GRAIN_NS;
	bool unchanged;

	pthread_mutex_lock(&server->lock);
	unchanged = node->cached_ctime == ctime;
	node->cached_ctime = settled ? ctime : 0;
	pthread_mutex_unlock(&server->lock);
	return unchanged;
}

int fs_op_open(struct fs_request *request)
{
	const struct fuse_open_in *open = &request->argument.open;
	struct fs_server *server = request->server;
	enum fs_access access = fs_access_of(open->flags);
	struct fuse_open_out reply = { .fh = access };
	struct fs_node *node = request->node;
	struct statx status;
	int result;

	if (server->read_only && (access != FS_READ || (open->flags & O_TRUNC)))
		return -EROFS;
	if (node->identity.type != S_IFREG)
		return node->identity.type == S_IFDIR ? -EISDIR : -EPERM;
	result = fs_open_node(server, node, fs_access_flags(access), &status);
	if (result >= 0)
		result = fs_file_open(server, node, access, result);
	if (result < 0)
		return result;
	if (open->flags & O_TRUNC)
		result = fs_truncate(request, 0, open->open_flags & FUSE_OPEN_KILL_SUIDGID);
	if (result < 0) {
		fs_file_close(server, node, access);
		return result;
	}
	reply.open_flags = may_keep_cache(server, node, &status) ? FOPEN_KEEP_CACHE : 0;
	return fs_reply(request, &reply, sizeof(reply));
}

/* This can take as long as writing the file, so it does not hold `names`. */
int fs_op_flush(struct fs_request *request)
{
	struct fs_node *node = fs_node_get(request->server, request->header.nodeid);
	int result = node ? fs_file_flush(request->server, node, request->argument.handle) : -ESTALE;

	fs_node_put(request->server, node);
	return result;
}

int fs_op_release(struct fs_request *request)
{
	return fs_file_close(request->server, request->node, request->argument.handle);
}

/* To the guest, a short read means the end of the file. */
int fs_op_read(struct fs_request *request)
{
	const struct fuse_read_in *read = &request->argument.read;
	struct iov *data = &request->output;

	if (read->size > FS_MAX_TRANSFER || read->size > data->length || !range_fits(read->offset, 0, INT64_MAX))
		return -EINVAL;
	iov_truncate(data, min_u64(read->size, INT64_MAX - read->offset));
	while (data->length) {
		off_t offset = (off_t)(read->offset + request->moved);
		ssize_t length = preadv(request->file->fd, data->segments, (int)data->count, offset);

		if (length < 0)
			return -error_number();
		if (!length)
			break;
		iov_skip(data, (size_t)length);
		request->moved += (uint32_t)length;
	}
	request->replied = request->moved;
	return 0;
}

static int drop_set_id(struct fs_request *request, struct fs_file *file)
{
	int result;

	pthread_rwlock_rdlock(&request->server->names);
	result = fs_drop_set_id(request->server, file->node, file->fd, request->header.gid);
	pthread_rwlock_unlock(&request->server->names);
	return result;
}

/* The guest's idea of the file's end may be out of date, so the host appends. And Linux follows a synchronous write
 * with a flush, unless the write is direct. */
static int write_flags(const struct fuse_write_in *write)
{
	int flags = 0;

	if (write->write_flags & FUSE_WRITE_CACHE)
		return 0;
	if (write->flags & O_APPEND)
		flags |= RWF_APPEND;
	if ((write->flags & O_DIRECT) && (write->flags & O_DSYNC))
		flags |= (write->flags & O_SYNC) == O_SYNC ? RWF_SYNC : RWF_DSYNC;
	return flags;
}

int fs_op_write(struct fs_request *request)
{
	const struct fuse_write_in *write = &request->argument.write;
	struct iov *data = &request->input;
	int result = 0;

	if (write->size > FS_MAX_TRANSFER || write->size > data->length ||
	    !range_fits(write->offset, write->size, INT64_MAX))
		return -EINVAL;
	if (write->write_flags & FUSE_WRITE_KILL_SUIDGID)
		result = drop_set_id(request, request->file);
	iov_truncate(data, write->size);
	while (data->length && !result) {
		off_t offset = (off_t)(write->offset + request->moved);
		ssize_t length =
			pwritev2(request->file->fd, data->segments, (int)data->count, offset, write_flags(write));

		if (length <= 0) {
			result = length < 0 ? -error_number() : -EIO;
			break;
		}
		iov_skip(data, (size_t)length);
		request->moved += (uint32_t)length;
	}
	/* Linux takes a short write-back of mapped pages for a whole one. */
	if (result < 0 && (!request->moved || (write->write_flags & FUSE_WRITE_CACHE)))
		return result;
	return fs_reply(request, &(struct fuse_write_out){ .size = request->moved }, sizeof(struct fuse_write_out));
}

int fs_op_fsync(struct fs_request *request)
{
	int fd = request->file->fd;
	int result = request->argument.fsync.fsync_flags & FUSE_FSYNC_FDATASYNC ? fdatasync(fd) : fsync(fd);

	return result < 0 ? -error_number() : 0;
}

/* Here and in a copy, Linux does not say whether the caller may keep set-id bits. So only root does. */
int fs_op_fallocate(struct fs_request *request)
{
	const struct fuse_fallocate_in *range = &request->argument.fallocate;
	int result;

	if (range->mode & ~FALLOCATE_MODES)
		return -EOPNOTSUPP;
	result = request->header.uid ? drop_set_id(request, request->file) : 0;
	if (!result && fallocate(request->file->fd, (int)range->mode, (off_t)range->offset, (off_t)range->length) < 0)
		result = -error_number();
	return result;
}

int fs_op_lseek(struct fs_request *request)
{
	const struct fuse_lseek_in *seek = &request->argument.lseek;
	off_t offset;

	if (seek->whence != SEEK_DATA && seek->whence != SEEK_HOLE)
		return -EINVAL;
	offset = lseek(request->file->fd, (off_t)seek->offset, (int)seek->whence);
	if (offset < 0)
		return -error_number();
	return fs_reply(request, &(struct fuse_lseek_out){ (uint64_t)offset }, sizeof(struct fuse_lseek_out));
}

static int copy_into(struct fs_request *request, struct fs_file *target)
{
	const struct fuse_copy_file_range_in *copy = &request->argument.copy;
	off_t from = (off_t)copy->off_in;
	off_t to = (off_t)copy->off_out;
	int result = request->header.uid ? drop_set_id(request, target) : 0;
	ssize_t length;

	if (result < 0)
		return result;
	length = copy_file_range(request->file->fd, &from, target->fd, &to, min_u64(copy->len, MAX_COPY), 0);
	if (length < 0)
		return -error_number();
	return fs_reply(request, &(struct fuse_write_out){ .size = (uint32_t)length }, sizeof(struct fuse_write_out));
}

int fs_op_copy(struct fs_request *request)
{
	const struct fuse_copy_file_range_in *copy = &request->argument.copy;
	struct fs_server *server = request->server;
	struct fs_node *node = fs_node_get(server, copy->nodeid_out);
	struct fs_file *target = NULL;
	int result;

	if (!node)
		return -ESTALE;
	pthread_rwlock_rdlock(&server->names);
	result = fs_file_get(server, node, copy->fh_out, &target);
	pthread_rwlock_unlock(&server->names);
	if (!result)
		result = copy_into(request, target);
	fs_file_put(server, target);
	fs_node_put(server, node);
	return result;
}
