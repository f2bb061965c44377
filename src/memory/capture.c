/*
 * Three rules keep a long line of forks as cheap as its first. A layer that is mostly out of date is given up, and so
 * is the smallest when there are too many. Short runs are joined when there are too many of those. In each case the
 * pages are copied to the new layer.
 */
#include "memory/capture.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/file.h"
#include "memory/pages.h"

#define COPY_PAGES 16 /* few enough for malloc not to map a buffer of its own each time */
#define MIN_RUNS 1024
#define PAGES_FOR_EACH_RUN 128
#define STALE_SHARE 4 /* a layer is given up when less than one in this many of its pages is in use */

static uint64_t word_count(const struct capture *capture)
{
	return memory_bitmap_bytes(capture->memory) / sizeof(uint64_t);
}

/* Huge pages cannot be mapped over in part, and a page-fault handler's range must stay its own. */
static bool can_adopt(const struct memory *memory)
{
	return memory->huge_pages != VMM_HUGE_PAGES_2M && memory->backing != MEMORY_USERFAULT;
}

static struct layout *first_layout(const struct capture *capture)
{
	const struct memory *memory = capture->memory;
	struct layout_run whole = { .layer = LAYOUT_ZEROS };
	struct layout flat = { .page_count = (uint32_t)(memory->ram_size / PAGE_BYTES),
			       .run_count = 1,
			       .runs = &whole };

	if (capture->pagemap >= 0 && memory->layout)
		return layout_copy(memory->layout);
	if (capture->pagemap >= 0) {
		whole.layer = 0;
		flat.layers[flat.layer_count++] = memory->file;
	}
	return layout_copy(&flat);
}

int capture_open(struct capture *capture, struct memory *memory, struct vmm_error *error)
{
	int fd;

	capture->memory = memory;
	capture->pagemap = memory->layout || memory->backing == MEMORY_FILE ? pages_open_map() : -1;
	capture->stored = calloc(word_count(capture), sizeof(uint64_t));
	capture->pending = calloc(word_count(capture), sizeof(uint64_t));
	capture->taken = calloc(word_count(capture), sizeof(uint64_t));
	if (!capture->stored || !capture->pending || !capture->taken)
		return error_no_memory(error);
	capture->layout = first_layout(capture);
	if (!capture->layout)
		return error_errno(error, "cannot keep the guest's memory");
	fd = file_create_in_memory("the guest's memory", memory->ram_size, error);
	if (fd < 0)
		return fd;
	capture->top = capture->layout->layer_count++;
	capture->layout->layers[capture->top] = fd;
	return 0;
}

uint64_t capture_take_dirty(struct capture *capture)
{
	_Atomic uint64_t *dirty = capture->memory->dirty;
	uint64_t count = 0;

	for (uint64_t word = 0, end = word_count(capture); word < end; word++) {
		uint64_t bits = dirty[word];

		if (!bits)
			continue;
		dirty[word] = 0;
		capture->pending[word] |= bits;
		capture->taken[word] |= bits;
		count += (uint64_t)__builtin_popcountll(bits);
	}
	return count;
}

void capture_begin(struct capture *capture)
{
	const struct memory *memory = capture->memory;

	capture_take_dirty(capture);
	if (memory->detached)
		memcpy(capture->pending, memory->detached, memory_bitmap_bytes(memory));
	else
		memset(capture->pending, 0, memory_bitmap_bytes(memory));
}

/* Writes pages to the new layer, but for zeros where it has a hole. bytes is the first page's. */
static int store(struct capture *capture, const uint8_t *bytes, uint64_t first, uint64_t end)
{
	for (uint64_t page = first; page < end; page++) {
		uint64_t start = page;
		int result;

		while (page < end &&
		       (bitmap_test(capture->stored, page) || !page_is_zero(bytes + (page - first) * PAGE_BYTES)))
			bitmap_set(capture->stored, page++);
		result = fd_write_at(capture->layout->layers[capture->top], bytes + (start - first) * PAGE_BYTES,
				     (page - start) * PAGE_BYTES, start * PAGE_BYTES);
		if (result < 0)
			return result;
	}
	return 0;
}

