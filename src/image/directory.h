/* Reading one of the host's directories into a tree. No link is followed. */
#pragma once

#include "image/blocks.h"

struct directory_source {
	int fd;
	uid_t user; /* this user's files become root's, and so do those of the group */
	gid_t group;
	int old_image; /* -1, or a file to leave out, as the new image is */
	bool only_own; /* refuse a file of another user or group */
};

int directory_read(struct pool *pool, struct blocks *blocks, struct inode *root, const struct directory_source *source,
		   struct vmm_error *error);
