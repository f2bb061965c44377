#include "vm/snapshot_memory.h"

#include <string.h>

#include "memory/pages.h"
#include "vm/snapshot_diff.h"

#define MARK_MAGIC "vmm-mem"
#define UNFINISHED_MAGIC "vmm-new"

bool snapshot_id_equal(struct snapshot_id a, struct snapshot_id b)
{
	return !memcmp(a.bytes, b.bytes, sizeof(a.bytes));
}

bool snapshot_id_is_none(struct snapshot_id id)
{
	return snapshot_id_equal(id, (struct snapshot_id){ 0 });
}

static bool is_finished(const struct snapshot_mark *mark)
{
	return !memcmp(mark->magic, MARK_MAGIC, sizeof(mark->magic));
}

bool snapshot_mark_is_unfinished(const struct snapshot_mark *mark)
{
	return !memcmp(mark->magic, UNFINISHED_MAGIC, sizeof(mark->magic));
}

bool snapshot_mark_resumes(const struct snapshot_mark *mark, struct snapshot_id from, struct snapshot_id to)
{
	return snapshot_mark_is_unfinished(mark) && snapshot_id_equal(mark->since, from) &&
	       snapshot_id_equal(mark->id, to);
}

int snapshot_mark_read(int fd, struct snapshot_mark *mark, struct vmm_error *error)
{
	int result = fd_read_at(fd, mark, sizeof(*mark), SNAPSHOT_MARK_OFFSET);

	if (result < 0 && result != -ENODATA)
		return error_set(error, -result, "cannot read the memory file: %s", error_text(-result));
	if (result < 0 || !(is_finished(mark) || snapshot_mark_is_unfinished(mark)))
		*mark = (struct snapshot_mark){ 0 };
	return 0;
}

int snapshot_mark_check(const struct snapshot_mark *mark, struct snapshot_id id, struct vmm_error *error)
{
	if (snapshot_mark_is_unfinished(mark))
		return error_set(
			error, EBADMSG,
			"the memory file is unfinished: it was being written in place when its writer stopped; "
			"repeat that snapshot or merge");
	if (!is_finished(mark))
		return error_set(error, EBADMSG, "this is not the memory of a vmm snapshot: it lacks the mark");
	if (!snapshot_id_equal(mark->id, id))
		return error_set(
			error, EBADMSG,
			"the memory and the state file belong to different snapshots; the wrong pair was named, "
			"or a diff was not merged");
	return 0;
}

/* In place, the old state file has to stop matching before any page changes. */
int snapshot_mark_begin(const struct file_draft *draft, const struct snapshot_mark *base, struct snapshot_id id)
{
	struct snapshot_mark mark = { .magic = UNFINISHED_MAGIC, .id = id };
	int result;

	if (!draft->in_place || snapshot_mark_is_unfinished(base))
		return 0;
	if (snapshot_id_is_none(base->since))
		mark.since = base->id;
	result = fd_write_at(draft->fd, &mark, sizeof(mark), SNAPSHOT_MARK_OFFSET);
	return result < 0 ? result : file_sync_data(draft->fd);
}

int snapshot_mark_finish(const struct file_draft *draft, struct snapshot_id id, struct snapshot_id since,
			 const uint64_t *zeroed, uint64_t size)
{
	const struct snapshot_mark mark = { MARK_MAGIC, id, since };
	int result = snapshot_id_is_none(since) ? 0 : diff_write_list(draft->fd, size, zeroed, &mark);

	if (!result && draft->in_place)
		result = file_sync_data(draft->fd);
	return result < 0 ? result : fd_write_at(draft->fd, &mark, sizeof(mark), SNAPSHOT_MARK_OFFSET);
}

/* One memory file on its way to the disk. */
struct dump {
	const struct memory *memory;
	struct file_draft *draft;
	struct snapshot_id id;
	struct snapshot_id since;  /* none if the file is to be whole */
	struct snapshot_mark base; /* of the file that the pages are laid over, or zeros */
	struct diff base_diff;     /* if that is a diff */
};

/* Makes the draft hold what its target does. */
static int keep_contents(struct file_draft *draft, uint64_t size)
{
	return draft->in_place ? 0 : file_clone((struct file_range){ draft->old_fd, 0, size }, draft->fd, 0);
}

static int clear_contents(struct file_draft *draft, uint64_t size)
{
	int result = draft->in_place ? file_resize(draft->fd, 0) : 0;

	return result < 0 ? result : file_resize(draft->fd, size);
}

