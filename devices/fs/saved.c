/*
 * Nodes are saved as names, each after its parent, and a restore finds them again by those. It keeps the directories,
 * the open files and the most recently used of the other files. The guest looks the rest up again, as it does when the
 * table has been full.
 */
#include "devices/fs/saved.h"

#include <fcntl.h>

#define MAX_IDLE_FILES 4096
#define MAX_SAVED_BYTES (12 * MIB) /* of all of a snapshot's records so far; a restore reads no more than 16 MiB */

struct saved_node {
	struct {
		uint64_t id;
		uint64_t parent;
		uint64_t lookups;
		uint64_t opens[FS_READ_WRITE];
		uint32_t type;
		uint32_t removed;
	} numbers;
	const char *name;
};

static const struct state_field node_fields[] = {
	{ STATE_BYTES("numbers", struct saved_node, numbers) },
	{ STATE_STRING("name", struct saved_node, name) },
	{ 0 },
};
static const struct state_table node_table = { .fields = node_fields };

static const struct state_field share_fields[] = {
	{ .name = "single_file", .type = STATE_TYPE_BOOL, .size = sizeof(bool) },
	{ 0 },
};
static const struct state_table share_table = { .fields = share_fields };

struct saving {
	struct fs_server *server;
	struct state_writer *writer;
	struct fs_node **ancestors; /* room for every node */
};

static bool is_open(const struct fs_node *node)
{
	return node->files[0] || node->files[1] || node->files[2];
}

static void write_node(struct state_writer *writer, const struct fs_node *node)
{
	struct saved_node saved = { .numbers = { .id = node->id,
						 .parent = node->parent->id,
						 .lookups = node->lookups,
						 .type = node->identity.type,
						 .removed = node->removed },
				    .name = node->name };

	for (size_t i = 0; i < ARRAY_SIZE(node->files); i++)
		saved.numbers.opens[i] = node->files[i] ? node->files[i]->opens : 0;
	state_save(writer, "node", &node_table, &saved);
}

static void save_with_ancestors(const struct saving *saving, struct fs_node *node)
{
	size_t count = 0;

	for (; node->parent && !node->marked; node = node->parent) {
		node->marked = true;
		saving->ancestors[count++] = node;
	}
	while (count)
		write_node(saving->writer, saving->ancestors[--count]);
}

static int check_findable(struct fs_server *server, struct fs_node *node, struct vmm_error *error)
{
	struct statx status;
	AUTO_CLOSE int fd = fs_open_node(server, node, O_PATH, &status);
	char path[PATH_MAX];

	if (fd >= 0)
		return 0;
	return error_set(error, EBUSY,
			 "the guest has \"%s\" open, which has been deleted or moved, so no restore could find it",
			 fs_node_path(node, path));
}

static int save_needed(const struct saving *saving, struct vmm_error *error)
{
	for (size_t i = 0; i < FS_NODE_BUCKETS; i++) {
		for (struct fs_node *node = saving->server->by_id[i]; node; node = node->next_by_id) {
			int result = is_open(node) ? check_findable(saving->server, node, error) : 0;

			if (result < 0)
				return result;
			if (is_open(node) || node->identity.type == S_IFDIR)
				save_with_ancestors(saving, node);
		}
	}
	return 0;
}

static void save_recent(const struct saving *saving)
{
	struct fs_node *node = TAILQ_LAST(&saving->server->idle_files, fs_node_list);

	for (uint32_t count = 0; node && count < MAX_IDLE_FILES; count++) {
		save_with_ancestors(saving, node);
		node = TAILQ_PREV(node, fs_node_list, idle);
	}
}

int fs_server_save(struct fs_server *server, struct state_writer *writer, struct vmm_error *error)
{
	AUTO_FREE struct fs_node **ancestors = calloc(server->node_count, sizeof(struct fs_node *));
	const struct saving saving = { server, writer, ancestors };
	size_t section;
	int result;

	if (!ancestors)
		return error_no_memory(error);
	state_save(writer, "share", &share_table, &server->single_file);
	section = state_begin(writer, "nodes");
	result = save_needed(&saving, error);
	save_recent(&saving);
	state_end(writer, section);
	for (size_t i = 0; i < FS_NODE_BUCKETS; i++)
		for (struct fs_node *node = server->by_id[i]; node; node = node->next_by_id)
			node->marked = false;

	if (!result && writer->length > MAX_SAVED_BYTES)
		return error_set(error, EFBIG,
				 "the guest knows too many directories for a snapshot; have it write 2 to "
				 "/proc/sys/vm/drop_caches");
	return result;
}

