#include "memory/memory.h"

#include <inttypes.h>
#include <linux/mman.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fd.h"
#include "memory/fill.h"
#include "memory/layout.h"
#include "memory/pages.h"

#define RAM_FLAGS (MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE)
#define MAX_RAM_BYTES (8192 * GIB - HUGE_PAGE_BYTES) /* KVM's largest slot, nearly */

/* Clearing a huge page is faster than faulting in this much of it, and wastes no more than the rest. */
#define DENSE_BYTES (HUGE_PAGE_BYTES / 2)

/* Every run of discarded pages splits the mapping of a file, and a process may only have 65,530 mappings. */
#define MAX_DETACHED_RUNS 8192

size_t pages_bitmap_bytes(uint64_t size)
{
	return align_up(size / PAGE_BYTES, 64) / 8;
}

size_t memory_bitmap_bytes(const struct memory *memory)
{
	return pages_bitmap_bytes(memory->ram_size);
}

/* A child has no use for guest memory, and a core file should not leak it. */
static void keep_to_ourselves(void *host, size_t length)
{
	madvise(host, length, MADV_DONTFORK);
	madvise(host, length, MADV_DONTDUMP);
}

#ifdef __SANITIZE_THREAD__
void AnnotateBenignRaceSized(const char *file, int line, const volatile void *start, size_t size, const char *why);
#endif

/* The guest orders two devices' uses of a page, and ThreadSanitizer cannot see it do so. */
static void hide_from_race_detector(UNUSED const struct memory *memory)
{
#ifdef __SANITIZE_THREAD__
	AnnotateBenignRaceSized(__FILE__, __LINE__, memory->ram, memory->ram_size, "guest memory");
#endif
}

