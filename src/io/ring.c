#include "io/ring.h"

int ring_create(struct io_uring *ring, const struct ring_setup *setup)
{
	/* The IO thread is always asleep or about to make a call, so it needs no interrupt to finish requests. */
	int result = io_uring_queue_init(setup->entries, ring, IORING_SETUP_R_DISABLED | IORING_SETUP_COOP_TASKRUN);
	uint32_t fd;

	if (result == -EINVAL) /* before Linux 5.19 */
		result = io_uring_queue_init(setup->entries, ring, IORING_SETUP_R_DISABLED);
	if (result < 0)
		return result;
	fd = (uint32_t)ring->ring_fd;
	if (setup->file_count)
		result = io_uring_register(fd, IORING_REGISTER_FILES, setup->files, setup->file_count);
	if (result >= 0)
		result = io_uring_register(fd, IORING_REGISTER_RESTRICTIONS, setup->rules, setup->rule_count);
	if (result >= 0)
		result = io_uring_register(fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
	if (result < 0)
		io_uring_queue_exit(ring);
	return result;
}
