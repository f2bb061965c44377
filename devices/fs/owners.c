/*
 * Owners and modes. A VMM that is root passes them through.
 *
 * Any other VMM owns all that it makes, and can give nothing away. The guest sees those files as the share's uid and
 * gid. When it chooses another owner, or a set-id bit that on the host would lend out the VMM's user, that is recorded
 * in an extended attribute. A file that can have none, such as a link, keeps its record for as long as its node lives.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/mount.h"
#include "devices/fs/server.h"

#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif

#define RECORD_NAME FS_XATTR_PREFIX "owner" /* "UID:GID:BITS", the last in octal */
#define RECORD_BYTES 32
#define PERMISSION_BITS 07777U
#define OWNER_ACCESS ((uint32_t)(S_IRUSR | S_IWUSR))

uint64_t fs_ctime(const struct statx *status)
{
	return (uint64_t)status->stx_ctime.tv_sec * NS_PER_S + status->stx_ctime.tv_nsec;
}

static bool is_emulated(const struct fs_server *server, const struct statx *status)
{
	return !server->privileged && status->stx_uid == server->host_uid;
}

static bool can_be_opened(const struct fs_node *node)
{
	return node->identity.type == S_IFREG || node->identity.type == S_IFDIR;
}

static bool parse_number(const char **text, int base, char end, uint32_t *number)
{
	char *rest;
	unsigned long value = strtoul(*text, &rest, base);

	if (rest == *text || *rest != end || value >= UINT32_MAX)
		return false;
	*number = (uint32_t)value;
	*text = rest + 1;
	return true;
}

/* Leaves *owner alone if the record cannot be read. */
static void read_record(int fd, struct fs_owner *owner)
{
	char record[RECORD_BYTES] = "";
	const char *text = record;

	if (fgetxattr(fd, RECORD_NAME, record, sizeof(record) - 1) < 0 && errno != ENODATA)
		return;
	owner->recorded = parse_number(&text, 10, ':', &owner->uid) && parse_number(&text, 10, ':', &owner->gid) &&
			  parse_number(&text, 8, '\0', &owner->set_id);
	owner->set_id &= FS_SET_ID_BITS;
}

static void remember(struct fs_server *server, struct fs_node *node, struct fs_owner owner, uint64_t ctime)
{
	pthread_mutex_lock(&server->lock);
	node->owner = owner;
	node->owner_ctime = ctime;
	pthread_mutex_unlock(&server->lock);
}

static struct fs_owner find_owner(struct fs_server *server, struct fs_node *node, const struct statx *status,
				  int directory, const char *name)
{
	struct fs_owner owner;
	struct statx again;
	AUTO_CLOSE int fd = -1;
	bool is_current;

	pthread_mutex_lock(&server->lock);
	owner = node->owner;
	is_current = node->owner_ctime == fs_ctime(status);
	pthread_mutex_unlock(&server->lock);
	if (is_current || !can_be_opened(node))
		return owner;

	if (name)
		fd = fs_open_entry(directory, name, O_RDONLY, &node->identity, &again);
	else
		fd = fs_reach_node(server, node, O_RDONLY, &again);
	if (fd >= 0)
		read_record(fd, &owner);
	remember(server, node, owner, fs_ctime(status));
	return owner;
}

/* As Linux's new_encode_dev. */
static uint32_t encode_device(uint32_t major, uint32_t minor)
{
	return (minor & 0xff) | major << 8 | (minor & ~0xffU) << 12;
}

struct fuse_attr fs_describe(struct fs_server *server, struct fs_node *node, const struct statx *status, int directory,
			     const char *name)
{
	struct fuse_attr attributes = {
		.ino = fs_inode_number(server, &node->identity),
		.size = status->stx_size,
		.blocks = status->stx_blocks,
		.atime = (uint64_t)status->stx_atime.tv_sec,
		.mtime = (uint64_t)status->stx_mtime.tv_sec,
		.ctime = (uint64_t)status->stx_ctime.tv_sec,
		.atimensec = status->stx_atime.tv_nsec,
		.mtimensec = status->stx_mtime.tv_nsec,
		.ctimensec = status->stx_ctime.tv_nsec,
		.mode = status->stx_mode,
		.nlink = status->stx_nlink,
		.uid = status->stx_uid,
		.gid = status->stx_gid,
		.rdev = encode_device(status->stx_rdev_major, status->stx_rdev_minor),
		.blksize = status->stx_blksize,
	};
	struct fs_owner owner;

	if (!is_emulated(server, status))
		return attributes;
	owner = find_owner(server, node, status, directory, name);
	if (!owner.recorded)
		owner = server->default_owner;
	attributes.uid = owner.uid;
	attributes.gid = owner.gid;
	attributes.mode |= owner.set_id;
	return attributes;
}

/* Returns -ENOSYS unless the mount follows no link, as a container's do. */
static int change_mode_by_name(struct fs_server *server, struct fs_node *node, uint32_t mode)
{
	char name[NAME_MAX + 1];
	struct statfs filesystem;
	struct statx status;
	AUTO_CLOSE int directory = fs_open_parent(server, node, name, &status);

	if (directory < 0 || fstatfs(directory, &filesystem) < 0 || !(filesystem.f_flags & STATFS_NOSYMFOLLOW))
		return -ENOSYS;
	return fchmodat(directory, name, mode, 0) < 0 ? -error_number() : 0;
}

