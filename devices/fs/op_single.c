/*
 * The share of a single file. Linux can only mount a directory, so the guest gets a made-up one that holds the file
 * under a fixed name. The server has the file's descriptor and nothing of the directory that it is in.
 */
#include <dirent.h>
#include <string.h>

#include "devices/fs/request.h"

#define ROOT_INODE UINT32_MAX

static int look_up_file(struct fs_request *request)
{
	struct fs_server *server = request->server;
	struct fuse_entry_out entry;
	struct fs_node *node;
	struct statx status;
	int result = strcmp(request->name, VMM_SHARE_FILE_NAME) ? -ENOENT : fs_stat(server->fd, "", &status);

	if (!result)
		result = fs_node_enter(server, server->root, VMM_SHARE_FILE_NAME, &status, &node);
	if (result)
		return result;
	entry = fs_entry(server, node->id, fs_describe(server, node, &status, -1, NULL));
	fs_node_put(server, node);
	return fs_reply(request, &entry, sizeof(entry));
}

static int list_file(struct fs_request *request)
{
	const struct fuse_dirent dirent = { .ino = request->node->identity.inode,
					    .off = 1,
					    .namelen = sizeof(VMM_SHARE_FILE_NAME) - 1,
					    .type = DT_REG };

	if (request->argument.read.offset)
		return 0;
	if (request->output.length < fs_dirent_bytes(request, dirent.namelen))
		return -EINVAL;
	fs_reply_dirent(request, &(struct fuse_entry_out){ 0 }, &dirent, VMM_SHARE_FILE_NAME);
	return 0;
}

int fs_op_single_root(struct fs_request *request)
{
	switch (request->header.opcode) {
	case FUSE_LOOKUP:
		return look_up_file(request);
	case FUSE_GETATTR:
		return fs_reply_attributes(request,
					   (struct fuse_attr){ .ino = ROOT_INODE, .mode = S_IFDIR | 0555, .nlink = 2 });
	case FUSE_READDIR:
	case FUSE_READDIRPLUS:
		return list_file(request);
	case FUSE_STATFS:
		return fs_op_statfs(request);
	case FUSE_GETXATTR:
	case FUSE_LISTXATTR:
		return -EOPNOTSUPP;
	default:
		return -EACCES;
	}
}
