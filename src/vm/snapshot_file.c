#include "vm/snapshot_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "base/crc32c.h"
#include "vm/device_place.h"

#define MAGIC "vmmstate"
#define MAX_RECORDS_BYTES (16 * MIB)

struct header {
	char magic[8];
	uint32_t version;
	uint32_t checksum; /* of all that follows it, up to the end of the records */
	uint64_t records_length;
	uint64_t file_length;
};

static const struct state_field summary_fields[] = {
	{ STATE_BYTES("id", struct snapshot_summary, id) },
	{ STATE_STRING("written_by", struct snapshot_summary, written_by) },
	{ STATE_STRING("cpu_vendor", struct snapshot_summary, cpu_vendor) },
	{ STATE_BYTES("created", struct snapshot_summary, created) },
	{ STATE_BYTES("tsc_khz", struct snapshot_summary, tsc_khz) },
	{ STATE_BYTES("panic_flag", struct snapshot_summary, panic_flag) },
	{ STATE_BOOL("pic_only", struct snapshot_summary, pic_only) },
	{ STATE_BOOL("diff", struct snapshot_summary, diff) },
	{ 0 },
};

static const char *validate_summary(const void *object)
{
	const struct snapshot_summary *summary = object;

	if (!summary->written_by || !summary->cpu_vendor || snapshot_id_is_none(summary->id))
		return "a name or the id is missing";
	return NULL;
}

const struct state_table snapshot_summary_table = { summary_fields, validate_summary };

static const struct state_field place_fields[] = {
	{ STATE_BYTES("address", struct device_place, address) },
	{ STATE_BYTES("line", struct device_place, line) },
	{ 0 },
};
const struct state_table snapshot_place_table = { place_fields, NULL };

static const struct state_field image_fields[] = {
	{ .name = "size", .type = STATE_TYPE_BYTES, .size = sizeof(uint64_t) },
	{ 0 },
};
const struct state_table snapshot_image_table = { image_fields, NULL };

static uint32_t checksum(const struct header *header, struct state_reader records)
{
	size_t skipped = offsetof(struct header, records_length);
	uint32_t crc = crc32c(0, (const char *)header + skipped, sizeof(*header) - skipped);

	return crc32c(crc, records.bytes, records.length);
}

static int write_parts(int fd, struct state_reader records, const struct file_range *images, size_t image_count)
{
	struct header header = { .version = VMM_SNAPSHOT_VERSION, .records_length = records.length };
	int result = file_resize(fd, 0);

	memcpy(header.magic, MAGIC, sizeof(header.magic));
	header.file_length = sizeof(header) + records.length;
	for (size_t i = 0; i < image_count && !result; i++) {
		uint64_t offset = align_up(header.file_length, SNAPSHOT_IMAGE_ALIGNMENT);

		result = file_clone(images[i], fd, offset);
		header.file_length = offset + images[i].length;
	}
	header.checksum = checksum(&header, records);
	if (!result)
		result = fd_write_at(fd, records.bytes, records.length, sizeof(header));
	return result < 0 ? result : fd_write_at(fd, &header, sizeof(header), 0);
}

int snapshot_file_write(struct file_draft *draft, struct state_reader records, const struct file_range *images,
			size_t image_count, struct vmm_error *error)
{
	return file_draft_check(draft, write_parts(draft->fd, records, images, image_count), error);
}

static bool is_firecrackers(const struct header *header)
{
	static const uint8_t magic[] = { 0x64, 0x86, 0x84, 0x19, 0x10, 0x07 };

	return memmem(header, sizeof(*header), magic, sizeof(magic));
}

static int check_header(const struct header *header, uint64_t size, struct vmm_error *error)
{
	if (memcmp(header->magic, MAGIC, sizeof(header->magic)) != 0) {
		if (is_firecrackers(header))
			return error_set(error, EBADMSG,
					 "it is a Firecracker snapshot, which vmm cannot load; boot the guest with vmm "
					 "and take a new one");
		return error_set(error, EBADMSG, "it is not the state file of a vmm snapshot");
	}
	if (size < sizeof(*header))
		return error_set(error, EBADMSG, "it is truncated");
	if (header->version < 1 || header->version > VMM_SNAPSHOT_VERSION)
		return error_set(error, ENOTSUP, "its format has version %u, and this release reads up to version %d",
				 header->version, VMM_SNAPSHOT_VERSION);
	if (size != header->file_length)
		return error_set(error, EBADMSG, "it is truncated or corrupt: it has %" PRIu64 " bytes, not %" PRIu64,
				 size, header->file_length);
	if (header->records_length > min_u64(MAX_RECORDS_BYTES, size - sizeof(*header)))
		return error_set(error, EBADMSG, "it is corrupt: the length of its records is impossible");
	return 0;
}

int snapshot_file_read(struct snapshot_file *file, struct vmm_error *error)
{
	struct header header = { 0 };
	uint64_t size, end;
	int result = fd_size(file->fd, &size);

	if (!result)
		result = fd_read_at(file->fd, &header, min_u64(size, sizeof(header)), 0);
	if (result < 0)
		return error_set(error, -result, "%s", error_text(-result));
	result = check_header(&header, size, error);
	if (result < 0)
		return result;

	file->buffer = malloc(header.records_length + 1);
	result = file->buffer ? fd_read_at(file->fd, file->buffer, header.records_length, sizeof(header)) : -ENOMEM;
	if (result < 0)
		return error_set(error, -result, "%s", error_text(-result));
	file->version = header.version;
	file->records = (struct state_reader){ file->buffer, header.records_length };
	if (checksum(&header, file->records) != header.checksum)
		return error_set(error, EBADMSG, "it is corrupt: its checksum is wrong");
	end = sizeof(header) + header.records_length;
	file->images = (struct file_range){ file->fd, end, size - end };
	return state_load(file->records, "snapshot", &snapshot_summary_table, &file->summary, error);
}

int snapshot_file_open(struct snapshot_file *file, const char *path, struct vmm_error *error)
{
	*file = (struct snapshot_file){ .fd = -1 };
	if (!path)
		return error_set(error, EINVAL, "the state file's path is needed");
	file->fd = fd_open_file(path, O_RDONLY, error);
	if (file->fd < 0)
		return file->fd;
	return error_prefix(error, snapshot_file_read(file, error), "cannot read \"%s\"", path);
}

void snapshot_file_close(struct snapshot_file *file)
{
	fd_close(&file->fd);
	free(file->buffer);
	file->buffer = NULL;
}

bool snapshot_file_next_image(struct snapshot_file *file, uint64_t size, struct file_range *image)
{
	struct file_range *rest = &file->images;
	uint64_t padding = align_up(rest->offset, SNAPSHOT_IMAGE_ALIGNMENT) - rest->offset;

	if (!range_fits(padding, size, rest->length))
		return false;
	*image = (struct file_range){ rest->fd, rest->offset + padding, size };
	rest->offset += padding + size;
	rest->length -= padding + size;
	return true;
}
