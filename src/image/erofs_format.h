/* The part of erofs that we write, from Linux's Documentation/filesystems/erofs.rst and fs/erofs/erofs_fs.h. Numbers
 * are little-endian, as the host's are. */
#pragma once

#include <assert.h>

#include "base/util.h"

#define EROFS_BLOCK_BITS 12
#define EROFS_BLOCK BIT(EROFS_BLOCK_BITS)
#define EROFS_SUPERBLOCK_OFFSET 1024

struct erofs_superblock {
	uint32_t magic;
	uint32_t checksum;
	uint32_t compatible_features;
	uint8_t block_bits;
	uint8_t extra_slots;
	uint16_t root_number;
	uint64_t inode_count;
	uint64_t seconds;
	uint32_t nanoseconds;
	uint32_t block_count;
	uint32_t inodes_block;
	uint32_t shared_attributes_block;
	uint8_t uuid[16];
	char volume_name[16];
	uint8_t unused[48];
};
static_assert(sizeof(struct erofs_superblock) == 128, "the superblock's size");

/* An inode's number is its distance from inodes_block, in slots. */
#define EROFS_SLOT 32

#define EROFS_FORMAT_EXTENDED 1
#define EROFS_FORMAT_INLINE (2 << 1) /* the data follows the attributes, in the same block */

/* Its extended attributes follow it. */
struct erofs_inode {
	uint16_t format;
	uint16_t attribute_units; /* 0 for none; the header counts as one */
	uint16_t mode;
	uint16_t unused;
	uint64_t size;
	uint32_t block_or_device;
	uint32_t serial;
	uint32_t uid, gid;
	int64_t seconds;
	uint32_t nanoseconds;
	uint32_t links;
	uint8_t reserved[16];
};
static_assert(sizeof(struct erofs_inode) == 64, "the extended inode's size");

#define EROFS_ATTRIBUTES_HEADER 12 /* all zeros, when no attribute is shared */
#define EROFS_ATTRIBUTE_UNIT 4

/* The name without its prefix follows, and then the value. */
struct erofs_attribute {
	uint8_t name_length;
	uint8_t index;
	uint16_t value_size;
};

enum erofs_attribute_index {
	EROFS_INDEX_USER = 1,
	EROFS_INDEX_ACL_ACCESS = 2,
	EROFS_INDEX_ACL_DEFAULT = 3,
	EROFS_INDEX_TRUSTED = 4,
	EROFS_INDEX_SECURITY = 6,
};

/* Each block of a directory holds some of these and then their names, with nothing between the names. They are sorted
 * by name across the blocks, "." and ".." included. */
struct erofs_entry {
	uint64_t number;
	uint16_t name_offset;
	uint8_t type;
	uint8_t unused;
} __attribute__((packed));

enum erofs_type {
	EROFS_FILE = 1,
	EROFS_DIRECTORY,
	EROFS_CHARACTER,
	EROFS_BLOCK_DEVICE,
	EROFS_FIFO,
	EROFS_SOCKET,
	EROFS_LINK
};

/* Linux's 32-bit form, with 12 bits of major and 20 of minor number. */
static inline uint32_t erofs_device(uint32_t major_number, uint32_t minor_number)
{
	return (minor_number & 0xff) | (major_number & 0xfff) << 8 | (minor_number & 0xfff00) << 12;
}
