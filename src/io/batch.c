/*
 * With RWF_NOWAIT a ring does each transfer within the submitting call, or fails it, and keeps nothing for later.
 *
 * The descriptor is not registered, since whatever a ring holds outlives the process by some milliseconds, and the next
 * VM would find its tap busy. So this ring reads and writes any open descriptor, as the IO thread's own filter does.
 */
#include "io/batch.h"

#include <linux/fs.h>
#include <unistd.h>

#include "base/error.h"

void batch_init(struct batch *batch)
{
	static const struct io_uring_restriction rules[] = {
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_READ },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_WRITE },
		/* We need none, but newer kernels allow all of these unless one is named. */
		{ .opcode = IORING_RESTRICTION_REGISTER_OP, .register_op = IORING_REGISTER_PROBE },
	};
	const struct ring_setup setup = { .entries = BATCH_SIZE, .rules = rules, .rule_count = ARRAY_SIZE(rules) };

	batch->has_ring = !ring_create(&batch->ring, &setup);
	batch->saves_calls = batch->has_ring;
}

void batch_destroy(struct batch *batch)
{
	if (batch->has_ring)
		io_uring_queue_exit(&batch->ring);
}

static void run_on_ring(struct io_uring *ring, int fd, int operation, struct batch_item *items, uint32_t count)
{
	struct io_uring_cqe *completion;

	for (uint32_t i = 0; i < count; i++) {
		struct io_uring_sqe *entry = io_uring_get_sqe(ring);

		io_uring_prep_rw(operation, entry, fd, items[i].data, items[i].length, 0);
		entry->rw_flags = RWF_NOWAIT;
		io_uring_sqe_set_data(entry, &items[i]);
	}
	for (int left = io_uring_submit(ring); left > 0;) {
		if (io_uring_wait_cqe(ring, &completion) < 0)
			continue; /* a signal */
		((struct batch_item *)io_uring_cqe_get_data(completion))->result = completion->res;
		io_uring_cqe_seen(ring, completion);
		left--;
	}
}

void batch_run(struct batch *batch, int fd, enum batch_direction direction, struct batch_item *items, uint32_t count)
{
	bool writes = direction == BATCH_WRITE;

	/* It is what a tap says to RWF_NOWAIT before Linux 6.4, and stays in an item that the ring did not take. */
	for (uint32_t i = 0; i < count; i++)
		items[i].result = -EOPNOTSUPP;
	if (batch->saves_calls)
		run_on_ring(&batch->ring, fd, writes ? IORING_OP_WRITE : IORING_OP_READ, items, count);

	for (struct batch_item *item = items; item < items + count; item++) {
		ssize_t result;

		if (item->result != -EOPNOTSUPP)
			continue;
		batch->saves_calls = false;
		result = writes ? write(fd, item->data, item->length) : read(fd, item->data, item->length);
		item->result = result < 0 ? -error_number() : (int32_t)result;
	}
}
