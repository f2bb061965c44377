/* Reading a tarball into a tree. Names are only ever looked up in trees, never on the host. */
#pragma once

#include "image/blocks.h"
#include "image/stream.h"

struct tar_target {
	struct pool *pool;
	struct blocks *blocks; /* NULL leaves the data in the tarball */
	struct inode *root;
	struct inode *lower; /* NULL, or the layers below, to whose files a hard link may lead */
};

int tar_read(const struct tar_target *target, const struct stream_source *source, struct stream_totals *totals,
	     struct vmm_error *error);

/* Reads only the headers, so each file's offset is that of its data in fd. Returns false if that is not enough, as
 * with a compressed or sparse tarball. */
bool tar_index(struct pool *pool, struct inode *root, int fd);
