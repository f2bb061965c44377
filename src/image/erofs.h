/* Turning a tree, whose files' data is already in the image, into an erofs file system. */
#pragma once

#include "image/blocks.h"

/* Afterwards blocks->end is the end of the file system. The same tree and data always give the same bytes. */
int erofs_write(struct blocks *blocks, const struct pool *pool, struct inode *root, struct vmm_error *error);
