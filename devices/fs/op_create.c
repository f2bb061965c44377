/*
 * Making files, directories and links. Each is made by the VMM's user with no set-id bit, and is then given the owner
 * and the mode that the guest's caller would have given it. That also undoes the VMM's umask.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "devices/fs/request.h"

#define PLAIN_BITS ((uint32_t)(S_ISVTX | ACCESSPERMS))

/* A setgid directory passes on its group. Only a member of that group, or root, may make a setgid file in it. */
static int choose_permissions(struct fs_request *request, int directory, struct fuse_attr *wanted)
{
	const struct fuse_in_header *caller = &request->header;
	struct statx status;
	int result = fs_stat(directory, "", &status);

	wanted->uid = caller->uid;
	wanted->gid = caller->gid;
	if (result < 0 || !(status.stx_mode & S_ISGID))
		return result;
	wanted->gid = fs_describe(request->server, request->node, &status, -1, NULL).gid;
	if (S_ISDIR(wanted->mode))
		wanted->mode |= S_ISGID;
	else if (caller->uid != 0 && caller->gid != wanted->gid)
		wanted->mode &= ~(uint32_t)S_ISGID;
	return 0;
}

/* Where the host refuses an owner, as FAT and NFS do, the file stays as it was made. */
static void set_up(struct fs_request *request, struct fs_node *node, int directory, int fd, struct statx *status,
		   uint32_t mode)
{
	struct fuse_attr wanted = { .mode = node->identity.type | (mode & ALLPERMS) };
	struct fs_server *server = request->server;
	struct fuse_attr made = fs_describe(server, node, status, directory, request->name);

	if (choose_permissions(request, directory, &wanted) < 0)
		return;
	if (made.uid == wanted.uid && made.gid == wanted.gid && made.mode == wanted.mode)
		return;
	fs_set_permissions(server, node, fd, status, &wanted);
	fs_stat(fd, "", status);
}

/* Whatever had this inode number before is gone, even if the guest still knows it. */
static int enter_new(struct fs_request *request, const struct statx *status, struct fs_node **node)
{
	const struct fs_identity identity = fs_identity_of(status);
	struct fs_server *server = request->server;
	struct fs_node *former;

	pthread_mutex_lock(&server->lock);
	former = fs_node_by_identity(server, &identity);
	if (former && former != server->root &&
	    (former->parent != request->node || strcmp(former->name, request->name)))
		fs_node_retire(server, former);
	pthread_mutex_unlock(&server->lock);
	return fs_node_enter(server, request->node, request->name, status, node);
}

/* Replies with the entry of what fd has open. With an access, the guest has opened it too. */
static int announce(struct fs_request *request, int directory, int *fd, uint32_t mode, enum fs_access access)
{
	struct fs_server *server = request->server;
	struct fuse_entry_out entry;
	struct fs_node *node;
	struct statx status;
	int result = fs_stat(*fd, "", &status);

	/* Another process may have put something else there already. */
	if (!result && (status.stx_mode & S_IFMT) != (mode & S_IFMT))
		result = -EEXIST;
	if (!result)
		result = enter_new(request, &status, &node);
	if (result)
		return result;
	set_up(request, node, directory, *fd, &status, mode);
	entry = fs_entry(server, node->id, fs_describe(server, node, &status, directory, request->name));
	if (access)
		result = fs_file_open(server, node, access, fd_take(fd));
	if (result < 0)
		fs_node_forget(server, node->id, 1);
	fs_node_put(server, node);
	return result < 0 ? result : fs_reply(request, &entry, sizeof(entry));
}

/* outcome is that of the call that has made the file. */
static int announce_made(struct fs_request *request, int directory, int outcome, uint32_t mode)
{
	AUTO_CLOSE int fd = outcome < 0 ? -1 : openat(directory, request->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);

	return fd < 0 ? -error_number() : announce(request, directory, &fd, mode, 0);
}

int fs_op_create(struct fs_request *request)
{
	const struct fuse_create_in *create = &request->argument.create;
	const struct fuse_open_out opened = { .fh = fs_access_of(create->flags) };
	const int flags = fs_access_flags(fs_access_of(create->flags)) | O_CREAT | O_EXCL | O_CLOEXEC;
	AUTO_CLOSE int directory = fs_open_directory(request->server, request->node, O_PATH);
	AUTO_CLOSE int fd = -1;
	int result;

	if (directory < 0)
		return directory;
	fd = openat(directory, request->name, flags, create->mode & PLAIN_BITS);
	/* The host was first. Linux has to look at that file, and at its permissions, before it may open it. */
	if (fd < 0 && errno == EEXIST && !(create->flags & O_EXCL))
		return -ESTALE;
	if (fd < 0)
		return -error_number();
	result = announce(request, directory, &fd, S_IFREG | (create->mode & ALLPERMS), fs_access_of(create->flags));
	if (result == -ENFILE)
		unlinkat(directory, request->name, 0);
	return result < 0 ? result : fs_reply(request, &opened, sizeof(opened));
}

int fs_op_mkdir(struct fs_request *request)
{
	uint32_t mode = request->argument.mkdir.mode & PLAIN_BITS;
	AUTO_CLOSE int directory = fs_open_directory(request->server, request->node, O_PATH);

	if (directory < 0)
		return directory;
	return announce_made(request, directory, mkdirat(directory, request->name, mode), S_IFDIR | mode);
}

int fs_op_mknod(struct fs_request *request)
{
	uint32_t mode = request->argument.mknod.mode;
	AUTO_CLOSE int directory = -1;

	if (!S_ISREG(mode) && !S_ISFIFO(mode) && !S_ISSOCK(mode))
		return -EPERM;
	directory = fs_open_directory(request->server, request->node, O_PATH);
	if (directory < 0)
		return directory;
	return announce_made(request, directory, mknodat(directory, request->name, mode & (S_IFMT | PLAIN_BITS), 0),
			     mode);
}

int fs_op_symlink(struct fs_request *request)
{
	AUTO_CLOSE int directory = -1;
	char target[PATH_MAX];
	int result = fs_take_string(request, target, sizeof(target));

	if (result < 0)
		return result;
	directory = fs_open_directory(request->server, request->node, O_PATH);
	if (directory < 0)
		return directory;
	return announce_made(request, directory, symlinkat(target, directory, request->name), S_IFLNK | ACCESSPERMS);
}
