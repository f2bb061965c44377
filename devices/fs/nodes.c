/*
 * The files that the guest knows. A node is a parent and a name, and costs no descriptor.
 *
 * The table is a cache. When it is full, the node that has been idle for longest goes, though the guest has not
 * forgotten it. A request for that node then fails with ESTALE, upon which Linux looks the name up again. A node's id
 * follows from its file's identity, so the guest gets the same id back and keeps what it has cached.
 */
#include <string.h>
#include <sys/sysmacros.h>

#include "devices/fs/server.h"

#define SCATTER UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio */

struct fs_identity fs_identity_of(const struct statx *status)
{
	return (struct fs_identity){ .mount = status->stx_mnt_id,
				     .device = makedev(status->stx_dev_major, status->stx_dev_minor),
				     .inode = status->stx_ino,
				     .type = status->stx_mode & S_IFMT };
}

bool fs_identity_equal(const struct fs_identity *a, const struct fs_identity *b)
{
	return a->inode == b->inode && a->device == b->device && a->mount == b->mount && a->type == b->type;
}

/* The guest sees one device, so files on another than the root's get different high bits. */
uint64_t fs_inode_number(const struct fs_server *server, const struct fs_identity *identity)
{
	return identity->inode ^ ((identity->device - server->root->identity.device) * SCATTER >> 40 << 39);
}

static size_t bucket(uint64_t key)
{
	return (size_t)(key * SCATTER >> 32) % FS_NODE_BUCKETS;
}

struct fs_node *fs_node_by_id(const struct fs_server *server, uint64_t id)
{
	struct fs_node *node = server->by_id[bucket(id)];

	while (node && node->id != id)
		node = node->next_by_id;
	return node;
}

struct fs_node *fs_node_by_identity(const struct fs_server *server, const struct fs_identity *identity)
{
	struct fs_node *node = server->by_identity[bucket(identity->inode)];

	while (node && !fs_identity_equal(&node->identity, identity))
		node = node->next_by_identity;
	return node;
}

void fs_node_retire(struct fs_server *server, struct fs_node *node)
{
	struct fs_node **link = &server->by_identity[bucket(node->identity.inode)];

	node->removed = true;
	if (!node->findable)
		return;
	while (*link != node)
		link = &(*link)->next_by_identity;
	*link = node->next_by_identity;
	node->findable = false;
}

static struct fs_node_list *idle_list(struct fs_server *server, const struct fs_node *node)
{
	return node->identity.type == S_IFDIR ? &server->idle_directories : &server->idle_files;
}

static void free_node(struct fs_server *server, struct fs_node *node)
{
	struct fs_node **link = &server->by_id[bucket(node->id)];

	while (*link != node)
		link = &(*link)->next_by_id;
	*link = node->next_by_id;
	fs_node_retire(server, node);
	server->node_count--;
	server->directory_count -= node->identity.type == S_IFDIR;
	free(node->name);
	free(node);
}

void fs_node_hold(struct fs_server *server, struct fs_node *node)
{
	if (!node->holds++)
		TAILQ_REMOVE(idle_list(server, node), node, idle);
}

void fs_node_release(struct fs_server *server, struct fs_node *node)
{
	while (node && !--node->holds) {
		struct fs_node *parent = node->parent;

		if (node->lookups) {
			TAILQ_INSERT_TAIL(idle_list(server, node), node, idle);
			return;
		}
		free_node(server, node);
		node = parent;
	}
}

static void forget(struct fs_server *server, struct fs_node *node, uint64_t lookups)
{
	fs_node_hold(server, node);
	node->lookups -= min_u64(lookups, node->lookups);
	fs_node_release(server, node);
}

/* A directory may be somebody's working directory, which Linux cannot look up again. So files go first. */
static bool make_room(struct fs_server *server)
{
	struct fs_node *file = TAILQ_FIRST(&server->idle_files);
	struct fs_node *directory = TAILQ_FIRST(&server->idle_directories);

	if (server->node_count < server->max_nodes)
		return true;
	if (directory && (!file || server->directory_count > server->max_nodes / 2))
		forget(server, directory, UINT64_MAX);
	else if (file)
		forget(server, file, UINT64_MAX);
	return file || directory;
}

