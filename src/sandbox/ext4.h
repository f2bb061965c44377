/* Empty ext4 filesystems: the scratch disk that takes a guest's writes, and new volumes. */
#pragma once

#include "base/error.h"

#define EXT4_MIN_BYTES (16 * MIB)
#define EXT4_MAX_BYTES (4096 * GIB)

enum ext4_use { EXT4_SCRATCH, EXT4_VOLUME };

/* Makes the empty file fd a sparse filesystem of that size. For a scratch disk it writes 28 KiB, and 256 bytes more for
 * each GiB. Returns 0 or a negative errno. */
int ext4_format(int fd, uint64_t size, enum ext4_use use);

struct ext4_summary {
	uint64_t bytes;
	bool has_journal;
	bool needs_recovery;
};

/* Returns whether the file starts as ext4 does. */
bool ext4_examine(int fd, struct ext4_summary *summary);
