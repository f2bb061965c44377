/* Clearing and copying are bound by one processor's speed. Both threads take huge pages in turn, so a helper that
 * never gets a processor delays nothing but its own end. */
#include "memory/fill.h"

#include "base/fd.h"
#include "base/thread.h"

#define WORTH_A_THREAD (2 * HUGE_PAGE_BYTES)

struct fill {
	struct thread helper;
	uint8_t *to;
	uint64_t length;
	uint64_t offset;
	int fd;
	_Atomic uint64_t next; /* counted from the start of the huge page that holds to */
	_Atomic int result;
};

static void take_turns(struct thread *helper)
{
	struct fill *fill = CONTAINER_OF(helper, struct fill, helper);
	uint64_t skew = (uintptr_t)fill->to % HUGE_PAGE_BYTES;

	while (!fill->result) {
		uint64_t page = atomic_fetch_add(&fill->next, HUGE_PAGE_BYTES);
		uint64_t start = max_u64(page, skew) - skew;
		uint64_t end = min_u64(page + HUGE_PAGE_BYTES - skew, fill->length);
		int result;

		if (start >= end)
			return;
		result = fd_read_at(fill->fd, fill->to + start, end - start, fill->offset + start);
		if (result < 0)
			fill->result = result;
	}
}

int fill_from_file(uint8_t *to, uint64_t length, int fd, uint64_t offset)
{
	struct fill fill = { .helper = { .name = "vmm_load", .role = VMM_THREAD_WORKER, .run = take_turns },
			     .to = to,
			     .length = length,
			     .offset = offset,
			     .fd = fd };

	if (length < WORTH_A_THREAD || !threads_run_in_parallel() ||
	    thread_spawn(&fill.helper, (struct thread_hook){ 0 }, NULL) < 0)
		return fd_read_at(fd, to, length, offset);
	take_turns(&fill.helper);
	thread_join(&fill.helper);
	return fill.result;
}
