#include "vm/snapshot_memory.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "boot/boot.h"
#include "memory/pages.h"

#define MARK_MAGIC "vmm-mem"
#define MARK_OFFSET (BOOT_MARK_PAGE.value)

bool snapshot_id_equal(struct snapshot_id a, struct snapshot_id b)
{
	return !memcmp(a.bytes, b.bytes, sizeof(a.bytes));
}

bool snapshot_id_is_none(struct snapshot_id id)
{
	return snapshot_id_equal(id, (struct snapshot_id){ 0 });
}

static bool is_mark(const struct snapshot_mark *mark)
{
	return !memcmp(mark->magic, MARK_MAGIC, sizeof(mark->magic));
}

int snapshot_mark_read(int fd, struct snapshot_mark *mark, struct vmm_error *error)
{
	int result = fd_read_at(fd, mark, sizeof(*mark), MARK_OFFSET);

	if (result < 0 && result != -ENODATA)
		return error_set(error, -result, "cannot read the memory file: %s", error_text(-result));
	if (result < 0 || !is_mark(mark))
		*mark = (struct snapshot_mark){ 0 };
	return 0;
}

int snapshot_mark_check(const struct snapshot_mark *mark, struct snapshot_id id, struct vmm_error *error)
{
	if (!is_mark(mark))
		return error_set(error, EBADMSG, "this is not the memory of a vmm snapshot: it lacks the mark");
	if (!snapshot_id_equal(mark->id, id))
		return error_set(
			error, EBADMSG,
			"the memory and the state file belong to different snapshots; the wrong pair was named, a "
			"diff was not merged, or the writer crashed between the two");
	return 0;
}

static int write_mark(int fd, struct snapshot_id id, struct snapshot_id since)
{
	const struct snapshot_mark mark = { MARK_MAGIC, id, since };

	return fd_write_at(fd, &mark, sizeof(mark), MARK_OFFSET);
}

static int resize(int fd, uint64_t size)
{
	return ftruncate(fd, (off_t)size) < 0 ? -error_number() : 0;
}

/* Makes the draft hold what its target does. */
static int keep_contents(struct file_draft *draft, uint64_t size)
{
	return draft->in_place ? 0 : file_clone((struct file_range){ draft->old_fd, 0, size }, draft->fd, 0);
}

static int clear_contents(struct file_draft *draft, uint64_t size)
{
	int result = draft->in_place ? resize(draft->fd, 0) : 0;

	return result < 0 ? result : resize(draft->fd, size);
}

/* In place, the old state file has to stop matching before any page changes. */
static int write_pages(const struct memory *memory, struct file_draft *draft, uint64_t *pages, enum pages_zeros zeros,
		       struct snapshot_id id, struct snapshot_id since)
{
	int result = write_mark(draft->fd, id, since);

	if (!result && draft->in_place && fdatasync(draft->fd) < 0)
		result = -error_number();
	bitmap_clear(pages, MARK_OFFSET / PAGE_BYTES);
	return result < 0 ? result : pages_write(memory, pages, zeros, draft->fd);
}

static int write_whole(const struct memory *memory, struct file_draft *draft, struct snapshot_id id)
{
	AUTO_FREE uint64_t *pages = pages_used(memory);
	/* Emptying the file that we run from would take our own memory away. Writing what we see in it does not. */
	bool is_own = draft->in_place && memory->backing == MEMORY_FILE && file_same(memory->file, draft->fd);
	int result = pages ? 0 : -ENOMEM;

	if (!result && !is_own)
		result = clear_contents(draft, memory->ram_size);
	if (result < 0)
		return result;
	return write_pages(memory, draft, pages, is_own ? PAGES_PUNCH_ZEROS : PAGES_SKIP_ZEROS, id,
			   (struct snapshot_id){ 0 });
}

/* base is the mark of the file to merge into, or zeros for a new diff. */
static int write_diff(const struct memory *memory, struct file_draft *draft, struct snapshot_id id,
		      struct snapshot_id since, const struct snapshot_mark *base)
{
	AUTO_FREE uint64_t *pages = pages_changed(memory);
	int result;

