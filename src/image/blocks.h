/*
 * The image file, while files' data goes into it. Data is written as it is read, before anyone knows whether a later
 * layer deletes the file. blocks_compact then closes the gaps, so that no trace of a deleted file stays.
 */
#pragma once

#include "image/tree.h"

struct blocks {
	int fd;
	uint64_t end;  /* of what is taken so far, at a block boundary */
	uint64_t room; /* what the limit still allows */
	uint64_t limit;
};

struct blocks blocks_start(int fd, uint64_t limit);

/* Gives a new file, the pool's youngest inode, whole blocks for its size. They read as zeros. */
int blocks_take(struct blocks *blocks, struct inode *file, struct vmm_error *error);
int blocks_write(const struct blocks *blocks, const void *data, size_t size, uint64_t offset, struct vmm_error *error);

/* Sets the file's size to end. */
int blocks_truncate(const struct blocks *blocks, struct vmm_error *error);

/* Keeps only the data of the inodes that have links. */
int blocks_compact(struct blocks *blocks, const struct pool *pool, struct vmm_error *error);

int blocks_refuse_size(uint64_t limit, struct vmm_error *error);
