/*
 * Looking names up, adding them and taking them away.
 *
 * A device node never gets a new name. So nothing that a guest does, even through two shares of one directory, can put
 * a device in the place of a file that is about to be opened.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "devices/fs/request.h"

/* A name that is about to change, and what it stands for. */
struct name {
	struct fs_node *parent;
	const char *text;
	int directory;
	struct statx status;  /* zeros if there is no such file */
	struct fs_node *node; /* held; NULL if the guest does not know the file */
};

static bool is_device(uint32_t mode)
{
	return S_ISBLK(mode) || S_ISCHR(mode);
}

int fs_look_up(struct fs_server *server, struct fs_node *parent, int directory, const char *name,
	       struct fuse_entry_out *entry)
{
	struct fs_node *node;
	struct statx status;
	int result = fs_stat_entry(parent, directory, name, &status);

	if (!result)
		result = fs_node_enter(server, parent, name, &status, &node);
	if (result)
		return result;
	*entry = fs_entry(server, node->id, fs_describe(server, node, &status, directory, name));
	fs_node_put(server, node);
	return 0;
}

int fs_op_lookup(struct fs_request *request)
{
	AUTO_CLOSE int directory = fs_open_directory(request->server, request->node, O_PATH);
	struct fuse_entry_out entry;
	int result;

	if (directory < 0)
		return directory;
	result = fs_look_up(request->server, request->node, directory, request->name, &entry);
	/* An entry with no node lets the guest remember that the name is missing. */
	if (result == -ENOENT)
		entry = fs_entry(request->server, 0, (struct fuse_attr){ 0 });
	else if (result < 0)
		return result;
	return fs_reply(request, &entry, sizeof(entry));
}

static int link_node(struct fs_request *request, struct fs_node *node)
{
	AUTO_CLOSE int from = -1;
	AUTO_CLOSE int to = -1;
	struct fuse_entry_out entry;
	char name[NAME_MAX + 1];
	struct statx status;
	int result;

	if (is_device(node->identity.type) || node->identity.type == S_IFDIR)
		return -EPERM;
	from = fs_open_parent(request->server, node, name, &status);
	if (from < 0)
		return from;
	to = fs_open_directory(request->server, request->node, O_PATH);
	if (to < 0)
		return to;
	if (linkat(from, name, to, request->name, 0) < 0)
		return -error_number();
	result = fs_look_up(request->server, request->node, to, request->name, &entry);
	return result < 0 ? result : fs_reply(request, &entry, sizeof(entry));
}

int fs_op_link(struct fs_request *request)
{
	struct fs_node *node = fs_node_get(request->server, request->argument.link.oldnodeid);
	int result = node ? link_node(request, node) : -ESTALE;

	fs_node_put(request->server, node);
	return result;
}

static int open_name(struct fs_server *server, struct name *name)
{
	struct fs_identity identity;
	int result;

	name->directory = fs_open_directory(server, name->parent, O_PATH);
	if (name->directory < 0)
		return name->directory;
	result = fs_stat(name->directory, name->text, &name->status);
	if (result < 0)
		return result == -ENOENT ? 0 : result;
	identity = fs_identity_of(&name->status);
	pthread_mutex_lock(&server->lock);
	name->node = fs_node_by_identity(server, &identity);
	if (name->node)
		fs_node_hold(server, name->node);
	pthread_mutex_unlock(&server->lock);
	return 0;
}

static void close_name(struct fs_server *server, struct name *name)
{
	fs_node_put(server, name->node);
	fd_close(&name->directory);
}

/* The next two need the lock. */
static void note_removed(struct fs_server *server, const struct name *name)
{
	struct fs_node *node = name->node;

	if (!node || node == server->root)
		return;
	if (node->identity.type == S_IFDIR || name->status.stx_nlink <= 1)
		fs_node_retire(server, node);
	else if (node->parent == name->parent && !strcmp(node->name, name->text))
		node->removed = true;
}

/* If this fails, the node is stale until the guest looks it up again. */
static void note_moved(struct fs_server *server, const struct name *from, const struct name *to)
{
	if (from->node)
		fs_node_move(server, from->node, to->parent, to->text);
}

int fs_op_remove(struct fs_request *request)
{
	struct name name = { .parent = request->node, .text = request->name };
	struct fs_server *server = request->server;
	int result = open_name(server, &name);

	if (!result && name.node)
		result = fs_files_secure(server, name.node);
	if (!result && unlinkat(name.directory, name.text, request->header.opcode == FUSE_RMDIR ? AT_REMOVEDIR : 0) < 0)
		result = -error_number();
	if (!result) {
		pthread_mutex_lock(&server->lock);
		note_removed(server, &name);
		pthread_mutex_unlock(&server->lock);
	}
	close_name(server, &name);
	return result;
}

static int rename_names(struct fs_server *server, const struct name *from, const struct name *to, uint32_t flags)
{
	bool exchange = flags & RENAME_EXCHANGE;
	int result = to->node && !exchange ? fs_files_secure(server, to->node) : 0;

	if (result < 0)
		return result;
	if (is_device(from->status.stx_mode) || (exchange && is_device(to->status.stx_mode)))
		return -EPERM;
	if (renameat2(from->directory, from->text, to->directory, to->text, flags) < 0)
		return -error_number();
	/* Between two names of one file, nothing has happened. */
	if (from->node == to->node)
		return 0;
	pthread_mutex_lock(&server->lock);
	if (exchange)
		note_moved(server, to, from);
	else
		note_removed(server, to);
	note_moved(server, from, to);
	pthread_mutex_unlock(&server->lock);
	return 0;
}

int fs_op_rename(struct fs_request *request)
{
	const struct fuse_rename2_in *rename = &request->argument.rename;
	struct fs_server *server = request->server;
	char text[NAME_MAX + 1];
	struct name from = { .parent = request->node, .text = request->name, .directory = -1 };
	struct name to = { .text = text, .directory = -1 };
	int result = fs_take_name(request, text);

	if (result < 0)
		return result;
	/* RENAME_WHITEOUT would make a device node. */
	if (rename->flags & ~(uint32_t)(RENAME_NOREPLACE | RENAME_EXCHANGE))
		return -EINVAL;
	to.parent = fs_node_get(server, rename->newdir);
	result = to.parent ? open_name(server, &from) : -ESTALE;
	if (!result)
		result = open_name(server, &to);
	if (!result)
		result = rename_names(server, &from, &to, rename->flags);
	close_name(server, &from);
	close_name(server, &to);
	fs_node_put(server, to.parent);
	return result;
}
