/* A disk's io_uring, which is restricted to a few operations on its image. */
#include "io/disk_internal.h"

#define RING_ENTRIES 64 /* completions that do not fit wait in the kernel */

enum slot { SLOT_CACHED, SLOT_DIRECT, SLOT_COUNT };

int disk_probe_uring(void)
{
	/* A host that allows the call gets as far as finding the parameters missing. */
	int result = io_uring_setup(1, NULL);

	return result == -EFAULT ? 0 : result;
}

static void prepare_transfer(struct io_uring_sqe *entry, const struct disk_request *request, int plain, int vectored)
{
	const struct iov *data = &request->data;
	int slot = request->direct ? SLOT_DIRECT : SLOT_CACHED;

	if (data->count == 1)
		io_uring_prep_rw(plain, entry, slot, data->segments->iov_base, (uint32_t)data->length, request->offset);
	else
		io_uring_prep_rw(vectored, entry, slot, data->segments, data->count, request->offset);
	if (data->length > DISK_INLINE_BYTES && !request->was_cancelled)
		entry->flags |= IOSQE_ASYNC;
}

static void prepare(struct io_uring_sqe *entry, struct disk_request *request)
{
	switch (request->operation) {
	case DISK_READ:
		prepare_transfer(entry, request, IORING_OP_READ, IORING_OP_READV);
		break;
	case DISK_WRITE:
		prepare_transfer(entry, request, IORING_OP_WRITE, IORING_OP_WRITEV);
		break;
	case DISK_FLUSH:
		io_uring_prep_fsync(entry, SLOT_CACHED, IORING_FSYNC_DATASYNC);
		break;
	case DISK_PUNCH_HOLE:
	case DISK_ZERO_RANGE:
		io_uring_prep_rw(IORING_OP_FALLOCATE, entry, SLOT_CACHED, NULL, (uint32_t)disk_fallocate_mode(request),
				 request->offset);
		entry->addr = request->length;
		break;
	}
	entry->flags |= IOSQE_FIXED_FILE;
	io_uring_sqe_set_data(entry, request);
}

bool disk_ring_submit(struct disk *disk)
{
	while (io_uring_sq_ready(&disk->ring))
		if (io_uring_submit(&disk->ring) <= 0)
			return false;
	return true;
}

bool disk_ring_add(struct disk *disk, struct disk_request *request)
{
	if (!io_uring_sq_space_left(&disk->ring) && !disk_ring_submit(disk))
		return false;
	prepare(io_uring_get_sqe(&disk->ring), request);
	disk->in_ring++;
	return true;
}

/* We cancel nothing. The kernel does, if it needs a worker thread and a limit such as pids.max leaves no room. */
static void do_without_worker(struct disk *disk, struct disk_request *request)
{
	bool first_time = !request->was_cancelled;

	disk->lacks_workers = true;
	request->was_cancelled = true;
	if (disk->may_block)
		disk_call(disk, request);
	else if (first_time)
		disk_enqueue(disk, request); /* most filesystems can read without one */
	else
		disk_conclude(disk, request, -ECANCELED);
}

void disk_ring_reap(struct disk *disk, bool wait)
{
	struct io_uring_cqe *completion;

	if (wait && !io_uring_sq_ready(&disk->ring))
		io_uring_wait_cqe(&disk->ring, &completion);
	while (disk->in_ring && !io_uring_peek_cqe(&disk->ring, &completion)) {
		struct disk_request *request = io_uring_cqe_get_data(completion);
		int32_t outcome = completion->res;

		io_uring_cqe_seen(&disk->ring, completion);
		disk->in_ring--;
		if (outcome == -ECANCELED)
			do_without_worker(disk, request);
		else
			disk_conclude(disk, request, outcome);
	}
}

int disk_ring_set_image(struct disk *disk, struct disk_image image)
{
	int files[SLOT_COUNT] = { [SLOT_CACHED] = image.fd, [SLOT_DIRECT] = image.direct_fd };
	int result = io_uring_register_files_update(&disk->ring, 0, files, SLOT_COUNT);

	if (result < 0)
		return result;
	return result == SLOT_COUNT ? 0 : -ENOMEM;
}

int disk_ring_create(struct disk *disk)
{
	static const struct io_uring_restriction rules[] = {
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_READ },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_READV },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_WRITE },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_WRITEV },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_FSYNC },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_FALLOCATE },
		{ .opcode = IORING_RESTRICTION_SQE_FLAGS_REQUIRED, .sqe_flags = IOSQE_FIXED_FILE },
		{ .opcode = IORING_RESTRICTION_SQE_FLAGS_ALLOWED, .sqe_flags = IOSQE_ASYNC },
		{ .opcode = IORING_RESTRICTION_REGISTER_OP, .register_op = IORING_REGISTER_FILES_UPDATE },
	};
	const int files[SLOT_COUNT] = { [SLOT_CACHED] = disk->image.fd, [SLOT_DIRECT] = disk->image.direct_fd };
	const struct ring_setup setup = { RING_ENTRIES, rules, ARRAY_SIZE(rules), files, SLOT_COUNT };

	return ring_create(&disk->ring, &setup);
}
