/* The image builder, on archives with valid checksums and hostile names, links, sizes and JSON. Each image that it
 * makes is read back. */
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include "image/convert.h"
#include "image/erofs_format.h"
#include "tests/fuzz/support/input.h"

#define RECORD 512
#define ARCHIVE_BYTES (512 * KIB)
#define HASH "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
#define PICK(input, array) (array)[input_below(input, ARRAY_SIZE(array))]

struct archive_bytes {
	size_t size;
	uint8_t bytes[ARCHIVE_BYTES];
};

struct header {
	char name[100], mode[8], uid[8], gid[8], size[12], time[12], checksum[8], type, link[100], magic[8], rest[247];
};

/* Whether the input has set bytes of its own choice, so that a file's contents are not known. */
static bool is_wild;

static void append(struct archive_bytes *archive, struct header *header, const void *data, size_t size)
{
	unsigned sum = 0;

	if (archive->size + RECORD + align_up(size, RECORD) > ARCHIVE_BYTES)
		return;
	memset(header->checksum, ' ', sizeof(header->checksum));
	for (size_t i = 0; i < RECORD; i++)
		sum += ((const uint8_t *)header)[i];
	snprintf(header->checksum, sizeof(header->checksum), "%06o", sum);
	memcpy(archive->bytes + archive->size, header, RECORD);
	memset(archive->bytes + archive->size + RECORD, 0, align_up(size, RECORD));
	memcpy(archive->bytes + archive->size + RECORD, data, size);
	archive->size += RECORD + align_up(size, RECORD);
}

static struct header header_for(const char *name, char type, size_t size)
{
	struct header header = { .mode = "755", .type = type, .magic = "ustar" };

	snprintf(header.name, sizeof(header.name), "%s", name);
	snprintf(header.size, sizeof(header.size), "%o", (unsigned)size);
	return header;
}

static void add_file(struct archive_bytes *archive, const char *name, const void *data, size_t size)
{
	struct header header = header_for(name, '0', size);

	append(archive, &header, data, size);
}

static void make_path(struct input *input, char path[100])
{
	static const char *const names[] = {
		"a", "b", "c", "-", "etc", "..", "", ".wh.a", ".wh.b", ".wh..wh..opq", "."
	};

	*path = '\0';
	for (uint32_t count = 1 + input_below(input, 4); count; count--)
		path = stpcpy(stpcpy(path, PICK(input, names)), count > 1 ? "/" : "");
}

static void add_pax_header(struct input *input, struct archive_bytes *layer)
{
	static const char *const keys[] = {
		"SCHILY.xattr.user.a",
		"SCHILY.xattr.security.capability",
		"SCHILY.xattr.trusted.overlay.x",
		"LIBARCHIVE.xattr.user.a",
		"path",
		"linkpath",
		"mtime",
		"size",
		"GNU.sparse.map",
		"GNU.sparse.realsize",
	};
	char text[4 * 5100];
	struct header header;
	size_t size = 0;

	for (uint32_t count = 1 + input_below(input, 4); count; count--) {
		uint32_t key = input_below(input, ARRAY_SIZE(keys));
		size_t length = input_one_in(input, 4) ? input_below(input, 5000) : input_below(input, 16);

		size += (size_t)sprintf(text + size, "%04zu %s=", strlen(keys[key]) + length + 7, keys[key]);
		memset(text + size, 'x', length);
		input_fill(input, text + size, min_u64(length, 16));
		size += length;
		text[size++] = '\n';
		is_wild |= key >= 7;
	}
	header = header_for("pax", 'x', size);
	append(layer, &header, text, size);
}