static int write_pages(const struct dump *dump, uint64_t *pages, enum pages_zeros zeros, const uint64_t *zeroed)
{
	int result = snapshot_mark_begin(dump->draft, &dump->base, dump->id);

	bitmap_clear(pages, SNAPSHOT_MARK_OFFSET / PAGE_BYTES);
	if (!result)
		result = pages_write(dump->memory, pages, zeros, dump->draft->fd);
	if (result < 0)
		return result;
	return snapshot_mark_finish(dump->draft, dump->id, dump->since, zeroed, dump->memory->ram_size);
}

static int write_whole(const struct dump *dump)
{
	const struct memory *memory = dump->memory;
	struct file_draft *draft = dump->draft;
	AUTO_FREE uint64_t *pages = pages_used(memory);
	/* Emptying the file that we run from would take our own memory away. Writing what we see in it does not. */
	bool is_own = draft->in_place && memory->backing == MEMORY_FILE && file_same(memory->file, draft->fd);
	int result = pages ? 0 : -ENOMEM;

	if (!result && !is_own)
		result = clear_contents(draft, memory->ram_size);
	return result < 0 ? result : write_pages(dump, pages, is_own ? PAGES_PUNCH_ZEROS : PAGES_SKIP_ZEROS, NULL);
}

/* The zeros are written out as well, for tools that go by the holes, as Firecracker's rebase-snap does. */
static int write_listed(const struct dump *dump, uint64_t *pages)
{
	const struct memory *memory = dump->memory;
	const struct diff *base = &dump->base_diff;
	uint64_t size = memory->ram_size;
	AUTO_FREE uint64_t *zeroed = pages_of_zeros(memory, pages);

	if (!zeroed)
		return -ENOMEM;
	if (base->zeroed && !base->listed)
		pages_add(zeroed, base->zeroed, size);
	diff_widen(zeroed, size);
	pages_add(pages, zeroed, size);
	if (base->listed)
		pages_add(zeroed, base->zeroed, size);
	diff_leave_out_list(pages, size);
	return write_pages(dump, pages, PAGES_WRITE_ZEROS, zeroed);
}

static int write_changes(const struct dump *dump)
{
	uint64_t size = dump->memory->ram_size;
	AUTO_FREE uint64_t *pages = pages_changed(dump->memory);
	int result;

	if (!pages)
		return -ENOMEM;
	if (snapshot_id_is_none(dump->base.id))
		result = clear_contents(dump->draft, size);
	else
		result = keep_contents(dump->draft, size);
	if (result < 0)
		return result;
	if (snapshot_id_is_none(dump->since))
		return write_pages(dump, pages, PAGES_PUNCH_ZEROS, NULL);
	return write_listed(dump, pages);
}

/* A file with the new id is what an earlier attempt left, and taking the same pages again completes it. */
static bool may_build_on_base(const struct dump *dump)
{
	const struct snapshot_mark *base = &dump->base;

	if (snapshot_mark_is_unfinished(base))
		return snapshot_mark_resumes(base, dump->since, dump->id);
	return snapshot_id_equal(base->id, dump->since) || snapshot_id_equal(base->id, dump->id);
}

/* Looks at what the target holds. If that is a snapshot, the new file builds on whatever it does. */
static int find_base(struct dump *dump, struct vmm_error *error)
{
	const struct file_draft *draft = dump->draft;
	uint64_t size = 0;
	int result = draft->old_fd < 0 ? 0 : snapshot_mark_read(draft->old_fd, &dump->base, error);

	if (result < 0 || snapshot_id_is_none(dump->base.id))
		return result;
	if (fd_size(draft->old_fd, &size) < 0 || size != dump->memory->ram_size || !may_build_on_base(dump))
		return error_set(
			error, EEXIST,
			"a diff cannot be merged into \"%s\", which is not this VM's latest snapshot; name that "
			"one, or a new file",
			draft->target);
	dump->since = is_finished(&dump->base) ? dump->base.since : (struct snapshot_id){ 0 };
	if (snapshot_id_is_none(dump->since))
		return 0;
	result = diff_read(&dump->base_diff, draft->old_fd, draft->target, false, error);
	return !result && dump->base_diff.doubtful ? diff_doubt(draft->target, error) : result;
}

int snapshot_memory_write(const struct memory *memory, struct file_draft *draft, struct snapshot_id id,
			  struct snapshot_id since, struct vmm_error *error)
{
	struct dump dump = { .memory = memory, .draft = draft, .id = id, .since = since };
	int result;

	if (snapshot_id_is_none(since))
		return file_draft_check(draft, write_whole(&dump), error);
	result = find_base(&dump, error);
	if (!result)
		result = file_draft_check(draft, write_changes(&dump), error);
	diff_free(&dump.base_diff);
	return result;
}
