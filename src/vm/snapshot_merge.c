/* Laying diffs over a memory file. Every input is checked before the first byte is written. */
#include <fcntl.h>

#include "base/sized.h"
#include "memory/pages.h"
#include "vm/snapshot_diff.h"

#define RUN_PAGES 64

struct layer {
	const char *path;
	int fd;
	struct snapshot_mark mark;
	struct diff diff; /* unless it is a whole snapshot */
};

struct merge {
	struct vmm_merge_request request;
	struct layer *layers; /* the base, then the diffs */
	size_t count;
	uint64_t size;
	struct snapshot_id since; /* what the result builds on; none if it is whole */
	uint64_t *zeroed;         /* its list, if it is not */
	uint8_t *buffer;          /* of RUN_PAGES */
	struct file_draft output;
};

/* ---- Checking ---- */

static int open_layer(struct merge *merge, const char *path, struct vmm_error *error)
{
	struct layer *layer = &merge->layers[merge->count++];
	bool is_base = layer == merge->layers;
	uint64_t size;
	int result;

	layer->path = path;
	layer->fd = fd_open_file(path, O_RDONLY, error);
	result = layer->fd < 0 ? layer->fd : snapshot_mark_read(layer->fd, &layer->mark, error);
	if (result < 0)
		return result;
	if (snapshot_id_is_none(layer->mark.id) || fd_size(layer->fd, &size) < 0)
		return error_set(error, EBADMSG, "\"%s\" is not the memory file of a vmm snapshot", path);
	if (size % MIB)
		return error_set(error, EBADMSG, "\"%s\" is truncated", path);
	if (!is_base && size != merge->size)
		return error_set(error, EINVAL, "\"%s\" and \"%s\" differ in size", merge->layers->path, path);
	merge->size = size;
	if (snapshot_mark_is_unfinished(&layer->mark))
		return is_base ? 0 : error_set(error, EBADMSG, "\"%s\" is unfinished: its writer stopped", path);
	if (snapshot_id_is_none(layer->mark.since))
		return is_base ? 0 : error_set(error, EINVAL, "\"%s\" is a whole snapshot, not a diff", path);
	return diff_read(&layer->diff, layer->fd, path, merge->request.trust_holes, error);
}

static int check_order(struct merge *merge, struct vmm_error *error)
{
	const struct layer *base = merge->layers, *end = base + merge->count, *diff = base + 1;

	if (snapshot_mark_resumes(&base->mark, diff->mark.since, end[-1].mark.id))
		diff++;
	else if (snapshot_mark_is_unfinished(&base->mark))
		return error_set(
			error, EBADMSG,
			"\"%s\" is unfinished: it was being written in place when its writer stopped, and these "
			"diffs do not complete it",
			base->path);
	else
		merge->since = base->mark.since;
	for (; diff < end; diff++)
		if (!snapshot_id_equal(diff->mark.since, diff[-1].mark.id))
			return error_set(error, EINVAL,
					 "\"%s\" does not follow \"%s\"; merge diffs in the order of their making",
					 diff->path, diff[-1].path);
	return 0;
}

static int read_pages(const struct merge *merge, const struct layer *layer, uint64_t first, uint64_t count,
		      struct vmm_error *error)
{
	int result = fd_read_at(layer->fd, merge->buffer, count * PAGE_BYTES, first * PAGE_BYTES);

	return result < 0 ? error_set(error, -result, "cannot read \"%s\": %s", layer->path, error_text(-result)) : 0;
}

/* A page of zeros in a doubtful diff may mean zeros or "unchanged". That is the same where all below it is zeros. */
static int check_doubtful_page(const struct merge *merge, const struct layer *diff, uint64_t page,
			       struct vmm_error *error)
{
	int result = read_pages(merge, diff, page, 1, error);

