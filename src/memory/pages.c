#include "memory/pages.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "base/file.h"
#include "base/pagemap.h"
#include "memory/layout.h"

#define CHUNK_PAGES 4096 /* asked about in one call */

#define PAGEMAP "/proc/self/pagemap"
#define PAGEMAP_PRESENT BIT(63)
#define PAGEMAP_SWAPPED BIT(62)
#define PAGEMAP_FILE BIT(61)

static uint64_t page_count(const struct memory *memory)
{
	return memory->ram_size / PAGE_BYTES;
}

void pages_add_range(uint64_t *pages, uint64_t first, uint64_t end)
{
	for (uint64_t page = first; page < end; page++)
		bitmap_set(pages, page);
}

void pages_add(uint64_t *pages, const uint64_t *more, uint64_t size)
{
	for (size_t word = 0; word < pages_bitmap_bytes(size) / sizeof(*pages); word++)
		pages[word] |= more[word];
}

static uint64_t next_bit(const uint64_t *pages, uint64_t page, uint64_t end, uint64_t flip)
{
	for (; page < end; page = align_down(page, 64) + 64) {
		uint64_t bits = (pages[page / 64] ^ flip) >> page % 64;

		if (bits)
			return min_u64(page + (uint64_t)__builtin_ctzll(bits), end);
	}
	return end;
}

uint64_t pages_next(const uint64_t *pages, uint64_t page, uint64_t end)
{
	return next_bit(pages, page, end, 0);
}

uint64_t pages_next_absent(const uint64_t *pages, uint64_t page, uint64_t end)
{
	return next_bit(pages, page, end, UINT64_MAX);
}

bool pages_next_run(const uint64_t *pages, uint64_t total, uint64_t longest, struct page_run *run)
{
	run->first = pages_next(pages, run->end, total);
	run->end = pages_next_absent(pages, run->first, run->first + min_u64(longest, total - run->first));
	return run->end > run->first;
}

uint64_t pages_count_runs(const uint64_t *pages, uint64_t end)
{
	uint64_t count = 0;

	for (struct page_run run = { 0 }; pages_next_run(pages, end, UINT64_MAX, &run);)
		count++;
	return count;
}

bool page_is_zero(const uint8_t *bytes)
{
	/* Always read here first. A page that a dead fault handler owes us then stops a thread that signals can reach.
	 */
	return !*(const volatile uint8_t *)bytes && !memcmp(bytes, bytes + 1, PAGE_BYTES - 1);
}

static bool add_resident(const struct memory *memory, uint64_t *pages, uint64_t first, uint64_t count)
{
	uint8_t resident[CHUNK_PAGES];

	if (mincore(memory->ram + first * PAGE_BYTES, count * PAGE_BYTES, resident) < 0)
		return false;
	for (uint64_t i = 0; i < count; i++)
		if (resident[i] & 1)
			bitmap_set(pages, first + i);
	return true;
}

int pages_open_map(void)
{
	return open(PAGEMAP, O_RDONLY | O_CLOEXEC);
}

/* Leaves out the pages whose entries have a bit of unless. */
static bool add_mapped(const struct memory *memory, uint64_t *pages, uint64_t first, int pagemap, uint64_t unless)
{
	uint64_t entries[CHUNK_PAGES];
	uint64_t count = min_u64(CHUNK_PAGES, page_count(memory) - first);
	uint64_t position = (uintptr_t)memory->ram / PAGE_BYTES + first;

	if (fd_read_at(pagemap, entries, count * sizeof(*entries), position * sizeof(*entries)) < 0)
		return false;
	for (uint64_t i = 0; i < count; i++)
		if ((entries[i] & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED)) && !(entries[i] & unless))
			bitmap_set(pages, first + i);
	return true;
}

/* mincore is quick and needs no /proc, which a jail lacks, but it takes a page in swap for an untouched one. Where
 * neither way can tell, every page counts. */
static void add_touched(const struct memory *memory, uint64_t *pages)
{
	struct sysinfo host;
	bool may_swap = sysinfo(&host) < 0 || host.totalswap;
	AUTO_CLOSE int pagemap = may_swap ? pages_open_map() : -1;

	for (uint64_t first = 0; first < page_count(memory); first += CHUNK_PAGES) {
		uint64_t count = min_u64(CHUNK_PAGES, page_count(memory) - first);

		if (!(may_swap ? add_mapped(memory, pages, first, pagemap, 0)
			       : add_resident(memory, pages, first, count)))
			pages_add_range(pages, first, first + count);
	}
}

int pages_add_data(uint64_t *pages, int fd, uint64_t size)
{
	uint64_t offset = 0, length;
	int result;

	for (; (result = file_next_data(fd, &offset, &length, size)) > 0; offset += length)
		pages_add_range(pages, offset / PAGE_BYTES, align_up(offset + length, PAGE_BYTES) / PAGE_BYTES);
	return result;
}

static bool add_files(const struct memory *memory, uint64_t *pages)
{
	for (uint32_t i = 0; memory->layout && i < memory->layout->layer_count; i++)
		if (pages_add_data(pages, memory->layout->layers[i], memory->ram_size) < 0)
			return false;
	return memory->backing != MEMORY_FILE || pages_add_data(pages, memory->file, memory->ram_size) == 0;
}