static int map_ram(struct memory *memory, struct vmm_error *error)
{
	uint64_t mib = memory->ram_size / MIB;
	int flags = RAM_FLAGS | MAP_ANONYMOUS;

	/* The spare huge pages serve for alignment, and what is left of them guards both ends. */
	memory->reservation_size = memory->ram_size + 2 * HUGE_PAGE_BYTES;
	memory->reservation =
		mmap(NULL, memory->reservation_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (memory->reservation == MAP_FAILED) {
		memory->reservation = NULL;
		return error_errno(error, "cannot map %" PRIu64 " MiB of guest memory", mib);
	}
	memory->ram = memory->reservation;
	memory->ram += HUGE_PAGE_BYTES - (uintptr_t)memory->reservation % HUGE_PAGE_BYTES;

	/* Reserved now, so that a shortage is an error here and not a SIGBUS later. */
	if (memory->huge_pages == VMM_HUGE_PAGES_2M)
		flags = (flags & ~MAP_NORESERVE) | MAP_HUGETLB | (int)MAP_HUGE_2MB;
	if (mmap(memory->ram, memory->ram_size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
		if (flags & MAP_HUGETLB)
			return error_errno(error, "cannot reserve %" PRIu64 " huge pages; raise vm.nr_hugepages",
					   mib / 2);
		return error_errno(error, "cannot map %" PRIu64 " MiB of guest memory", mib);
	}
	keep_to_ourselves(memory->ram, memory->ram_size);
	hide_from_race_detector(memory);
	if (memory->huge_pages == VMM_HUGE_PAGES_TRANSPARENT &&
	    madvise(memory->ram, memory->ram_size, MADV_HUGEPAGE) < 0)
		return error_errno(error, "this host has no transparent huge pages");
	return 0;
}

int memory_create(struct memory *memory, uint64_t size, enum vmm_huge_pages huge_pages, struct vmm_error *error)
{
	uint64_t low = min_u64(size, MEMORY_HOLE_START);
	int result;

	*memory = (struct memory){ .ram_size = size, .huge_pages = huge_pages };
	if (size > MAX_RAM_BYTES)
		return error_set(error, EINVAL, "a guest can have at most %" PRIu64 " MiB of memory",
				 MAX_RAM_BYTES / MIB);
	memory->dirty = calloc(1, memory_bitmap_bytes(memory));
	result = memory->dirty ? map_ram(memory, error) : error_no_memory(error);
	if (result < 0) {
		memory_destroy(memory);
		return result;
	}

	memory->regions[memory->region_count++] = (struct memory_region){ GPA(0), low, memory->ram, false };
	if (size > low)
		memory->regions[memory->region_count++] =
			(struct memory_region){ GPA(MEMORY_HOLE_END), size - low, memory->ram + low, false };
	memory->ram_region_count = memory->region_count;
	return 0;
}

void memory_destroy(struct memory *memory)
{
	if (memory->reservation)
		munmap(memory->reservation, memory->reservation_size);
	if (memory->backing == MEMORY_FILE)
		fd_close(&memory->file);
	layout_free(memory->layout);
	free(memory->detached);
	free(memory->dirty);
	*memory = (struct memory){ 0 };
}

int memory_map_file(struct memory *memory, int fd, struct vmm_error *error)
{
	memory->detached = calloc(1, memory_bitmap_bytes(memory));
	if (!memory->detached)
		return error_no_memory(error);
	memory->file = fd_duplicate(fd, error);
	if (memory->file < 0)
		return memory->file;
	memory->backing = MEMORY_FILE;
	if (mmap(memory->ram, memory->ram_size, PROT_READ | PROT_WRITE, RAM_FLAGS, fd, 0) == MAP_FAILED)
		return error_errno(error, "cannot map the memory file");
	keep_to_ourselves(memory->ram, memory->ram_size);
	if (memory->huge_pages == VMM_HUGE_PAGES_TRANSPARENT)
		madvise(memory->ram, memory->ram_size, MADV_HUGEPAGE);
	return 0;
}

int memory_set_layout(struct memory *memory, const struct layout *layout, struct vmm_error *error)
{
	struct layout *copy = layout_copy(layout);

	if (copy && !memory->detached)
		memory->detached = calloc(1, memory_bitmap_bytes(memory));
	if (!copy || !memory->detached) {
		layout_free(copy);
		return error_errno(error, "cannot keep the guest's memory");
	}
	layout_free(memory->layout);
	memory->layout = copy;
	return 0;
}

int memory_map_pages(struct memory *memory, uint64_t first, uint64_t end, int fd)
{
	uint64_t offset = first * PAGE_BYTES;

	if (mmap(memory->ram + offset, end * PAGE_BYTES - offset, PROT_READ | PROT_WRITE,
		 fd < 0 ? RAM_FLAGS | MAP_ANONYMOUS : RAM_FLAGS, fd, fd < 0 ? 0 : (off_t)offset) == MAP_FAILED)
		return -error_number();
	for (uint64_t page = first; (page = pages_next(memory->detached, page, end)) < end;)
		bitmap_clear(memory->detached, page);
	return 0;
}

void memory_count_detached(struct memory *memory)
{
	memory->detached_runs = (uint32_t)pages_count_runs(memory->detached, memory->ram_size / PAGE_BYTES);
}

void memory_keep_to_ourselves(const struct memory *memory)
{
	keep_to_ourselves(memory->ram, memory->ram_size);
}

int memory_map_layout(struct memory *memory, struct layout layout, struct vmm_error *error)
{
	const char *problem;
	int result;

	layout.page_count = (uint32_t)(memory->ram_size / PAGE_BYTES);
	problem = layout_check(&layout);
	if (problem)
		return error_set(error, EBADMSG, "the fork is damaged: %s", problem);
	result = memory_set_layout(memory, &layout, error);
	for (uint32_t i = 0; i < layout.run_count && !result; i++)
		if (layout.runs[i].layer != LAYOUT_ZEROS &&
		    memory_map_pages(memory, layout.runs[i].first, layout_run_end(&layout, i),
				     layout.layers[layout.runs[i].layer]) < 0)
			result = error_errno(error, "cannot map the fork's memory");
	memory_keep_to_ourselves(memory);
	return result;
}

const struct memory_region *memory_add_region(struct memory *memory, void *host, uint64_t size, bool read_only)
{
	struct memory_region *region = &memory->regions[memory->region_count++];
	uint64_t start = max_u64(MEMORY_HOLE_END, align_up(region[-1].start.value + region[-1].size, GIB));

	*region = (struct memory_region){ GPA(start), size, host, read_only };
	return region;
}

static const struct memory_region *find_region(const struct memory *memory, struct gpa address, uint64_t length)
{
	for (uint32_t i = 0; i < memory->region_count; i++) {
		const struct memory_region *region = &memory->regions[i];

		if (address.value >= region->start.value &&
		    range_fits(address.value - region->start.value, length, region->size))
			return region;
	}
	return NULL;
}

static bool is_ram(const struct memory *memory, const struct memory_region *region)
{
	return region < memory->regions + memory->ram_region_count;
}

static void mark_dirty(struct memory *memory, uint64_t offset, uint64_t length)
{
	uint64_t end = align_up(offset + length, PAGE_BYTES) / PAGE_BYTES;

	for (uint64_t page = offset / PAGE_BYTES; page < end;) {
		uint64_t count = min_u64(64 - page % 64, end - page);

		memory->dirty[page / 64] |= UINT64_MAX >> (64 - count) << page % 64;
		page += count;
	}
}

void *memory_translate(struct memory *memory, struct gpa address, uint64_t length, enum memory_access access)
{
	const struct memory_region *region = find_region(memory, address, length);
	uint8_t *host;

	if (!region || (access == MEMORY_WRITE && region->read_only))
		return NULL;
	host = region->host + (address.value - region->start.value);
	if (access == MEMORY_WRITE && memory->track_writes && is_ram(memory, region))
		mark_dirty(memory, (uint64_t)(host - memory->ram), length);
	return host;
}

bool memory_read(struct memory *memory, struct gpa address, void *buffer, size_t length)
{
	const void *host = memory_translate(memory, address, length, MEMORY_READ);

	if (host)
		memcpy(buffer, host, length);
	/* Or the compiler could drop the copy and read the guest's bytes again at each use. */
	atomic_signal_fence(memory_order_seq_cst);
	return host;
}

bool memory_write(struct memory *memory, struct gpa address, const void *buffer, size_t length)
{
	void *host = memory_translate(memory, address, length, MEMORY_WRITE);

	if (host)
		memcpy(host, buffer, length);
	return host;
}

/* Narrows a range to the whole blocks within it. Returns false if there are none. */
static bool whole_blocks(uint8_t **host, uint64_t *length, uint64_t block)
{
	uint64_t skipped = align_up((uintptr_t)*host, block) - (uintptr_t)*host;

	if (*length < skipped + block)
		return false;
	*host += skipped;
	*length = align_down(*length - skipped, block);
	return true;
}

void memory_expect_use(struct memory *memory, struct gpa address, uint64_t length)
{
	uint8_t *host = memory_translate(memory, address, length, MEMORY_READ);
	uint64_t start, end;

	if (!host || length < 2 * HUGE_PAGE_BYTES || memory->huge_pages != VMM_HUGE_PAGES_NONE)
		return;
	start = align_down((uint64_t)(host - memory->ram) + DENSE_BYTES - 1, HUGE_PAGE_BYTES);
	end = align_down((uint64_t)(host - memory->ram) + length + HUGE_PAGE_BYTES - DENSE_BYTES, HUGE_PAGE_BYTES);
	madvise(memory->ram + start, min_u64(end, memory->ram_size) - start, MADV_HUGEPAGE);
}

int memory_load(struct memory *memory, struct gpa address, uint64_t length, int fd, uint64_t offset)
{
	uint8_t *host = memory_translate(memory, address, length, MEMORY_WRITE);

	if (!host)
		return -EFAULT;
	memory_expect_use(memory, address, length);
	return fill_from_file(host, length, fd, offset);
}

/* Dropping a private copy would bring the file's contents back, so zeros are mapped over it. */
static int detach_from_file(struct memory *memory, uint8_t *host, uint64_t length)
{
	uint64_t first = (uint64_t)(host - memory->ram) / PAGE_BYTES;
	uint64_t end = first + length / PAGE_BYTES;
	uint64_t last_neighbour = min_u64(end, memory->ram_size / PAGE_BYTES - 1);
	uint32_t joined = 0;
	bool inside = false;

	for (uint64_t page = first ? first - 1 : 0; page <= last_neighbour; page++) {
		bool detached = bitmap_test(memory->detached, page);

		joined += detached && !inside;
		inside = detached;
	}
	if (!joined && memory->detached_runs >= MAX_DETACHED_RUNS)
		return -ENOMEM;
	if (mmap(host, length, PROT_READ | PROT_WRITE, RAM_FLAGS | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
		return -error_number();
	keep_to_ourselves(host, length);
	memory->detached_runs = memory->detached_runs + 1 - joined;
	pages_add_range(memory->detached, first, end);
	return 0;
}

/* Mapping zeros there again would lose the advice to use huge pages. */
static bool is_detached(const struct memory *memory, const uint8_t *host, uint64_t length)
{
	uint64_t first = (uint64_t)(host - memory->ram) / PAGE_BYTES, end = first + length / PAGE_BYTES;

	return pages_next_absent(memory->detached, first, end) == end;
}

int memory_discard(struct memory *memory, struct gpa address, uint64_t length)
{
	const struct memory_region *region = find_region(memory, address, length);
	uint8_t *host;

	if (!region || !is_ram(memory, region))
		return -EFAULT;
	host = memory_translate(memory, address, length, MEMORY_READ);
	if (!whole_blocks(&host, &length, memory->huge_pages == VMM_HUGE_PAGES_2M ? HUGE_PAGE_BYTES : PAGE_BYTES))
		return 0;
	mark_dirty(memory, (uint64_t)(host - memory->ram), length);
	if (memory->detached && !is_detached(memory, host, length))
		return detach_from_file(memory, host, length);
	return madvise(host, length, MADV_DONTNEED) < 0 ? -error_number() : 0;
}
