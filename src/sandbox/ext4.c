/*
 * The least that is an ext4 filesystem (Linux's Documentation/filesystems/ext4), so that neither the host nor the image
 * needs mke2fs. Every group but the first and the last is marked uninitialised, and the guest computes its bitmaps when
 * it first needs them. The inode tables and the journal are holes, which read as zeros. What is in brackets is only in
 * a volume: a disk that dies with its VM needs no journal and no spare superblock.
 *
 *	group 0		superblock, descriptors, block bitmap, inode bitmap, inode table, /, /lost+found, [journal]
 *	group 1		[superblock, descriptors,] block bitmap, inode bitmap, inode table
 *	the others	block bitmap, inode bitmap, inode table
 */
#include "sandbox/ext4.h"

#include <endian.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/ext4_superblock.h"
#include "base/fd.h"
#include "base/volume_label.h"

enum {
	BLOCK_BYTES = 4096,
	GROUP_BLOCKS = 8 * BLOCK_BYTES,
	GROUP_INODES = 8192,
	INODE_BYTES = 256,
	OVERHEAD_BLOCKS = 2 + GROUP_INODES * INODE_BYTES / BLOCK_BYTES,
	ROOT_INODE = 2,
	JOURNAL_INODE = 8,
	LOST_INODE = 11, /* the first that is not reserved */
	DIRECTORIES = 2,
	TYPE_DIRECTORY = 2,
	MAX_LOG_BLOCK_SIZE = 6,
	JOURNAL_LEAST = 1024, /* blocks */
	JOURNAL_MOST = 16384,
	INODE_HAS_EXTENTS = 0x80000,
};

enum { INODES_UNINITIALISED = 1, BLOCKS_UNINITIALISED = 2, TABLE_ZEROED = 4 };
enum { COMPAT_JOURNAL = 0x4, COMPAT_XATTR = 0x8, COMPAT_DIR_INDEX = 0x20, COMPAT_SPARSE_SUPER2 = 0x200 };
enum { INCOMPAT_FILETYPE = 0x2, INCOMPAT_RECOVER = 0x4, INCOMPAT_EXTENTS = 0x40, INCOMPAT_64BIT = 0x80 };
enum { ON_ERRORS_GO_ON = 1, ON_ERRORS_READ_ONLY = 2 };
enum { RO_SPARSE_SUPER = 0x1, RO_LARGE_FILE = 0x2, RO_HUGE_FILE = 0x8, RO_GROUP_CHECKSUM = 0x10, RO_DIR_NLINK = 0x20 };

struct descriptor {
	uint32_t block_bitmap, inode_bitmap, inode_table;
	uint16_t free_blocks, free_inodes, directories, flags, unused[4], unused_inodes, checksum;
};

struct inode {
	uint16_t mode, uid;
	uint32_t size, times[4];
	uint16_t gid, links;
	uint32_t sectors, flags, version;
	union {
		uint32_t first_block;
		struct {
			uint16_t magic, entries, room, depth;
			uint32_t generation, first;
			uint16_t length, start_high;
			uint32_t start;
		} extent;
	};
};

/* Big-endian. */
struct journal_superblock {
	uint32_t magic, type, unused, block_bytes, blocks, first, sequence, start, error, features[3];
	uint8_t uuid[16];
	uint32_t users;
};

struct directory_entry {
	uint32_t inode;
	uint16_t length;
	uint8_t name_length, type;
	char name[12];
};

struct layout {
	int fd;
	uint32_t blocks, groups, descriptor_blocks, journal_blocks;
	uint32_t spare_group; /* with a copy of the superblock and the descriptors; or 0 */
	UNTERMINATED uint8_t uuid[16];
};

static uint16_t crc16(uint16_t crc, const void *data, size_t length)
{
	for (const uint8_t *byte = data; length--; byte++) {
		crc ^= *byte;
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0xa001 : 0);
	}
	return crc;
}

static uint32_t group_size(const struct layout *layout, uint32_t group)
{
	return (uint32_t)min_u64(GROUP_BLOCKS, layout->blocks - group * GROUP_BLOCKS);
}

/* The blocks of a group before its bitmaps. */
static uint32_t group_head(const struct layout *layout, uint32_t group)
{
	return !group || group == layout->spare_group ? 1 + layout->descriptor_blocks : 0;
}

static uint32_t group_used(const struct layout *layout, uint32_t group)
{
	return group_head(layout, group) + OVERHEAD_BLOCKS + (group ? 0 : DIRECTORIES + layout->journal_blocks);
}

static uint32_t journal_start(const struct layout *layout)
{
	return group_used(layout, 0) - layout->journal_blocks;
}