/* A file is filled with its owner's number. */
static void add_entry(struct input *input, struct archive_bytes *layer)
{
	static const char types[] = { '0', '0', '0', '5', '5', '2', '2', '1', '3', '6' };
	static const size_t sizes[] = { 1, 0, 4096, 4097, 9000 };
	char type = PICK(input, types), data[9000];
	size_t size = type == '0' ? PICK(input, sizes) : 0;
	struct header header = header_for("", type, size);
	uint32_t owner = 1 + input_below(input, 255);

	make_path(input, header.name);
	make_path(input, header.link);
	snprintf(header.uid, sizeof(header.uid), "%o", owner);
	memset(data, (int)owner, size);
	if (input_one_in(input, 8))
		add_pax_header(input, layer);
	if (input_one_in(input, 32)) {
		input_fill(input, (char *)&header + input_below(input, RECORD - 8), 8);
		is_wild = true;
	}
	append(layer, &header, data, size);
}

static void gzip(struct input *input, struct archive_bytes *archive)
{
	static uint8_t packed[ARCHIVE_BYTES];
	z_stream stream = { .next_in = archive->bytes,
			    .avail_in = (uInt)archive->size,
			    .next_out = packed,
			    .avail_out = sizeof(packed) };

	FUZZ_CHECK(deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS + 16, 1, Z_DEFAULT_STRATEGY) == Z_OK);
	deflate(&stream, Z_FINISH);
	archive->size = stream.total_out;
	deflateEnd(&stream);
	if (input_one_in(input, 8))
		input_fill(input, packed + input_below(input, (uint32_t)archive->size), 1);
	memcpy(archive->bytes, packed, archive->size);
}

static void make_layer(struct input *input, struct archive_bytes *layer)
{
	layer->size = 0;
	for (uint32_t count = input_below(input, 12); count; count--)
		add_entry(input, layer);
	if (input_one_in(input, 8))
		gzip(input, layer);
}

/* Now and then the input's own text takes the place of a part. */
static void add_json(struct input *input, struct archive_bytes *archive, const char *name, const char *valid)
{
	char text[1024];
	size_t size = strlen(valid), start, cut, more;

	if (!input_one_in(input, 8)) {
		add_file(archive, name, valid, size);
		return;
	}
	start = input_below(input, (uint32_t)size);
	cut = input_below(input, (uint32_t)(size - start + 1));
	more = input_below(input, 64);
	input_fill(input, mempcpy(text, valid, start), more);
	memcpy(text + start + more, valid + start + cut, size - start - cut);
	add_file(archive, name, text, size - cut + more);
}

static void make_image(struct input *input, struct archive_bytes *archive)
{
	static struct archive_bytes layer;

	archive->size = 0;
	for (char name[] = "0"; *name < '3'; ++*name) {
		make_layer(input, &layer);
		add_file(archive, name, layer.bytes, layer.size);
	}
	add_json(input, archive, "config",
		 "{\"os\":\"linux\",\"config\":{\"Env\":[\"A=\\n\"],\"Cmd\":\"a\"},\"rootfs\":{}}");
	add_file(archive, "blobs/sha256/" HASH, "", 0);
	add_file(archive, "oci-layout", "", 0);
	if (input_one_in(input, 8))
		add_json(input, archive, "index.json",
			 "{\"manifests\":[{\"digest\":\"sha256:" HASH "\",\"platform\":{}},{}]}");
	else if (input_one_in(input, 8))
		add_json(input, archive, "manifest.json",
			 "{\"config\":{\"digest\":\"sha256:" HASH "\"},\"layers\":[]}");
	else
		add_json(input, archive, "manifest.json",
			 "[{\"Config\":\"config\",\"RepoTags\":[\"a:b\"],\"Layers\":[\"0\",\"1\",\"2\"]}]");
	if (input_one_in(input, 8))
		gzip(input, archive);
}

struct image {
	const uint8_t *bytes;
	uint64_t size, inodes;
};

static const uint8_t *at(const struct image *image, uint64_t offset, uint64_t size)
{
	FUZZ_CHECK(range_fits(offset, size, image->size));
	return image->bytes + offset;
}

static void check_inode(const struct image *image, uint64_t number, uint64_t parent);