/* Returns 0 if the node's name leads to a file of its type. */
static int find_again(struct fs_server *server, struct fs_node *parent, const struct saved_node *saved,
		      struct fs_identity *identity)
{
	AUTO_CLOSE int directory = -1;
	struct statx status;
	int result;

	if (saved->numbers.removed)
		return -ENOENT;
	if (server->single_file) {
		result = fs_stat(server->fd, "", &status);
	} else {
		directory = fs_open_directory(server, parent, O_PATH);
		result = directory < 0 ? directory : fs_stat_entry(parent, directory, saved->name, &status);
	}
	if (result < 0)
		return result;
	if ((status.stx_mode & S_IFMT) != saved->numbers.type)
		return -ENOENT;
	*identity = fs_identity_of(&status);
	return 0;
}

static int open_again(struct fs_server *server, struct fs_node *node, enum fs_access access, uint64_t opens)
{
	struct statx status;
	int result;

	if (server->read_only && access != FS_READ)
		return -EROFS;
	if (node->identity.type != S_IFREG || node->removed)
		return -ENOENT;
	result = fs_open_node(server, node, fs_access_flags(access), &status);
	if (result >= 0)
		result = fs_file_open(server, node, access, result);
	if (!result)
		node->files[access - 1]->opens = opens;
	return result;
}

static int open_files(struct fs_server *server, struct fs_node *node, const struct saved_node *saved,
		      struct vmm_error *error)
{
	char path[PATH_MAX];

	for (enum fs_access access = FS_READ; access <= FS_READ_WRITE; access++) {
		uint64_t opens = saved->numbers.opens[access - 1];
		int result = opens ? open_again(server, node, access, opens) : 0;

		if (result < 0)
			return error_set(error, -result, "the guest has \"%s\" open, which cannot be opened again: %s",
					 fs_node_path(node, path), error_text(-result));
	}
	return 0;
}

static int load_node(struct fs_server *server, const struct saved_node *saved, struct vmm_error *error)
{
	struct fs_node *parent = fs_node_by_id(server, saved->numbers.parent);
	struct fs_identity identity = { .inode = saved->numbers.id, .type = saved->numbers.type };
	struct fs_node *node;
	bool found;
	int result;

	if (!parent || !saved->name || !fs_name_is_valid(saved->name) || !saved->numbers.id ||
	    fs_node_by_id(server, saved->numbers.id) || server->node_count >= server->max_nodes)
		return error_set(error, EBADMSG, "a saved file is malformed");
	found = find_again(server, parent, saved, &identity) == 0;
	node = fs_node_add(server, saved->numbers.id, &identity);
	if (!node)
		return error_no_memory(error);
	/* A directory that only its children keep has to last until they are here. */
	node->lookups = max_u64(saved->numbers.lookups, 1);
	result = fs_node_move(server, node, parent, saved->name) < 0 ? error_no_memory(error) : 0;
	if (!found)
		fs_node_retire(server, node);
	if (!result)
		result = open_files(server, node, saved, error);
	fs_node_release(server, node);
	return result;
}

int fs_server_load(struct fs_server *server, struct state_reader reader, struct vmm_error *error)
{
	struct state_reader nodes = { 0 };
	struct state_reader record;
	bool single_file = false;
	int result = state_load(reader, "share", &share_table, &single_file, error);

	if (result < 0 || server->fd < 0)
		return result;
	state_find(reader, "nodes", 0, &nodes);
	if (nodes.length && single_file != server->single_file)
		return error_set(error, EINVAL, "the guest has it mounted as a %s", single_file ? "file" : "directory");
	while (!result && state_find(nodes, "node", 0, &record)) {
		const uint8_t *rest = record.bytes + record.length;
		struct saved_node saved;

		result = state_load(nodes, "node", &node_table, &saved, error);
		if (!result)
			result = load_node(server, &saved, error);
		nodes = (struct state_reader){ rest, nodes.length - (size_t)(rest - nodes.bytes) };
	}
	return result;
}
