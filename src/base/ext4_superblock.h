/* The start of ext4's superblock (Linux's Documentation/filesystems/ext4). */
#pragma once

#include <linux/magic.h>

#include "base/fd.h"

#define EXT4_SUPERBLOCK_OFFSET KIB

struct ext4_superblock {
	uint32_t inodes, blocks, reserved_blocks, free_blocks, free_inodes, first_data_block;
	uint32_t log_block_size, log_cluster_size, group_blocks, group_clusters, group_inodes, times[2];
	uint16_t mounts, max_mounts, magic, state, on_errors, minor_revision;
	uint32_t checks[2], creator, revision, reserved_owner, first_inode;
	uint16_t inode_bytes, group;
	uint32_t compatible, incompatible, read_only_compatible;
	uint8_t uuid[16], label[16], unused[88];
	uint32_t journal_inode, journal_device, last_orphan, hash_seed[4];
	uint8_t hash_version, unused_too[83];
	uint32_t blocks_high, more_high[2], extra_inode_bytes, flags, unused_also[58], spare_groups[2];
};
_Static_assert(offsetof(struct ext4_superblock, hash_version) == 0xfc &&
		       offsetof(struct ext4_superblock, flags) == 0x160,
	       "");
_Static_assert(offsetof(struct ext4_superblock, spare_groups) == 0x24c, "");

/* Returns whether the file starts as ext4 does. */
static inline bool ext4_read_superblock(int fd, struct ext4_superblock *super)
{
	return fd_read_at(fd, super, sizeof(*super), EXT4_SUPERBLOCK_OFFSET) >= 0 && super->magic == EXT4_SUPER_MAGIC;
}
