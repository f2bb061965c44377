/* The file is the snapshot's mark, as the memory file has it, then a bit for each page that was used, and then one for
 * each that was written. Release 1 left the last part out. */
#include "vm/working_set.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "kvm/prefault.h"
#include "memory/pages.h"
#include "vm/file_use.h"
#include "vm/machine.h"

/* The kernel reads no more than a device's read-ahead window for one call, and this is its default. */
#define ADVICE_PAGES 32

/* Linux drops the pages of a file that were used together at about the same time, so a few stand for all. */
static bool is_cached(const struct memory *memory, const uint64_t *pages)
{
	uint64_t total = memory->ram_size / PAGE_BYTES;
	struct page_run run = { 0 };
	uint8_t resident = 1;

	for (uint32_t i = 0; (resident & 1) && pages_next_run(pages, total, ADVICE_PAGES, &run); i++)
		if (i % 64 == 0 && mincore(memory->ram + run.first * PAGE_BYTES, PAGE_BYTES, &resident) < 0)
			return false;
	return resident & 1;
}

static void advise(const struct memory *memory, const uint64_t *pages)
{
	uint64_t total = memory->ram_size / PAGE_BYTES;

	for (struct page_run run = { 0 }; pages_next_run(pages, total, ADVICE_PAGES, &run);)
		posix_fadvise(memory->file, (off_t)(run.first * PAGE_BYTES),
			      (off_t)((run.end - run.first) * PAGE_BYTES), POSIX_FADV_WILLNEED);
}

void working_set_free(struct working_set *set)
{
	free(set->used);
	free(set->written);
}

int working_set_read(struct working_set *set, const struct memory *memory, struct snapshot_id id, const char *path,
		     bool is_to_be_mapped, struct vmm_error *error)
{
	size_t size = memory_bitmap_bytes(memory);
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);
	struct snapshot_mark mark;

	if (fd < 0)
		return fd;
	*set = (struct working_set){ malloc(size), calloc(1, size) };
	if (!set->used || !set->written)
		return error_no_memory(error);
	if (fd_read_at(fd, &mark, sizeof(mark), 0) < 0 || snapshot_mark_check(&mark, id, NULL) < 0 ||
	    fd_read_at(fd, set->used, size, sizeof(mark)) < 0)
		return error_set(error, EBADMSG, "\"%s\" is not a working set of this snapshot; record one anew", path);
	(void)!fd_read_at(fd, set->written, size, sizeof(mark) + size);
	if (!is_to_be_mapped || !is_cached(memory, set->used))
		advise(memory, set->used);
	return 0;
}

/* It needs Linux 5.14. */
static void populate(const struct memory *memory, const uint64_t *pages, int advice)
{
	uint64_t total = memory->ram_size / PAGE_BYTES;

	for (struct page_run run = { 0 }; pages_next_run(pages, total, UINT64_MAX, &run);)
		if (madvise(memory->ram + run.first * PAGE_BYTES, (run.end - run.first) * PAGE_BYTES, advice) < 0)
			return;
}

static struct gpa address_of(uint64_t page)
{
	uint64_t offset = page * PAGE_BYTES;

	return GPA(offset < MEMORY_HOLE_START ? offset : offset - MEMORY_HOLE_START + MEMORY_HOLE_END);
}

/* KVM maps a page as writable only if we have our own copy of it already. */
void working_set_map(const struct working_set *set, const struct memory *memory, const struct kvm *kvm,
		     const struct kvm_vcpu *vcpu)
{
	uint64_t total = memory->ram_size / PAGE_BYTES;

	populate(memory, set->written, MADV_POPULATE_WRITE);
	if (!kvm_can_prefault(kvm)) {
		populate(memory, set->used, MADV_POPULATE_READ);
		return;
	}
	for (struct page_run run = { 0 }; pages_next_run(set->used, total, UINT64_MAX, &run);)
		kvm_prefault(vcpu, address_of(run.first), (run.end - run.first) * PAGE_BYTES);
}

static int write_set(const struct memory *memory, struct file_draft *draft, struct vmm_error *error)
{
	size_t size = memory_bitmap_bytes(memory);
	__attribute__((cleanup(working_set_free))) struct working_set set = { .written = calloc(1, size) };
	AUTO_CLOSE int pagemap = pages_open_map();
	struct snapshot_mark mark;
	int result = set.written ? snapshot_mark_read(memory->file, &mark, error) : error_no_memory(error);

	if (!result)
		result = pages_mapped(memory, &set.used, error);
	if (result < 0)
		return result;
	if (pages_add_private(memory, set.written, pagemap) < 0)
		return error_set(error, EIO, "cannot tell which pages the guest has written");
	result = fd_write_at(draft->fd, &mark, sizeof(mark), 0);
	if (!result)
		result = fd_write_at(draft->fd, set.used, size, sizeof(mark));
	if (!result)
		result = fd_write_at(draft->fd, set.written, size, sizeof(mark) + size);
	return file_draft_check(draft, result, error);
}

int vmm_snapshot_record(struct vmm *vm, const char *working_set_path, struct vmm_error *error)
{
	AUTO_DRAFT struct file_draft draft = FILE_DRAFT_NONE;
	int result;

	if (vm->state == VMM_NOT_STARTED || vm->machine->memory.backing != MEMORY_FILE)
		return error_set(error, EINVAL, "only a VM that was restored from a memory file has a working set");
	result = vm_examine_output(vm, &draft, working_set_path, FILE_AS_WORKING_SET, error);
	if (!result)
		result = file_draft_create(&draft, error);
	if (!result)
		result = write_set(&vm->machine->memory, &draft, error);
	if (!result)
		result = file_draft_sync(&draft, error);
	return result < 0 ? result : file_draft_commit(&draft, error);
}