	if (result < 0 || !page_is_zero(merge->buffer))
		return result;
	if (!snapshot_id_is_none(merge->since))
		return diff_doubt(diff->path, error);
	for (const struct layer *below = merge->layers; below < diff && !result; below++) {
		if (below->diff.data && !bitmap_test(below->diff.data, page))
			continue;
		result = read_pages(merge, below, page, 1, error);
		if (!result && !page_is_zero(merge->buffer))
			return diff_doubt(diff->path, error);
	}
	return result;
}

static int check_doubts(const struct merge *merge, struct vmm_error *error)
{
	uint64_t end = merge->size / PAGE_BYTES;
	int result = 0;

	for (const struct layer *layer = merge->layers; layer < merge->layers + merge->count; layer++) {
		if (!layer->diff.doubtful)
			continue;
		for (uint64_t page = 0; !result && (page = pages_next(layer->diff.data, page, end)) < end; page++)
			result = check_doubtful_page(merge, layer, page, error);
	}
	return result;
}

/* Only a VM could supply the further pages that a list with one bit for several pages calls for. */
static int join_lists(struct merge *merge, struct vmm_error *error)
{
	merge->zeroed = calloc(1, pages_bitmap_bytes(merge->size));
	if (!merge->zeroed)
		return error_no_memory(error);
	for (size_t i = 0; i < merge->count; i++)
		pages_add(merge->zeroed, merge->layers[i].diff.zeroed, merge->size);
	if (diff_widen(merge->zeroed, merge->size))
		return error_set(
			error, ENOTSUP,
			"diffs of release 1 of this size merge only into a whole snapshot, and \"%s\" is a diff",
			merge->layers->path);
	return 0;
}

static int open_inputs(struct merge *merge, struct vmm_error *error)
{
	const char *const *paths = merge->request.diff_paths;
	size_t count = 0;
	int result;

	while (paths && paths[count])
		count++;
	if (!merge->request.base_path || !count)
		return error_set(error, EINVAL, "a merge needs a base and at least one diff");
	merge->layers = calloc(1 + count, sizeof(*merge->layers));
	merge->buffer = malloc(RUN_PAGES * PAGE_BYTES);
	if (!merge->layers || !merge->buffer)
		return error_no_memory(error);

	result = open_layer(merge, merge->request.base_path, error);
	for (size_t i = 0; i < count && !result; i++)
		result = open_layer(merge, paths[i], error);
	if (!result)
		result = check_order(merge, error);
	if (!result)
		result = check_doubts(merge, error);
	return result < 0 || snapshot_id_is_none(merge->since) ? result : join_lists(merge, error);
}

static int open_output(struct merge *merge, struct vmm_error *error)
{
	const char *path = merge->request.output_path ? merge->request.output_path : merge->request.base_path;
	int result = file_draft_examine(&merge->output, path, error);

	if (result < 0)
		return result;
	for (size_t i = 1; i < merge->count; i++)
		if (file_same(merge->output.old_fd, merge->layers[i].fd))
			return error_set(error, EBUSY, "\"%s\" is in use as the diff \"%s\"; name another output", path,
					 merge->layers[i].path);
	return file_draft_create(&merge->output, error);
}

/* ---- Writing ---- */

enum action { LEAVE, WRITE, ZERO };

static enum action action_for(const struct layer *layer, uint64_t page, const uint8_t *bytes)
{
	if (!page_is_zero(bytes))
		return WRITE;
	return bitmap_test(layer->diff.zeroed, page) ? ZERO : LEAVE;
}