uint64_t *pages_used(const struct memory *memory)
{
	uint64_t *pages = calloc(1, memory_bitmap_bytes(memory));

	if (!pages)
		return NULL;
	if (memory->backing == MEMORY_USERFAULT || !add_files(memory, pages))
		pages_add_range(pages, 0, page_count(memory));
	else
		add_touched(memory, pages);
	return pages;
}

uint64_t *pages_changed(const struct memory *memory)
{
	uint64_t *pages = calloc(1, memory_bitmap_bytes(memory));

	if (!pages)
		return NULL;
	for (size_t word = 0; word < memory_bitmap_bytes(memory) / sizeof(*pages); word++)
		pages[word] = memory->dirty[word];
	if (!memory->track_writes)
		add_touched(memory, pages);
	return pages;
}

uint64_t *pages_of_zeros(const struct memory *memory, const uint64_t *among)
{
	uint64_t *pages = calloc(1, memory_bitmap_bytes(memory));
	uint64_t end = page_count(memory);

	for (uint64_t page = 0; pages && (page = pages_next(among, page, end)) < end; page++)
		if (page_is_zero(memory->ram + page * PAGE_BYTES))
			bitmap_set(pages, page);
	return pages;
}

int pages_mapped(const struct memory *memory, uint64_t **pages, struct vmm_error *error)
{
	AUTO_CLOSE int pagemap = pages_open_map();

	if (pagemap < 0)
		return error_errno(error, "cannot open " PAGEMAP);
	*pages = calloc(1, memory_bitmap_bytes(memory));
	if (!*pages)
		return error_no_memory(error);
	for (uint64_t first = 0; first < page_count(memory); first += CHUNK_PAGES)
		if (!add_mapped(memory, *pages, first, pagemap, 0))
			return error_set(error, EIO, "cannot read " PAGEMAP);
	return 0;
}

/* This passes over what is not mapped, which in a large guest is nearly everything. */
static bool scan_private(const struct memory *memory, uint64_t *pages, int pagemap)
{
	struct pagemap_range ranges[512];
	uint64_t base = (uintptr_t)memory->ram;
	struct pagemap_scan scan = { .size = sizeof(scan),
				     .start = base,
				     .end = base + memory->ram_size,
				     .ranges = (uintptr_t)ranges,
				     .range_count = ARRAY_SIZE(ranges),
				     .inverted = PAGEMAP_IS_FILE,
				     .all_of = PAGEMAP_IS_FILE,
				     .any_of = PAGEMAP_IS_PRESENT | PAGEMAP_IS_SWAPPED };

	for (; scan.start < scan.end; scan.start = scan.walk_end) {
		int count = ioctl(pagemap, PAGEMAP_SCAN_REQUEST, &scan);

		if (count < 0 || scan.walk_end <= scan.start)
			return false;
		for (int i = 0; i < count; i++)
			pages_add_range(pages, (ranges[i].start - base) / PAGE_BYTES,
					(ranges[i].end - base) / PAGE_BYTES);
	}
	return true;
}

int pages_add_private(const struct memory *memory, uint64_t *pages, int pagemap)
{
	if (scan_private(memory, pages, pagemap))
		return 0;
	for (uint64_t first = 0; first < page_count(memory); first += CHUNK_PAGES)
		if (!add_mapped(memory, pages, first, pagemap, PAGEMAP_FILE))
			return -EIO;
	return 0;
}

void pages_mark_clean(struct memory *memory)
{
	for (size_t word = 0; word < memory_bitmap_bytes(memory) / sizeof(uint64_t); word++)
		if (memory->dirty[word])
			memory->dirty[word] = 0;
}

enum action { LEAVE, WRITE, PUNCH };

static enum action action_for(const struct memory *memory, const uint64_t *pages, uint64_t page, enum pages_zeros zeros)
{
	if (!bitmap_test(pages, page))
		return LEAVE;
	if (!page_is_zero(memory->ram + page * PAGE_BYTES) || zeros == PAGES_WRITE_ZEROS)
		return WRITE;
	return zeros == PAGES_PUNCH_ZEROS ? PUNCH : LEAVE;
}

static int act(const struct memory *memory, enum action action, uint64_t first, uint64_t end, int fd)
{
	uint64_t offset = first * PAGE_BYTES, length = (end - first) * PAGE_BYTES;

	if (action == LEAVE)
		return 0;
	if (action == PUNCH && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
		return 0;
	return fd_write_at(fd, memory->ram + offset, length, offset);
}

int pages_write(const struct memory *memory, const uint64_t *pages, enum pages_zeros zeros, int fd)
{
	enum action running = LEAVE;
	uint64_t first = 0;

	for (uint64_t page = 0; page < page_count(memory); page += pages[page / 64] ? 1 : 64) {
		enum action action = action_for(memory, pages, page, zeros);
		int result;

		if (action == running)
			continue;
		result = act(memory, running, first, page, fd);
		if (result < 0)
			return result;
		running = action;
		first = page;
	}
	return act(memory, running, first, page_count(memory), fd);
}
