/* A file system's names and attributes, in memory. File data stays on disk, where inode.offset says. */
#pragma once

#include <sys/stat.h>

#include "base/error.h"
#include "image/limits.h"

/* What a directory takes from a later entry of the same name. */
struct metadata {
	int64_t seconds;
	uint32_t nanoseconds;
	uint32_t uid, gid;
	uint32_t mode;
	const uint8_t *attributes; /* the extended ones, as erofs stores them */
	uint32_t attributes_size;
};

struct inode {
	struct metadata metadata;
	uint64_t size;
	uint64_t offset;
	const char *target; /* of a symbolic link */
	uint32_t device;

	/* Of a directory. It is implied if it was made only because a path led through it. */
	bool implied;
	struct inode *parent;
	void *entries;
	uint32_t entry_count;

	struct inode *younger; /* the next that the pool made */

	/* Set by the writer. An inode with no links is not in the image. */
	uint32_t links;
	uint64_t number;
	struct inode *successor;
};

struct tree_child {
	const char *name;
	struct inode *inode;
};

/* Owns the memory of any number of trees, and holds them to the limits. Nothing is freed before pool_free. */
struct pool {
	struct image_limits limits;
	uint64_t entries, bytes;
	struct inode *oldest, *youngest;
	struct allocation *allocations;
};

/* These return NULL on failure, which stands for -ENOMEM. The memory is zeroed. */
void *pool_allocate(struct pool *pool, size_t size, struct vmm_error *error);
char *pool_string(struct pool *pool, const char *text, struct vmm_error *error);
struct inode *pool_inode(struct pool *pool, uint32_t mode, struct vmm_error *error);
struct inode *pool_implied_directory(struct pool *pool, struct vmm_error *error);

void pool_free(struct pool *pool);
#define AUTO_POOL __attribute__((cleanup(pool_free)))

static inline bool is_directory(const struct inode *inode)
{
	return inode && S_ISDIR(inode->metadata.mode);
}

/* A directory's entry, or NULL. */
struct inode *tree_get(const struct inode *directory, const char *name);

/* Adds an entry. It replaces one of the same name, unless both are directories: then only the metadata changes. */
int tree_add(struct pool *pool, struct inode *directory, const char *name, struct inode *inode,
	     struct vmm_error *error);

/* Moves an entry in from a directory that has been cleared, in place of any of the same name. */
int tree_attach(struct inode *directory, struct tree_child *entry, struct vmm_error *error);
void tree_detach(struct inode *directory, const char *name);
void tree_clear(struct inode *directory);

/* The entries in strcmp's order, then NULL. The caller frees the array. Returns NULL if memory is short. */
struct tree_child **tree_children(const struct inode *directory);

/* Both follow symbolic links as if root were the host's. The first starts a relative path at from. */
struct inode *tree_find(struct inode *root, struct inode *from, const char *path);
int tree_make_directories(struct pool *pool, struct inode *root, const char *path, struct inode **directory,
			  struct vmm_error *error);
