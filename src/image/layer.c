/*
 * A layer is read whole before it is applied, so its whiteouts hide only what lies below, wherever they stood in it.
 *
 * An implied directory says nothing about itself. It leaves the metadata of the one below alone, and if a link to a
 * directory is below, its entries go where that leads. Such links are followed last, when the rest is in place.
 */
#include "image/layer.h"

#include <string.h>

#define WHITEOUT ".wh."
#define OPAQUE ".wh..wh..opq"

/* The entries of upper are to go into lower, or with a link into the directory that this entry of lower leads to. */
struct task {
	struct inode *lower, *upper;
	struct tree_child *link;
	struct task *next;
};

/* Lists stand in for recursion, because the archive chooses the depth. */
struct merge {
	struct pool *pool;
	struct inode *root;
	struct task *directories, *links;
};

static int plan(struct merge *merge, struct task task, struct vmm_error *error)
{
	struct task **list = task.link ? &merge->links : &merge->directories;
	struct task *copy = pool_allocate(merge->pool, sizeof(*copy), error);

	if (!copy)
		return -ENOMEM;
	*copy = task;
	copy->next = *list;
	*list = copy;
	return 0;
}

/* The name that an entry hides, or NULL. The device 0:0 is overlayfs's own whiteout. */
static const char *hidden_name(const struct tree_child *entry)
{
	if (!strncmp(entry->name, WHITEOUT, strlen(WHITEOUT)))
		return entry->name + strlen(WHITEOUT);
	return S_ISCHR(entry->inode->metadata.mode) && !entry->inode->device ? entry->name : NULL;
}

static int hide(struct inode *lower, const struct tree_child *whiteout, struct vmm_error *error)
{
	const char *name = hidden_name(whiteout);

	if (!*name || !strcmp(name, ".") || !strcmp(name, ".."))
		return error_set(error, EINVAL, "it holds the invalid whiteout \"%s\"", whiteout->name);
	if (!strcmp(whiteout->name, OPAQUE))
		tree_clear(lower);
	else
		tree_detach(lower, name);
	return 0;
}

/* A directory that is new to the tree is merged with itself, which takes its whiteouts out. */
static int replace(struct merge *merge, struct inode *lower, struct tree_child *entry, struct vmm_error *error)
{
	int result = tree_attach(lower, entry, error);

	if (result < 0 || !is_directory(entry->inode))
		return result;
	return plan(merge, (struct task){ .lower = entry->inode, .upper = entry->inode }, error);
}

static int place(struct merge *merge, struct inode *lower, struct tree_child *entry, struct vmm_error *error)
{
	struct inode *old = tree_get(lower, entry->name), *new = entry->inode;

	if (is_directory(old) && is_directory(new))
		return plan(merge, (struct task){ .lower = old, .upper = new }, error);
	if (old && old->target && new->implied && !tree_get(new, OPAQUE))
		return plan(merge, (struct task){ .lower = lower, .upper = new, .link = entry }, error);
	return replace(merge, lower, entry, error);
}

static int merge_directory(struct merge *merge, struct inode *lower, struct inode *upper, struct vmm_error *error)
{
	AUTO_FREE struct tree_child **entries = tree_children(upper);
	int result = 0;

	if (!entries)
		return error_no_memory(error);
	tree_clear(upper);
	if (!upper->implied)
		lower->metadata = upper->metadata;
	for (struct tree_child **entry = entries; *entry && !result; entry++)
		if (hidden_name(*entry))
			result = hide(lower, *entry, error);
	for (struct tree_child **entry = entries; *entry && !result; entry++)
		if (!hidden_name(*entry))
			result = place(merge, lower, *entry, error);
	return result;
}

static int merge_through_link(struct merge *merge, const struct task *task, struct vmm_error *error)
{
	struct inode *destination = tree_find(merge->root, task->lower, task->link->name);

	if (is_directory(destination))
		return merge_directory(merge, destination, task->upper, error);
	return replace(merge, task->lower, task->link, error);
}

int layer_apply(struct pool *pool, struct inode *root, struct inode *layer, struct vmm_error *error)
{
	struct merge merge = { .pool = pool, .root = root };
	int result = merge_directory(&merge, root, layer, error);

	while (!result && (merge.directories || merge.links)) {
		struct task **list = merge.directories ? &merge.directories : &merge.links;
		const struct task *task = *list;

		*list = task->next;
		if (task->link)
			result = merge_through_link(&merge, task, error);
		else
			result = merge_directory(&merge, task->lower, task->upper, error);
	}
	return result;
}
