/* Reading and changing a file's attributes. */
#include <fcntl.h>
#include <unistd.h>

#include "base/clock.h"
#include "devices/fs/request.h"

#define MS_PER_S 1000

struct fuse_entry_out fs_entry(const struct fs_server *server, uint64_t id, struct fuse_attr attributes)
{
	struct fuse_entry_out entry = { .nodeid = id, .attr = attributes };

	entry.attr_valid = server->cache_ms / MS_PER_S;
	entry.attr_valid_nsec = (uint32_t)(server->cache_ms % MS_PER_S * NS_PER_MS);
	/* A node has one name. If its file has several, the guest is to say each time which it means. */
	if (S_ISDIR(attributes.mode) || attributes.nlink <= 1 || server->read_only) {
		entry.entry_valid = entry.attr_valid;
		entry.entry_valid_nsec = entry.attr_valid_nsec;
	}
	return entry;
}

int fs_reply_attributes(struct fs_request *request, struct fuse_attr attributes)
{
	const struct fuse_entry_out entry = fs_entry(request->server, 0, attributes);
	const struct fuse_attr_out reply = { .attr_valid = entry.attr_valid,
					     .attr_valid_nsec = entry.attr_valid_nsec,
					     .attr = attributes };

	return fs_reply(request, &reply, sizeof(reply));
}

int fs_op_getattr(struct fs_request *request)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_reach_node(request->server, request->node, O_PATH, &status);

	if (fd < 0)
		return fd;
	return fs_reply_attributes(request, fs_describe(request->server, request->node, &status, -1, NULL));
}

int fs_truncate(struct fs_request *request, uint64_t size, bool drop_set_id)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_reach_node(request->server, request->node, O_WRONLY, &status);
	int result = 0;

	if (fd < 0)
		return fd;
	if (drop_set_id)
		result = fs_drop_set_id(request->server, request->node, fd, request->header.gid);
	if (!result && ftruncate(fd, (off_t)size) < 0)
		result = -error_number();
	return result;
}

/* Linux leaves it to us to take away set-id bits when the owner changes. */
static uint32_t mode_after_chown(const struct fs_request *request, const struct fuse_attr *before)
{
	bool is_member = request->header.uid == 0 || request->header.gid == before->gid;

	if (S_ISDIR(before->mode))
		return before->mode;
	return before->mode & ~((before->mode & S_IXGRP) || !is_member ? FS_SET_ID_BITS : S_ISUID);
}

static int set_permissions(struct fs_request *request, int fd, const struct statx *status)
{
	const struct fuse_setattr_in *change = &request->argument.setattr;
	struct fuse_attr wanted = fs_describe(request->server, request->node, status, -1, NULL);
	int result = request->server->privileged ? 0 : fs_files_secure(request->server, request->node);

	if (change->valid & (FATTR_UID | FATTR_GID))
		wanted.mode = mode_after_chown(request, &wanted);
	if (change->valid & FATTR_MODE)
		wanted.mode = change->mode;
	if (change->valid & FATTR_UID)
		wanted.uid = change->uid;
	if (change->valid & FATTR_GID)
		wanted.gid = change->gid;
	return result < 0 ? result : fs_set_permissions(request->server, request->node, fd, status, &wanted);
}

static struct timespec time_to_set(bool given, bool now, uint64_t seconds, uint32_t nanoseconds)
{
	if (!given)
		return (struct timespec){ .tv_nsec = UTIME_OMIT };
	return (struct timespec){ .tv_sec = (time_t)seconds, .tv_nsec = now ? UTIME_NOW : (long)nanoseconds };
}

static int set_times(const struct fuse_setattr_in *change, int fd)
{
	const struct timespec times[] = {
		time_to_set(change->valid & FATTR_ATIME, change->valid & FATTR_ATIME_NOW, change->atime,
			    change->atimensec),
		time_to_set(change->valid & FATTR_MTIME, change->valid & FATTR_MTIME_NOW, change->mtime,
			    change->mtimensec),
	};

	return utimensat(fd, "", times, AT_EMPTY_PATH) < 0 ? -error_number() : 0;
}

/* A chmod or chown that changes nothing still counts as a change of the file. */
static void touch_ctime(int fd, struct statx *status, uint64_t before)
{
	if (fs_ctime(status) == before && fchownat(fd, "", (uid_t)-1, (gid_t)-1, AT_EMPTY_PATH) == 0)
		fs_stat(fd, "", status);
}

int fs_op_setattr(struct fs_request *request)
{
	const struct fuse_setattr_in *change = &request->argument.setattr;
	bool permissions = change->valid & (FATTR_MODE | FATTR_UID | FATTR_GID);
	struct statx status;
	AUTO_CLOSE int fd = fs_reach_node(request->server, request->node, O_PATH, &status);
	uint64_t ctime;
	int result = 0;

	if (fd < 0)
		return fd;
	ctime = fs_ctime(&status);
	if (permissions)
		result = set_permissions(request, fd, &status);
	if (!result && (change->valid & FATTR_SIZE))
		result = fs_truncate(request, change->size, change->valid & FATTR_KILL_SUIDGID);
	if (!result && (change->valid & (FATTR_ATIME | FATTR_MTIME)))
		result = set_times(change, fd);
	if (!result)
		result = fs_stat(fd, "", &status);
	if (result < 0)
		return result;
	/* The call for that would take a set-id bit away. */
	if (permissions && !(status.stx_mode & FS_SET_ID_BITS))
		touch_ctime(fd, &status, ctime);
	return fs_reply_attributes(request, fs_describe(request->server, request->node, &status, -1, NULL));
}

int fs_op_readlink(struct fs_request *request)
{
	struct statx status;
	AUTO_CLOSE int fd = -1;
	char target[PATH_MAX];
	ssize_t length;

	if (request->node->identity.type != S_IFLNK)
		return -EINVAL;
	fd = fs_open_node(request->server, request->node, O_PATH, &status);
	if (fd < 0)
		return fd;
	length = readlinkat(fd, "", target, sizeof(target));
	return length < 0 ? -error_number() : fs_reply(request, target, (size_t)length);
}