/* Takes the pages from the guest's memory, and empties the bitmap. */
static int store_pages(struct capture *capture, uint64_t *pages)
{
	uint64_t total = capture->layout->page_count;
	int result = 0;

	for (struct page_run run = { 0 }; !result && pages_next_run(pages, total, UINT64_MAX, &run);)
		result = store(capture, capture->memory->ram + run.first * PAGE_BYTES, run.first, run.end);
	if (!result)
		result = layout_assign(capture->layout, pages, LAYOUT_ZEROS);
	memset(pages, 0, memory_bitmap_bytes(capture->memory));
	return result < 0 ? result : layout_assign(capture->layout, capture->stored, capture->top);
}

/* Moves a run to the new layer. It reads the file, since a hole in a memfd is filled when a mapping is read. */
static int absorb(struct capture *capture, uint32_t index)
{
	struct layout *layout = capture->layout;
	struct layout_run *run = &layout->runs[index];
	uint64_t end = layout_run_end(layout, index);
	AUTO_FREE uint8_t *buffer = NULL;
	int result = 0;

	if (run->layer != LAYOUT_ZEROS && run->layer != capture->top) {
		buffer = malloc(min_u64(COPY_PAGES, end - run->first) * PAGE_BYTES);
		result = buffer ? 0 : -ENOMEM;
	}
	for (uint64_t page = run->first; buffer && page < end && !result; page += COPY_PAGES) {
		uint64_t count = min_u64(COPY_PAGES, end - page);

		result = fd_read_at(layout->layers[run->layer], buffer, count * PAGE_BYTES, page * PAGE_BYTES);
		if (!result)
			result = store(capture, buffer, page, page + count);
	}
	run->layer = capture->top;
	return result;
}

/* A file that has a name stays, whether we use it or not. */
static bool is_stale(int layer, uint64_t pages_in_use)
{
	struct stat status;

	return !fstat(layer, &status) && !status.st_nlink &&
	       pages_in_use * PAGE_BYTES * STALE_SHARE < (uint64_t)status.st_blocks * S_BLKSIZE;
}

/* Leaves room for the next capture's layer. */
static int give_up_layers(struct capture *capture)
{
	struct layout *layout = capture->layout;
	uint32_t pages[LAYOUT_MAX_LAYERS];
	uint32_t smallest = 0;
	uint64_t unwanted = 0;
	int result = 0;

	layout_count(layout, pages);
	for (uint32_t i = 0; i < capture->top; i++) {
		if (is_stale(layout->layers[i], pages[i]))
			unwanted |= BIT(i);
		if (pages[i] < pages[smallest])
			smallest = i;
	}
	if (!unwanted && layout->layer_count == LAYOUT_MAX_LAYERS)
		unwanted = BIT(smallest);
	for (uint32_t i = 0; i < layout->run_count && !result; i++)
		if (layout->runs[i].layer != LAYOUT_ZEROS && (unwanted & BIT(layout->runs[i].layer)))
			result = absorb(capture, i);
	layout_join(layout);
	return result;
}

static bool is_cheap(const struct capture *capture, uint32_t index, uint64_t short_pages)
{
	const struct layout *layout = capture->layout;

	return index < layout->run_count &&
	       (layout->runs[index].layer == capture->top || layout_run_pages(layout, index) <= short_pages);
}

static int limit_runs(struct capture *capture, uint64_t limit)
{
	struct layout *layout = capture->layout;
	int result = 0;

	for (uint64_t pages = 1; layout->run_count > limit && !result; pages += (pages + 1) / 2) {
		for (uint32_t i = 0; i < layout->run_count && !result; i++)
			if (is_cheap(capture, i, pages) &&
			    (is_cheap(capture, i - 1, pages) || is_cheap(capture, i + 1, pages)))
				result = absorb(capture, i);
		layout_join(layout);
	}
	return result;
}

/* A run costs the parent's pause and each child a mapping. Joining runs costs a copy, but outside the pause. */
static uint64_t usual_runs(const struct capture *capture)
{
	return min_u64(max_u64(capture->layout->page_count / PAGES_FOR_EACH_RUN, MIN_RUNS), LAYOUT_MAX_RUNS / 2);
}

/* The pages that may differ from the layout: the VM's own copies or, if there is no telling, all that it uses. */
static int store_changes(struct capture *capture)
{
	AUTO_FREE uint64_t *used = NULL;
	int result;

	if (capture->pagemap >= 0) {
		result = pages_add_private(capture->memory, capture->pending, capture->pagemap);
		return result < 0 ? result : store_pages(capture, capture->pending);
	}
	used = pages_used(capture->memory);
	return used ? store_pages(capture, used) : -ENOMEM;
}

