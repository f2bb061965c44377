/* The file is the snapshot's mark, as the memory file has it, and then a bit for each page. */
#include "vm/working_set.h"

#include <fcntl.h>

#include "memory/pages.h"
#include "vm/file_use.h"
#include "vm/machine.h"

/* The kernel reads no more than a device's read-ahead window for one call, and this is its default. */
#define ADVICE_PAGES 32

static void advise(const struct memory *memory, const uint64_t *pages)
{
	uint64_t total = memory->ram_size / PAGE_BYTES;

	for (uint64_t first = 0, count; first < total; first += max_u64(count, 1)) {
		for (count = 0; count < ADVICE_PAGES && first + count < total && bitmap_test(pages, first + count);)
			count++;
		if (count)
			posix_fadvise(memory->file, (off_t)(first * PAGE_BYTES), (off_t)(count * PAGE_BYTES),
				      POSIX_FADV_WILLNEED);
	}
}

int working_set_prefetch(const struct memory *memory, struct snapshot_id id, const char *path, struct vmm_error *error)
{
	AUTO_FREE uint64_t *pages = malloc(memory_bitmap_bytes(memory));
	AUTO_CLOSE int fd = pages ? fd_open_file(path, O_RDONLY, error) : error_no_memory(error);
	struct snapshot_mark mark;

	if (fd < 0)
		return fd;
	if (fd_read_at(fd, &mark, sizeof(mark), 0) < 0 || snapshot_mark_check(&mark, id, NULL) < 0 ||
	    fd_read_at(fd, pages, memory_bitmap_bytes(memory), sizeof(mark)) < 0)
		return error_set(error, EBADMSG, "\"%s\" is not a working set of this snapshot; record one anew", path);
	advise(memory, pages);
	return 0;
}

static int write_set(const struct memory *memory, struct file_draft *draft, struct vmm_error *error)
{
	AUTO_FREE uint64_t *pages = NULL;
	struct snapshot_mark mark;
	int result = snapshot_mark_read(memory->file, &mark, error);

	if (!result)
		result = pages_mapped(memory, &pages, error);
	if (result < 0)
		return result;
	result = fd_write_at(draft->fd, &mark, sizeof(mark), 0);
	if (!result)
		result = fd_write_at(draft->fd, pages, memory_bitmap_bytes(memory), sizeof(mark));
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
