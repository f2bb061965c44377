/* Each directory is a balanced search tree, so no choice of names makes it slow. */
#include "image/tree.h"

#include <inttypes.h>
#include <limits.h>
#include <search.h>
#include <string.h>

#define MOST_LINKS 40
#define MOST_STEPS PATH_MAX

static int compare_entries(const void *a, const void *b)
{
	return strcmp(((const struct tree_child *)a)->name, ((const struct tree_child *)b)->name);
}

struct inode *tree_get(const struct inode *directory, const char *name)
{
	struct tree_child **found = tfind(&(struct tree_child){ .name = name }, &directory->entries, compare_entries);

	return found ? (*found)->inode : NULL;
}

int tree_attach(struct inode *directory, struct tree_child *entry, struct vmm_error *error)
{
	struct tree_child **found = tsearch(entry, &directory->entries, compare_entries);

	if (!found)
		return error_no_memory(error);
	if (*found == entry)
		directory->entry_count++;
	(*found)->inode = entry->inode;
	entry->inode->parent = directory;
	return 0;
}

int tree_add(struct pool *pool, struct inode *directory, const char *name, struct inode *inode, struct vmm_error *error)
{
	struct inode *old = tree_get(directory, name);
	size_t length = strlen(name);
	struct tree_child *entry;

	if (++pool->entries > pool->limits.entries)
		return error_set(error, E2BIG,
				 "there are more than %" PRIu64 " entries; --max-entries raises the limit",
				 pool->limits.entries);
	if (length > NAME_MAX)
		return error_set(error, ENAMETOOLONG, "a name is longer than %d bytes", NAME_MAX);
	if (is_directory(old) && is_directory(inode)) {
		old->metadata = inode->metadata;
		old->implied = false;
		return 0;
	}
	entry = pool_allocate(pool, sizeof(*entry) + length + 1, error);
	if (!entry)
		return -ENOMEM;
	entry->name = memcpy(entry + 1, name, length + 1);
	entry->inode = inode;
	return tree_attach(directory, entry, error);
}

void tree_detach(struct inode *directory, const char *name)
{
	if (tdelete(&(struct tree_child){ .name = name }, &directory->entries, compare_entries))
		directory->entry_count--;
}

static void leave_to_pool(UNUSED void *entry)
{
}

void tree_clear(struct inode *directory)
{
	tdestroy(directory->entries, leave_to_pool);
	directory->entries = NULL;
	directory->entry_count = 0;
}

static void append_entry(const void *node, VISIT visit, void *context)
{
	struct tree_child ***end = context;

	if (visit == postorder || visit == leaf)
		*(*end)++ = *(struct tree_child *const *)node;
}

struct tree_child **tree_children(const struct inode *directory)
{
	struct tree_child **list = calloc(directory->entry_count + 1, sizeof(struct tree_child *));
	struct tree_child **end = list;

	if (list)
		twalk_r(directory->entries, append_entry, &end);
	return list;
}

struct walk {
	struct inode *root, *at;
	struct pool *pool; /* if set, missing directories are made */
	unsigned links, steps;
};

static int follow(struct walk *walk, const char *path, struct vmm_error *error);

static int step(struct walk *walk, const char *name, struct vmm_error *error)
{
	struct inode *directory = walk->at, *next;

	if (!is_directory(directory))
		return error_set(error, ENOTDIR, "its path leads through a file");
	if (!strcmp(name, "."))
		return 0;
	if (!strcmp(name, "..")) {
		walk->at = directory == walk->root ? directory : directory->parent;
		return 0;
	}
	next = tree_get(directory, name);
	if (next && next->target)
		return follow(walk, next->target, error);
	if (!next && !walk->pool)
		return -ENOENT;
	walk->at = next ?: pool_implied_directory(walk->pool, error);
	if (!walk->at)
		return -ENOMEM;
	return next ? 0 : tree_add(walk->pool, directory, name, walk->at, error);
}

static int follow(struct walk *walk, const char *path, struct vmm_error *error)
{
	char name[NAME_MAX + 1];

	if (walk->links++ > MOST_LINKS)
		return error_set(error, ELOOP, "its path leads through too many links");
	if (*path == '/')
		walk->at = walk->root;
	for (path += strspn(path, "/"); *path; path += strspn(path, "/")) {
		size_t length = strcspn(path, "/");
		int result;

		if (length > NAME_MAX)
			return error_set(error, ENAMETOOLONG, "a name is longer than %d bytes", NAME_MAX);
		if (++walk->steps > MOST_STEPS)
			return error_set(error, ELOOP, "its path leads through too many directories");
		*(char *)mempcpy(name, path, length) = '\0';
		result = step(walk, name, error);
		if (result < 0)
			return result;
		path += length;
	}
	return 0;
}

struct inode *tree_find(struct inode *root, struct inode *from, const char *path)
{
	struct walk walk = { .root = root, .at = from };

	return follow(&walk, path, NULL) < 0 ? NULL : walk.at;
}

int tree_make_directories(struct pool *pool, struct inode *root, const char *path, struct inode **directory,
			  struct vmm_error *error)
{
	struct walk walk = { .root = root, .at = root, .pool = pool };
	int result = follow(&walk, path, error) ?: step(&walk, ".", error);

	*directory = walk.at;
	return result;
}