static int act(const struct merge *merge, enum action action, const uint8_t *bytes, uint64_t first, uint64_t count)
{
	uint64_t offset = first * PAGE_BYTES, length = count * PAGE_BYTES;
	int fd = merge->output.fd;

	if (action == LEAVE)
		return 0;
	if (action == ZERO && snapshot_id_is_none(merge->since) &&
	    !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
		return 0;
	return fd_write_at(fd, bytes, length, offset);
}

/* The pages are in the buffer. */
static int lay_run(const struct merge *merge, const struct layer *layer, uint64_t first, uint64_t count)
{
	int result = 0;

	for (uint64_t done = 0, alike; done < count && !result; done += alike) {
		const uint8_t *bytes = merge->buffer + done * PAGE_BYTES;
		enum action action = action_for(layer, first + done, bytes);

		alike = 1;
		while (done + alike < count &&
		       action_for(layer, first + done + alike, bytes + alike * PAGE_BYTES) == action)
			alike++;
		result = act(merge, action, bytes, first + done, alike);
	}
	return result;
}

static int lay_diff(const struct merge *merge, const struct layer *layer, struct vmm_error *error)
{
	uint64_t *pages = layer->diff.data;
	uint64_t end = merge->size / PAGE_BYTES;
	int result = 0;

	pages_add(pages, layer->diff.zeroed, merge->size);
	if (layer->diff.listed)
		diff_leave_out_list(pages, merge->size);
	for (struct page_run run = { 0 }; !result && pages_next_run(pages, end, RUN_PAGES, &run);) {
		uint64_t count = run.end - run.first;

		result = read_pages(merge, layer, run.first, count, error);
		if (!result)
			result = file_draft_check(&merge->output, lay_run(merge, layer, run.first, count), error);
	}
	return result;
}

/* In place, the copy leaves out the base's mark, so that the output does not look finished before it is. */
static int copy_base(const struct merge *merge, struct snapshot_id id)
{
	const uint64_t rest = SNAPSHOT_MARK_OFFSET + sizeof(struct snapshot_mark);
	const struct file_draft *output = &merge->output;
	const struct layer *base = merge->layers;
	int result;

	if (!output->in_place)
		return file_clone((struct file_range){ base->fd, 0, merge->size }, output->fd, 0);
	if (file_same(output->fd, base->fd))
		return snapshot_mark_begin(output, &base->mark, id);
	result = file_resize(output->fd, 0);
	if (!result)
		result = file_clone((struct file_range){ base->fd, 0, SNAPSHOT_MARK_OFFSET }, output->fd, 0);
	if (!result)
		result = file_clone((struct file_range){ base->fd, rest, merge->size - rest }, output->fd, rest);
	return result;
}

static int write_output(struct merge *merge, struct vmm_error *error)
{
	struct snapshot_id id = merge->layers[merge->count - 1].mark.id;
	struct file_draft *output = &merge->output;
	int result = file_draft_check(output, copy_base(merge, id), error);

	for (size_t i = 1; i < merge->count && !result; i++)
		result = lay_diff(merge, &merge->layers[i], error);
	if (result < 0)
		return result;
	result = snapshot_mark_finish(output, id, merge->since, merge->zeroed, merge->size);
	if (result < 0)
		return file_draft_check(output, result, error);
	result = file_draft_sync(output, error);
	return result < 0 ? result : file_draft_commit(output, error);
}

int vmm_snapshot_merge_all(const struct vmm_merge_request *request, struct vmm_error *error)
{
	struct merge merge = { .output = FILE_DRAFT_NONE };
	int result = sized_copy(&merge.request, sizeof(merge.request), request, "vmm_merge_request", error);

	if (!result)
		result = open_inputs(&merge, error);
	if (!result)
		result = open_output(&merge, error);
	if (!result)
		result = write_output(&merge, error);

	file_draft_close(&merge.output);
	for (size_t i = 0; i < merge.count; i++) {
		fd_close(&merge.layers[i].fd);
		diff_free(&merge.layers[i].diff);
	}
	free(merge.layers);
	free(merge.zeroed);
	free(merge.buffer);
	return result;
}

int vmm_snapshot_merge(const char *base_path, const char *diff_path, const char *output_path, struct vmm_error *error)
{
	const struct vmm_merge_request request = { .size = sizeof(request),
						   .base_path = base_path,
						   .diff_paths = (const char *[]){ diff_path, NULL },
						   .output_path = output_path ? output_path : "" };

	return vmm_snapshot_merge_all(&request, error);
}