	if (!pages)
		return -ENOMEM;
	if (is_mark(base))
		since = base->since;
	result = is_mark(base) ? keep_contents(draft, memory->ram_size) : clear_contents(draft, memory->ram_size);
	if (result < 0)
		return result;
	return write_pages(memory, draft, pages, snapshot_id_is_none(since) ? PAGES_PUNCH_ZEROS : PAGES_WRITE_ZEROS, id,
			   since);
}

int snapshot_memory_write(const struct memory *memory, struct file_draft *draft, struct snapshot_id id,
			  struct snapshot_id since, struct vmm_error *error)
{
	struct snapshot_mark base = { 0 };
	uint64_t size = 0;
	int result;

	if (snapshot_id_is_none(since))
		return file_draft_check(draft, write_whole(memory, draft, id), error);
	result = draft->old_fd < 0 ? 0 : snapshot_mark_read(draft->old_fd, &base, error);
	if (result < 0)
		return result;

	/* A file with this very id is what an earlier attempt left, and taking the same pages again completes it. */
	fd_size(draft->old_fd, &size);
	if (is_mark(&base) &&
	    (size != memory->ram_size || !(snapshot_id_equal(base.id, since) || snapshot_id_equal(base.id, id))))
		return error_set(
			error, EEXIST,
			"a diff cannot be merged into \"%s\", which is not this VM's latest snapshot; name that "
			"one, or a new file",
			draft->target);
	return file_draft_check(draft, write_diff(memory, draft, id, since, &base), error);
}

struct layer {
	int fd;
	uint64_t size;
	struct snapshot_mark mark;
};

static void layer_close(struct layer *layer)
{
	fd_close(&layer->fd);
}

static int layer_open(struct layer *layer, const char *path, struct vmm_error *error)
{
	int result;

	layer->fd = fd_open_file(path, O_RDONLY, error);
	result = layer->fd < 0 ? layer->fd : snapshot_mark_read(layer->fd, &layer->mark, error);
	if (result < 0)
		return result;
	if (!is_mark(&layer->mark) || fd_size(layer->fd, &layer->size) < 0)
		return error_set(error, EBADMSG, "\"%s\" is not the memory file of a vmm snapshot", path);
	return 0;
}

static int check_layers(const struct layer *base, const struct layer *diff, const char *diff_path,
			struct vmm_error *error)
{
	if (base->size != diff->size)
		return error_set(error, EINVAL, "the two files differ in size");
	if (snapshot_id_is_none(diff->mark.since))
		return error_set(error, EINVAL, "\"%s\" is a whole snapshot, not a diff", diff_path);
	if (!snapshot_id_equal(diff->mark.since, base->mark.id))
		return error_set(error, EINVAL,
				 "\"%s\" does not follow that base; merge diffs in the order of their making",
				 diff_path);
	return 0;
}

static int merge(const struct layer *base, const struct layer *diff, struct file_draft *draft)
{
	int result = 0;

	if (!file_same(draft->fd, base->fd)) {
		result = resize(draft->fd, 0);
		if (!result)
			result = file_clone((struct file_range){ base->fd, 0, base->size }, draft->fd, 0);
	}
	if (!result)
		result = file_overlay((struct file_range){ diff->fd, 0, diff->size }, draft->fd, 0);
	return result < 0 ? result : write_mark(draft->fd, diff->mark.id, base->mark.since);
}

int vmm_snapshot_merge(const char *base_path, const char *diff_path, const char *output_path, struct vmm_error *error)
{
	__attribute__((cleanup(layer_close))) struct layer base = { .fd = -1 };
	__attribute__((cleanup(layer_close))) struct layer diff = { .fd = -1 };
	AUTO_DRAFT struct file_draft draft = FILE_DRAFT_NONE;
	int result = layer_open(&base, base_path, error);

	if (!result)
		result = layer_open(&diff, diff_path, error);
	if (!result)
		result = check_layers(&base, &diff, diff_path, error);
	if (!result)
		result = file_draft_open(&draft, output_path, error);
	if (!result && file_same(draft.fd, diff.fd))
		result = error_set(error, EINVAL, "the diff cannot be overwritten in place");
	if (!result)
		result = file_draft_check(&draft, merge(&base, &diff, &draft), error);
	if (!result)
		result = file_draft_sync(&draft, error);
	return result < 0 ? result : file_draft_commit(&draft, error);
}
