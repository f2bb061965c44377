#include "vm/snapshot_diff.h"

#include <string.h>
#include <sys/stat.h>

#include "base/crc32c.h"
#include "boot/low_memory.h"
#include "memory/pages.h"

#define LIST_MAGIC "vmm-zero"
#define LIST_OFFSET (SNAPSHOT_MARK_OFFSET + sizeof(struct snapshot_mark))

/* It lies where the guest is offered no memory, so that the file keeps the size that other tools expect. */
struct list {
	char magic[8];
	uint32_t checksum; /* of the mark, and of all that follows here */
	uint32_t shift;    /* a bit stands for 1 << shift pages */
	uint64_t bits[];
};

static size_t list_bytes(uint64_t size, uint32_t shift)
{
	return sizeof(struct list) + pages_bitmap_bytes(align_up(size, PAGE_BYTES << shift) >> shift);
}

static uint32_t list_shift(uint64_t size)
{
	uint32_t shift = 0;

	while (LIST_OFFSET + list_bytes(size, shift) > LOW_MP_TABLE)
		shift++;
	return shift;
}

static uint32_t list_checksum(const struct list *list, size_t bytes, const struct snapshot_mark *mark)
{
	size_t skipped = offsetof(struct list, shift);

	return crc32c(crc32c(0, mark, sizeof(*mark)), (const char *)list + skipped, bytes - skipped);
}

bool diff_widen(uint64_t *zeroed, uint64_t size)
{
	uint64_t group = BIT(list_shift(size)), count = size / PAGE_BYTES;
	bool widened = false;

	for (uint64_t page = 0; (page = pages_next(zeroed, page, count)) < count;) {
		uint64_t first = align_down(page, group), end = min_u64(first + group, count);

		for (page = first; page < end; page++) {
			widened |= !bitmap_test(zeroed, page);
			bitmap_set(zeroed, page);
		}
	}
	return widened;
}

void diff_leave_out_list(uint64_t *pages, uint64_t size)
{
	uint64_t end = LIST_OFFSET + list_bytes(size, list_shift(size));

	for (uint64_t offset = SNAPSHOT_MARK_OFFSET; offset < end; offset += PAGE_BYTES)
		bitmap_clear(pages, offset / PAGE_BYTES);
}

int diff_write_list(int fd, uint64_t size, const uint64_t *zeroed, const struct snapshot_mark *mark)
{
	uint32_t shift = list_shift(size);
	size_t bytes = list_bytes(size, shift);
	uint64_t count = size / PAGE_BYTES;
	AUTO_FREE struct list *list = calloc(1, bytes);

	if (!list)
		return -ENOMEM;
	memcpy(list->magic, LIST_MAGIC, sizeof(list->magic));
	list->shift = shift;
	for (uint64_t page = 0; (page = pages_next(zeroed, page, count)) < count; page++)
		bitmap_set(list->bits, page >> shift);
	list->checksum = list_checksum(list, bytes, mark);
	return fd_write_at(fd, list, bytes, LIST_OFFSET);
}

/* Returns -EBADMSG for a list that is not this file's. */
static int read_list(struct diff *diff)
{
	uint32_t shift = list_shift(diff->size);
	size_t bytes = list_bytes(diff->size, shift);
	AUTO_FREE struct list *list = malloc(bytes);
	struct snapshot_mark mark;
	int result = list ? fd_read_at(diff->fd, list, bytes, LIST_OFFSET) : -ENOMEM;

	if (!result)
		result = fd_read_at(diff->fd, &mark, sizeof(mark), SNAPSHOT_MARK_OFFSET);
	if (result < 0 || memcmp(list->magic, LIST_MAGIC, sizeof(list->magic)) != 0)
		return result;
	if (list->shift != shift || list->checksum != list_checksum(list, bytes, &mark))
		return -EBADMSG;
	for (uint64_t page = 0; page < diff->size / PAGE_BYTES; page++)
		if (bitmap_test(list->bits, page >> shift))
			bitmap_set(diff->zeroed, page);
	diff->listed = true;
	return 0;
}

/* A filesystem with larger blocks, or a copy that filled the holes, leaves no edge of a hole at an odd page. */
static bool has_exact_holes(const struct diff *diff, const struct stat *status)
{
	if ((uint64_t)status->st_blksize > PAGE_BYTES)
		return false;
	for (uint64_t page = 0; page + 1 < diff->size / PAGE_BYTES; page += 2)
		if (bitmap_test(diff->data, page) != bitmap_test(diff->data, page + 1))
			return true;
	return false;
}

static int find_pages(struct diff *diff, bool trust_holes)
{
	struct stat status;
	int result;

	if (fstat(diff->fd, &status) < 0)
		return -error_number();
	result = fd_size(diff->fd, &diff->size);
	if (result < 0)
		return result;
	diff->data = calloc(1, pages_bitmap_bytes(diff->size));
	diff->zeroed = calloc(1, pages_bitmap_bytes(diff->size));
	if (!diff->data || !diff->zeroed)
		return -ENOMEM;
	result = pages_add_data(diff->data, diff->fd, diff->size);
	if (!result)
		result = read_list(diff);
	if (result < 0 && !(result == -EBADMSG && trust_holes))
		return result;

	if (diff->listed || result == -EBADMSG)
		diff_leave_out_list(diff->data, diff->size);
	diff->doubtful = !diff->listed && !trust_holes && !has_exact_holes(diff, &status);
	bitmap_clear(diff->data, SNAPSHOT_MARK_OFFSET / PAGE_BYTES);
	if (!diff->listed && !diff->doubtful)
		memcpy(diff->zeroed, diff->data, pages_bitmap_bytes(diff->size));
	return 0;
}

int diff_read(struct diff *diff, int fd, const char *path, bool trust_holes, struct vmm_error *error)
{
	int result;

	*diff = (struct diff){ .fd = fd };
	result = find_pages(diff, trust_holes);
	if (result == -EBADMSG)
		return error_set(error, EBADMSG, "\"%s\" is corrupt: the checksum of its list of pages is wrong", path);
	if (result < 0)
		return error_set(error, -result, "cannot read \"%s\": %s", path, error_text(-result));
	return 0;
}

void diff_free(struct diff *diff)
{
	free(diff->data);
	free(diff->zeroed);
}

int diff_doubt(const char *path, struct vmm_error *error)
{
	return error_set(
		error, EBADMSG,
		"\"%s\" is a diff of release 1, in which only a hole means \"unchanged\", and its holes seem to "
		"have been filled or rounded by a copy or by its filesystem. Its zeros could erase good pages. If "
		"you know that its holes are exact, merge it with --trust-holes",
		path);
}