static void check_entries(const struct image *image, const uint8_t *block, size_t size, uint64_t self, uint64_t parent)
{
	const struct erofs_entry *entries = (const void *)block;
	size_t count = entries->name_offset / sizeof(*entries);
	char name[NAME_MAX + 1], previous[NAME_MAX + 1] = "";

	for (size_t i = 0; i < count; i++) {
		size_t end = i + 1 < count ? entries[i + 1].name_offset : size;

		FUZZ_CHECK(entries[i].name_offset < end && end <= size);
		snprintf(name, sizeof(name), "%.*s", (int)(end - entries[i].name_offset),
			 block + entries[i].name_offset);
		FUZZ_CHECK(strcmp(previous, name) < 0 && !strchr(name, '/'));
		strcpy(previous, name);
		if (!strcmp(name, ".") || !strcmp(name, ".."))
			FUZZ_CHECK(entries[i].number == (name[1] ? parent : self));
		else
			check_inode(image, entries[i].number, self);
	}
}

static void check_inode(const struct image *image, uint64_t number, uint64_t parent)
{
	uint64_t offset = image->inodes + number * EROFS_SLOT;
	const struct erofs_inode *inode = (const void *)at(image, offset, sizeof(*inode));
	uint64_t attributes = inode->attribute_units ? 8 + 4 * (uint64_t)inode->attribute_units : 0;
	uint64_t start = inode->block_or_device * EROFS_BLOCK;
	const uint8_t *data;

	FUZZ_CHECK(inode->links);
	if (inode->format & EROFS_FORMAT_INLINE) {
		start = offset + sizeof(*inode) + attributes;
		FUZZ_CHECK(!S_ISREG(inode->mode) && start % EROFS_BLOCK + inode->size <= EROFS_BLOCK);
	}
	if (!inode->size)
		return;
	data = at(image, start, inode->size);
	for (uint64_t done = 0; S_ISDIR(inode->mode) && done < inode->size; done += EROFS_BLOCK)
		check_entries(image, data + done, min_u64(inode->size - done, EROFS_BLOCK), number, parent);
	for (uint64_t i = 0; S_ISREG(inode->mode) && inode->uid && !is_wild && i < align_up(inode->size, EROFS_BLOCK);
	     i += 63)
		FUZZ_CHECK(data[i] == (i < inode->size ? inode->uid : 0));
}

static void check_image(int fd)
{
	const struct erofs_superblock *superblock;
	struct image image;
	void *mapping;

	FUZZ_CHECK(!fd_size(fd, &image.size) && image.size % HUGE_PAGE_BYTES == 0);
	image.bytes = mapping = mmap(NULL, image.size, PROT_READ, MAP_SHARED, fd, 0);
	FUZZ_CHECK(mapping != MAP_FAILED);
	superblock = (const void *)at(&image, EROFS_SUPERBLOCK_OFFSET, sizeof(*superblock));
	image.inodes = superblock->inodes_block * EROFS_BLOCK;
	check_inode(&image, superblock->root_number, superblock->root_number);
	munmap(mapping, image.size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct archive_bytes archive;
	struct input input = { data, size };
	AUTO_CLOSE int source = memfd_create("source", MFD_CLOEXEC);
	AUTO_CLOSE int output = memfd_create("image", MFD_CLOEXEC);
	struct image_progress progress = { 0 };
	struct conversion conversion = {
		.source = { .fd = source },
		.tag = input_one_in(&input, 16) ? "a:b" : NULL,
		.output = output,
		.limits = { .entries = input_one_in(&input, 16) ? 8 : 1000, .size = MIB },
		.progress = &progress,
	};
	struct vmm_error error = { 0 };

	is_wild = false;
	if (input_one_in(&input, 4))
		make_layer(&input, &archive);
	else
		make_image(&input, &archive);
	FUZZ_CHECK(!fd_write_at(source, archive.bytes, archive.size, 0));
	if (image_convert(&conversion, &error) < 0)
		FUZZ_CHECK(error.message[0]);
	else
		check_image(output);
	return 0;
}