struct fs_node *fs_node_add(struct fs_server *server, uint64_t id, const struct fs_identity *identity)
{
	struct fs_node **by_id = &server->by_id[bucket(id)];
	struct fs_node **by_identity = &server->by_identity[bucket(identity->inode)];
	struct fs_node *node = malloc(sizeof(*node));

	if (!node)
		return NULL;
	*node = (struct fs_node){ .id = id,
				  .identity = *identity,
				  .holds = 1,
				  .findable = true,
				  .next_by_id = *by_id,
				  .next_by_identity = *by_identity };
	*by_id = node;
	*by_identity = node;
	server->node_count++;
	server->directory_count += identity->type == S_IFDIR;
	return node;
}

static bool contains(const struct fs_node *node, const struct fs_node *other)
{
	while (other && other != node)
		other = other->parent;
	return other;
}

int fs_node_move(struct fs_server *server, struct fs_node *node, struct fs_node *parent, const char *name)
{
	struct fs_node *former = node->parent;
	char *copy;

	if (former == parent && !strcmp(node->name, name)) {
		node->removed = false;
		return 0;
	}
	if (node == server->root || (former && contains(node, parent)))
		return -ELOOP;
	copy = strdup(name);
	if (!copy)
		return -ENOMEM;
	free(node->name);
	node->name = copy;
	node->removed = false;
	node->parent = parent;
	fs_node_hold(server, parent);
	fs_node_release(server, former);
	return 0;
}

static uint64_t choose_id(const struct fs_server *server, const struct fs_identity *identity)
{
	uint64_t id = (fs_inode_number(server, identity) + ((uint64_t)identity->type << 48)) * SCATTER;

	while (!id || fs_node_by_id(server, id))
		id++;
	return id;
}

static int enter(struct fs_server *server, struct fs_node *parent, const char *name, const struct fs_identity *identity,
		 struct fs_node **entered)
{
	struct fs_node *node = fs_node_by_identity(server, identity);
	int result;

	if (node)
		fs_node_hold(server, node);
	else if (!make_room(server))
		return -ENFILE;
	else
		node = fs_node_add(server, choose_id(server, identity), identity);
	if (!node)
		return -ENOMEM;
	result = fs_node_move(server, node, parent, name);
	if (result < 0) {
		fs_node_release(server, node);
		return result;
	}
	node->lookups++;
	*entered = node;
	return 0;
}

int fs_node_enter(struct fs_server *server, struct fs_node *parent, const char *name, const struct statx *status,
		  struct fs_node **node)
{
	const struct fs_identity identity = fs_identity_of(status);
	int result;

	pthread_mutex_lock(&server->lock);
	result = enter(server, parent, name, &identity, node);
	pthread_mutex_unlock(&server->lock);
	return result;
}

struct fs_node *fs_node_get(struct fs_server *server, uint64_t id)
{
	struct fs_node *node;

	pthread_mutex_lock(&server->lock);
	node = fs_node_by_id(server, id);
	if (node)
		fs_node_hold(server, node);
	pthread_mutex_unlock(&server->lock);
	return node;
}

void fs_node_put(struct fs_server *server, struct fs_node *node)
{
	if (!node)
		return;
	pthread_mutex_lock(&server->lock);
	fs_node_release(server, node);
	pthread_mutex_unlock(&server->lock);
}

void fs_node_forget(struct fs_server *server, uint64_t id, uint64_t lookups)
{
	struct fs_node *node;

	pthread_mutex_lock(&server->lock);
	node = fs_node_by_id(server, id);
	if (node)
		forget(server, node, lookups);
	pthread_mutex_unlock(&server->lock);
}

void fs_nodes_visit(struct fs_server *server, void (*visit)(struct fs_server *server, struct fs_node *node))
{
	for (size_t i = 0; i < FS_NODE_BUCKETS; i++) {
		struct fs_node *node = server->by_id[i];

		if (node)
			fs_node_hold(server, node);
		while (node) {
			struct fs_node *next = node->next_by_id;

			/* Releasing a node can free its parent, and that may be the next. */
			if (next)
				fs_node_hold(server, next);
			visit(server, node);
			fs_node_release(server, node);
			node = next;
		}
	}
}