int capture_all(struct capture *capture)
{
	int result = layout_assign(capture->layout, capture->pending, LAYOUT_ZEROS);

	memset(capture->pending, 0, memory_bitmap_bytes(capture->memory));
	if (!result)
		result = store_changes(capture);
	if (!result)
		result = give_up_layers(capture);
	return result < 0 ? result : limit_runs(capture, usual_runs(capture));
}

int capture_taken(struct capture *capture, bool is_last)
{
	int result = store_pages(capture, capture->pending);

	return result < 0 ? result : limit_runs(capture, usual_runs(capture) * (is_last ? 2 : 1));
}

int capture_seal(struct capture *capture, struct vmm_error *error)
{
	struct layout *layout = capture->layout;
	uint32_t pages[LAYOUT_MAX_LAYERS];
	int result = file_seal(layout->layers[capture->top], error);

	layout_count(layout, pages);
	layout_drop_unused(layout);
	capture->top = pages[capture->top] ? layout->layer_count - 1 : LAYOUT_MAX_LAYERS;
	return result;
}

static bool replace_layout(struct capture *capture)
{
	struct memory *memory = capture->memory;
	struct layout *earlier = memory->layout;

	memory->layout = NULL;
	if (memory_set_layout(memory, capture->layout, NULL) < 0) {
		memory->layout = earlier;
		return false;
	}
	capture->earlier = earlier;
	return true;
}

/* A failure may leave the present pages, which are the same, or it may leave a gap. Returns false for a gap. Pages that
 * have been mapped no longer look touched, which is what a diff snapshot goes by unless writes are tracked. */
static bool map_over(struct capture *capture, uint64_t first, uint64_t end, int fd, bool is_tracked)
{
	struct memory *memory = capture->memory;

	if (!is_tracked)
		pages_add_range(capture->taken, first, end);
	if (!memory_map_pages(memory, first, end, fd) ||
	    !madvise(memory->ram + first * PAGE_BYTES, (end - first) * PAGE_BYTES, MADV_NORMAL))
		return true;
	return !memory_map_pages(memory, first, end, fd);
}

/* A page that the guest has cleared is still within a mapping of its old layer, and would keep that whole file. */
static bool map_cleared(struct capture *capture, bool is_tracked)
{
	const struct layout *layout = capture->layout, *earlier = capture->earlier;
	bool is_whole = true;

	for (uint32_t now = 0, then = 0; earlier && now < layout->run_count && is_whole;) {
		uint64_t first = max_u64(layout->runs[now].first, earlier->runs[then].first);
		uint64_t end = min_u64(layout_run_end(layout, now), layout_run_end(earlier, then));

		if (layout->runs[now].layer == LAYOUT_ZEROS && earlier->runs[then].layer != LAYOUT_ZEROS)
			is_whole = map_over(capture, first, end, -1, is_tracked);
		now += layout_run_end(layout, now) == end;
		then += layout_run_end(earlier, then) == end;
	}
	return is_whole;
}

bool capture_adopt(struct capture *capture, bool is_tracked)
{
	const struct layout *layout = capture->layout;
	bool is_whole;

	if (!can_adopt(capture->memory) || !replace_layout(capture))
		return true;
	is_whole = map_cleared(capture, is_tracked);
	for (uint32_t i = 0; i < layout->run_count && is_whole; i++)
		if (layout->runs[i].layer == capture->top)
			is_whole = map_over(capture, layout->runs[i].first, layout_run_end(layout, i),
					    layout->layers[capture->top], is_tracked);
	memory_count_detached(capture->memory);
	return is_whole;
}

void capture_close(struct capture *capture)
{
	struct memory *memory = capture->memory;

	for (uint64_t word = 0, end = capture->taken ? word_count(capture) : 0; word < end; word++)
		if (capture->taken[word])
			memory->dirty[word] |= capture->taken[word];
	if (memory->layout)
		memory_keep_to_ourselves(memory);
	layout_free(capture->earlier);
	layout_free(capture->layout);
	fd_close(&capture->pagemap);
	free(capture->stored);
	free(capture->pending);
	free(capture->taken);
}