static struct descriptor describe(const struct layout *layout, uint32_t group)
{
	uint32_t start = group * GROUP_BLOCKS + group_head(layout, group);
	uint16_t free_inodes = GROUP_INODES - (group ? 0 : LOST_INODE);
	struct descriptor descriptor = {
		.block_bitmap = start,
		.inode_bitmap = start + 1,
		.inode_table = start + 2,
		.free_blocks = (uint16_t)(group_size(layout, group) - group_used(layout, group)),
		.free_inodes = free_inodes,
		.unused_inodes = free_inodes,
		.directories = group ? 0 : DIRECTORIES,
		.flags = TABLE_ZEROED,
	};

	if (group)
		descriptor.flags |= INODES_UNINITIALISED | (group + 1 < layout->groups ? BLOCKS_UNINITIALISED : 0);
	descriptor.checksum = crc16(UINT16_MAX, layout->uuid, sizeof(layout->uuid));
	descriptor.checksum = crc16(descriptor.checksum, &group, sizeof(group));
	descriptor.checksum = crc16(descriptor.checksum, &descriptor, offsetof(struct descriptor, checksum));
	return descriptor;
}

static int put(const struct layout *layout, uint32_t block, size_t offset, const void *data, size_t length)
{
	return fd_write_at(layout->fd, data, length, (uint64_t)block * BLOCK_BYTES + offset);
}

/* The bits past the end are set too. */
static int put_bitmap(const struct layout *layout, uint32_t block, uint32_t used, uint32_t count)
{
	uint64_t bitmap[BLOCK_BYTES / sizeof(uint64_t)];

	memset(bitmap, 0, count / 8);
	memset((char *)bitmap + count / 8, UINT8_MAX, sizeof(bitmap) - count / 8);
	for (uint32_t bit = 0; bit < used; bit++)
		bitmap_set(bitmap, bit);
	return put(layout, block, 0, bitmap, sizeof(bitmap));
}

static int put_groups(const struct layout *layout)
{
	int result = put_bitmap(layout, describe(layout, 0).inode_bitmap, LOST_INODE, GROUP_INODES);

	for (uint32_t group = 0; group < layout->groups && !result; group++) {
		struct descriptor descriptor = describe(layout, group);

		result = put(layout, 1, group * sizeof(descriptor), &descriptor, sizeof(descriptor));
		if (!result && layout->spare_group)
			result = put(layout, layout->spare_group * GROUP_BLOCKS + 1, group * sizeof(descriptor),
				     &descriptor, sizeof(descriptor));
		if (!result && !(descriptor.flags & BLOCKS_UNINITIALISED))
			result = put_bitmap(layout, descriptor.block_bitmap, group_used(layout, group),
					    group_size(layout, group));
	}
	return result;
}

static int put_inode(const struct layout *layout, uint32_t number, const struct inode *inode)
{
	return put(layout, describe(layout, 0).inode_table, (size_t)(number - 1) * INODE_BYTES, inode, sizeof(*inode));
}

static int put_journal(const struct layout *layout)
{
	const struct inode inode = {
		.mode = S_IFREG | 0600,
		.size = layout->journal_blocks * BLOCK_BYTES,
		.links = 1,
		.sectors = layout->journal_blocks * (BLOCK_BYTES / 512),
		.flags = INODE_HAS_EXTENTS,
		.extent = { .magic = 0xf30a,
			    .entries = 1,
			    .room = 4,
			    .length = (uint16_t)layout->journal_blocks,
			    .start = journal_start(layout) },
	};
	struct journal_superblock super = {
		.magic = htobe32(0xc03b3998),
		.type = htobe32(4), /* a superblock of version 2 */
		.block_bytes = htobe32(BLOCK_BYTES),
		.blocks = htobe32(layout->journal_blocks),
		.first = htobe32(1),
		.sequence = htobe32(1),
		.users = htobe32(1),
	};

	memcpy(super.uuid, layout->uuid, sizeof(super.uuid));
	return put_inode(layout, JOURNAL_INODE, &inode) ?: put(layout, journal_start(layout), 0, &super, sizeof(super));
}

static int put_directory(const struct layout *layout, uint32_t number)
{
	bool is_root = number == ROOT_INODE;
	struct inode inode = {
		.mode = S_IFDIR | 0755,
		.size = BLOCK_BYTES,
		.links = is_root ? 3 : 2,
		.sectors = BLOCK_BYTES / 512,
		.first_block = journal_start(layout) - (is_root ? 2 : 1),
	};
	struct directory_entry entries[] = {
		{ number, sizeof(entries[0]), 1, TYPE_DIRECTORY, "." },
		{ ROOT_INODE, sizeof(entries[0]), 2, TYPE_DIRECTORY, ".." },
		{ is_root ? LOST_INODE : 0, BLOCK_BYTES - 2 * sizeof(entries[0]), 10, TYPE_DIRECTORY, "lost+found" },
	};

	return put_inode(layout, number, &inode) ?: put(layout, inode.first_block, 0, entries, sizeof(entries));
}

