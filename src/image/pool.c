#include <inttypes.h>
#include <string.h>

#include "image/tree.h"

struct allocation {
	struct allocation *next;
	uint64_t memory[];
};

void *pool_allocate(struct pool *pool, size_t size, struct vmm_error *error)
{
	struct allocation *allocation;

	pool->bytes += sizeof(*allocation) + size;
	if (pool->bytes > image_most_memory(&pool->limits)) {
		error_format(error, NULL, 0,
			     "names, links and attributes take more than %" PRIu64
			     " MiB; --max-entries raises the limit",
			     image_most_memory(&pool->limits) / MIB);
		return NULL;
	}
	allocation = calloc(1, sizeof(*allocation) + size);
	if (!allocation) {
		error_format(error, NULL, 0, "out of memory");
		return NULL;
	}
	allocation->next = pool->allocations;
	pool->allocations = allocation;
	return allocation->memory;
}

char *pool_string(struct pool *pool, const char *text, struct vmm_error *error)
{
	size_t size = strlen(text) + 1;
	char *copy = pool_allocate(pool, size, error);

	return copy ? memcpy(copy, text, size) : NULL;
}

struct inode *pool_inode(struct pool *pool, uint32_t mode, struct vmm_error *error)
{
	struct inode *inode = pool_allocate(pool, sizeof(*inode), error);

	if (!inode)
		return NULL;
	inode->metadata.mode = mode;
	if (pool->youngest)
		pool->youngest->younger = inode;
	else
		pool->oldest = inode;
	pool->youngest = inode;
	return inode;
}

struct inode *pool_implied_directory(struct pool *pool, struct vmm_error *error)
{
	struct inode *directory = pool_inode(pool, S_IFDIR | 0755, error);

	if (directory)
		directory->implied = true;
	return directory;
}

void pool_free(struct pool *pool)
{
	for (struct inode *inode = pool->oldest; inode; inode = inode->younger)
		tree_clear(inode);
	while (pool->allocations) {
		struct allocation *allocation = pool->allocations;

		pool->allocations = allocation->next;
		free(allocation);
	}
	*pool = (struct pool){ .limits = pool->limits };
}
