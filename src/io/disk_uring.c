/* The io_uring engine. Its ring is restricted to a few operations on registered files. */
#include "io/disk_engine.h"
#include "io/ring.h"

#define RING_ENTRIES 64 /* completions that do not fit wait in the kernel */

/* A cached transfer runs within the submitting call, so one this large goes to the kernel's workers. */
#define INLINE_LIMIT (2 * MIB)

struct uring {
	struct disk_engine engine;
	struct io_uring ring;
};

int disk_probe_uring(void)
{
	/* A host that allows the call gets as far as finding the parameters missing. */
	int result = io_uring_setup(1, NULL);

	return result == -EFAULT ? 0 : result;
}

static void prepare_transfer(struct io_uring_sqe *entry, const struct disk_request *request, int plain, int vectored)
{
	const struct iov *data = &request->data;
	int slot = (int)request->file->slot;

	if (data->count == 1)
		io_uring_prep_rw(plain, entry, slot, data->segments->iov_base, (uint32_t)data->length, request->offset);
	else
		io_uring_prep_rw(vectored, entry, slot, data->segments, data->count, request->offset);
	if (data->length > INLINE_LIMIT)
		entry->flags |= IOSQE_ASYNC;
}

static void prepare(struct io_uring_sqe *entry, struct disk_request *request)
{
	int slot = (int)request->file->slot;

	switch (request->operation) {
	case DISK_READ:
		prepare_transfer(entry, request, IORING_OP_READ, IORING_OP_READV);
		break;
	case DISK_WRITE:
		prepare_transfer(entry, request, IORING_OP_WRITE, IORING_OP_WRITEV);
		break;
	case DISK_FLUSH:
		io_uring_prep_fsync(entry, slot, IORING_FSYNC_DATASYNC);
		break;
	case DISK_PUNCH_HOLE:
	case DISK_ZERO_RANGE:
		io_uring_prep_rw(IORING_OP_FALLOCATE, entry, slot, NULL, (uint32_t)disk_fallocate_mode(request),
				 request->offset);
		entry->addr = request->length;
		break;
	}
	entry->flags |= IOSQE_FIXED_FILE;
	io_uring_sqe_set_data(entry, request);
}

static bool uring_submit(struct disk_engine *engine)
{
	struct io_uring *ring = &CONTAINER_OF(engine, struct uring, engine)->ring;

	while (engine->queued.first || io_uring_sq_ready(ring)) {
		struct io_uring_sqe *entry;

		while (engine->queued.first && (entry = io_uring_get_sqe(ring)))
			prepare(entry, disk_list_take(&engine->queued));
		if (io_uring_submit(ring) <= 0)
			return false;
	}
	return true;
}

static void uring_reap(struct disk_engine *engine, struct disk_list *finished, bool wait)
{
	struct io_uring *ring = &CONTAINER_OF(engine, struct uring, engine)->ring;
	struct io_uring_cqe *completion;

	if (wait && !io_uring_sq_ready(ring))
		io_uring_wait_cqe(ring, &completion);
	while (!io_uring_peek_cqe(ring, &completion)) {
		struct disk_request *request = io_uring_cqe_get_data(completion);

		request->outcome = completion->res;
		io_uring_cqe_seen(ring, completion);
		disk_list_add(finished, request);
	}
}

static int uring_set_file(struct disk_engine *engine, uint32_t slot, int fd)
{
	int result = io_uring_register_files_update(&CONTAINER_OF(engine, struct uring, engine)->ring, slot, &fd, 1);

	return result < 0 ? result : 0;
}

static void uring_destroy(struct disk_engine *engine)
{
	struct uring *uring = CONTAINER_OF(engine, struct uring, engine);

	io_uring_queue_exit(&uring->ring);
	free(uring);
}

static int make_ring(struct io_uring *ring)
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
	int slots[DISK_MAX_FILES];

	for (size_t i = 0; i < ARRAY_SIZE(slots); i++)
		slots[i] = -1;
	return ring_create(ring, &(struct ring_setup){ RING_ENTRIES, rules, ARRAY_SIZE(rules), slots, DISK_MAX_FILES });
}

int disk_uring_create(struct disk_engine **engine)
{
	AUTO_FREE struct uring *uring = malloc(sizeof(*uring));
	int result = uring ? make_ring(&uring->ring) : -ENOMEM;

	if (result < 0)
		return result;
	uring->engine = (struct disk_engine){ .watch.fd = uring->ring.ring_fd,
					      .submit = uring_submit,
					      .reap = uring_reap,
					      .set_file = uring_set_file,
					      .destroy = uring_destroy };
	*engine = &uring->engine;
	uring = NULL;
	return 0;
}