static int put_superblock(const struct layout *layout)
{
	struct ext4_superblock super = {
		.inodes = layout->groups * GROUP_INODES,
		.blocks = layout->blocks,
		.free_blocks = layout->blocks,
		.free_inodes = layout->groups * GROUP_INODES - LOST_INODE,
		.log_block_size = 2,
		.log_cluster_size = 2,
		.group_blocks = GROUP_BLOCKS,
		.group_clusters = GROUP_BLOCKS,
		.group_inodes = GROUP_INODES,
		.max_mounts = UINT16_MAX,
		.magic = EXT4_SUPER_MAGIC,
		.state = 1, /* clean */
		.on_errors = layout->journal_blocks ? ON_ERRORS_READ_ONLY : ON_ERRORS_GO_ON,
		.revision = 1,
		.first_inode = LOST_INODE,
		.inode_bytes = INODE_BYTES,
		.compatible = COMPAT_XATTR | COMPAT_DIR_INDEX | COMPAT_SPARSE_SUPER2 |
			      (layout->journal_blocks ? COMPAT_JOURNAL : 0),
		.incompatible = INCOMPAT_FILETYPE | INCOMPAT_EXTENTS,
		.read_only_compatible =
			RO_SPARSE_SUPER | RO_LARGE_FILE | RO_HUGE_FILE | RO_GROUP_CHECKSUM | RO_DIR_NLINK,
		.journal_inode = layout->journal_blocks ? JOURNAL_INODE : 0,
		.spare_groups = { layout->spare_group },
		.hash_version = 1, /* half MD4 */
		.flags = 1,        /* hashes take names as signed characters */
	};
	int result;

	for (uint32_t group = 0; group < layout->groups; group++)
		super.free_blocks -= group_used(layout, group);
	memcpy(super.uuid, layout->uuid, sizeof(super.uuid));
	if (layout->journal_blocks)
		memcpy(super.label, VOLUME_LABEL, sizeof(VOLUME_LABEL));
	result = put(layout, 0, EXT4_SUPERBLOCK_OFFSET, &super, sizeof(super));
	if (result < 0 || !layout->spare_group)
		return result;
	/* The copy is never brought up to date, so it does not claim to be clean. */
	super.group = (uint16_t)layout->spare_group;
	super.state = 0;
	return put(layout, layout->spare_group * GROUP_BLOCKS, 0, &super, sizeof(super));
}

int ext4_format(int fd, uint64_t size, enum ext4_use use)
{
	struct layout layout = { .fd = fd, .blocks = (uint32_t)(size / BLOCK_BYTES), .uuid = "vmm scratch disk" };

	/* A last group that could not hold its own tables is left out. */
	if (layout.blocks % GROUP_BLOCKS <= OVERHEAD_BLOCKS)
		layout.blocks -= layout.blocks % GROUP_BLOCKS;
	layout.groups = (layout.blocks + GROUP_BLOCKS - 1) / GROUP_BLOCKS;
	layout.descriptor_blocks =
		(uint32_t)(align_up(layout.groups * sizeof(struct descriptor), BLOCK_BYTES) / BLOCK_BYTES);
	if (use == EXT4_VOLUME) {
		layout.journal_blocks = (uint32_t)min_u64(max_u64(layout.blocks / 64, JOURNAL_LEAST), JOURNAL_MOST);
		layout.spare_group = layout.groups > 2 ? 1 : 0;
		if (getrandom(layout.uuid, sizeof(layout.uuid), 0) < 0)
			return -error_number();
	}
	if (ftruncate(fd, (off_t)size) < 0 || put_superblock(&layout) < 0 || put_groups(&layout) < 0 ||
	    put_directory(&layout, ROOT_INODE) < 0 || put_directory(&layout, LOST_INODE) < 0)
		return -error_number();
	return layout.journal_blocks ? put_journal(&layout) : 0;
}

bool ext4_examine(int fd, struct ext4_summary *summary)
{
	struct ext4_superblock super;
	uint64_t blocks;

	if (!ext4_read_superblock(fd, &super) || super.log_block_size > MAX_LOG_BLOCK_SIZE)
		return false;
	blocks = super.blocks | (super.incompatible & INCOMPAT_64BIT ? (uint64_t)super.blocks_high << 32 : 0);
	summary->bytes = blocks * (KIB << super.log_block_size);
	summary->has_journal = super.compatible & COMPAT_JOURNAL;
	summary->needs_recovery = super.incompatible & INCOMPAT_RECOVER;
	return true;
}