/*
 * chmod by name would follow a link that has just been put there, and fchmod refuses O_PATH. Linux 6.6 has a call for
 * this. Before that the file has to be opened, and one that cannot be is left to /proc, if there is one. But where the
 * mount follows no link, the name is safe.
 */
static int change_mode(struct fs_server *server, struct fs_node *node, int fd, uint32_t mode)
{
	AUTO_CLOSE int opened = -1;
	struct statx status;
	char path[32];
	int result;

	if (node->identity.type == S_IFLNK)
		return -EOPNOTSUPP;
	if (syscall(SYS_fchmodat2, fd, "", mode, AT_EMPTY_PATH) == 0)
		return 0;
	if (errno != ENOSYS)
		return -error_number();
	if (fchmod(fd, mode) == 0)
		return 0;
	opened = fs_open_node(server, node, O_RDONLY, &status);
	if (opened >= 0)
		return fchmod(opened, mode) < 0 ? -error_number() : 0;
	result = change_mode_by_name(server, node, mode);
	if (result != -ENOSYS)
		return result;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	if (fchmodat(AT_FDCWD, path, mode, 0) == 0)
		return 0;
	return errno == ENOENT ? opened : -error_number();
}

static int write_record(struct fs_server *server, struct fs_node *node, struct fs_owner owner)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_reach_node(server, node, O_RDONLY, &status);
	char record[RECORD_BYTES];
	int length = snprintf(record, sizeof(record), "%u:%u:%o", owner.uid, owner.gid, owner.set_id);
	int result;

	if (fd < 0)
		return fd;
	if (owner.recorded)
		result = fsetxattr(fd, RECORD_NAME, record, (size_t)length, 0);
	else
		result = fremovexattr(fd, RECORD_NAME);
	return result == 0 || errno == ENODATA || errno == EOPNOTSUPP ? 0 : -error_number();
}

static int set_emulated(struct fs_server *server, struct fs_node *node, int fd, const struct statx *status,
			const struct fuse_attr *wanted)
{
	const struct fuse_attr before = fs_describe(server, node, status, -1, NULL);
	uint32_t recorded_bits = node->identity.type == S_IFDIR ? 0 : FS_SET_ID_BITS;
	struct fs_owner owner = { wanted->uid, wanted->gid, wanted->mode & recorded_bits, true };
	uint32_t mode = status->stx_mode & PERMISSION_BITS;
	uint32_t final_mode = wanted->mode & PERMISSION_BITS & ~recorded_bits;
	bool changed = before.uid != owner.uid || before.gid != owner.gid ||
		       (before.mode & recorded_bits) != owner.set_id || (mode & recorded_bits);
	int result = 0;
	int restored = 0;

	owner.recorded =
		owner.uid != server->default_owner.uid || owner.gid != server->default_owner.gid || owner.set_id;
	if (changed && can_be_opened(node)) {
		/* Even its owner needs these to write a file's attributes. */
		if ((mode & OWNER_ACCESS) != OWNER_ACCESS) {
			mode |= OWNER_ACCESS;
			result = change_mode(server, node, fd, mode);
		}
		if (!result)
			result = write_record(server, node, owner);
	}
	if (changed && !result)
		remember(server, node, owner, fs_ctime(status));
	if (mode != final_mode)
		restored = change_mode(server, node, fd, final_mode);
	return result < 0 ? result : restored;
}

int fs_set_permissions(struct fs_server *server, struct fs_node *node, int fd, const struct statx *status,
		       const struct fuse_attr *wanted)
{
	bool new_owner = wanted->uid != status->stx_uid || wanted->gid != status->stx_gid;
	uint32_t mode = wanted->mode & PERMISSION_BITS;

	if (is_emulated(server, status))
		return set_emulated(server, node, fd, status, wanted);
	if (new_owner && fchownat(fd, "", wanted->uid, wanted->gid, AT_EMPTY_PATH) < 0)
		return -error_number();
	/* A new owner has cost the file its set-id bits. */
	if (mode != (status->stx_mode & PERMISSION_BITS) || (new_owner && (mode & FS_SET_ID_BITS)))
		return change_mode(server, node, fd, mode);
	return 0;
}

int fs_drop_set_id(struct fs_server *server, struct fs_node *node, int fd, uint32_t gid)
{
	struct fuse_attr attributes;
	struct statx status;
	uint32_t dropped = S_ISUID;
	int result = fs_stat(fd, "", &status);

	/* For a file that is not ours, the host has done it or will. */
	if (result < 0 || (!server->privileged && !is_emulated(server, &status)))
		return result;
	attributes = fs_describe(server, node, &status, -1, NULL);
	if ((attributes.mode & S_IXGRP) || attributes.gid != gid)
		dropped |= S_ISGID;
	if (!(attributes.mode & dropped))
		return 0;
	attributes.mode &= ~dropped;
	return fs_set_permissions(server, node, fd, &status, &attributes);
}
