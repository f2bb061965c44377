/* seccomp cannot see what goes through a ring, so the disks' own ring must refuse all that the engine does not use. */
#include <fcntl.h>
#include <liburing.h>
#include <setjmp.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <unistd.h>

#include "io/disk.h"

#include <cmocka.h>

static struct disk disk;
static struct io_uring *const ring = &disk.ring;

static int set_up(UNUSED void **state)
{
	disk_init(&disk, (struct disk_image){ memfd_create("disk", MFD_CLOEXEC), -1 }, true);
	assert_true(disk.has_ring);
	return 0;
}

static int tear_down(UNUSED void **state)
{
	disk_destroy(&disk);
	return close(disk.image.fd);
}

static int submit(struct io_uring_sqe entry)
{
	struct io_uring_cqe *completion;
	int result;

	*io_uring_get_sqe(ring) = entry;
	assert_int_equal(io_uring_submit(ring), 1);
	assert_int_equal(io_uring_wait_cqe(ring, &completion), 0);
	result = completion->res;
	io_uring_cqe_seen(ring, completion);
	return result;
}

static void only_the_disk_operations_pass(UNUSED void **state)
{
	const uint64_t allowed = BIT(IORING_OP_READ) | BIT(IORING_OP_READV) | BIT(IORING_OP_WRITE) |
				 BIT(IORING_OP_WRITEV) | BIT(IORING_OP_FSYNC) | BIT(IORING_OP_FALLOCATE);

	/* Every kernel that we support knows these. */
	for (int operation = 0; operation <= IORING_OP_TEE; operation++) {
		int result = submit((struct io_uring_sqe){ (uint8_t)operation, IOSQE_FIXED_FILE, .fd = 0 });

		if ((result != -EACCES) != !!(allowed & BIT(operation)))
			fail_msg("operation %d gave %d", operation, result);
	}
}

static void no_file_is_opened(UNUSED void **state)
{
	struct io_uring_sqe entry = { 0 };

	io_uring_prep_openat(&entry, AT_FDCWD, "/", O_RDONLY, 0);
	assert_int_equal(submit(entry), -EACCES);
}

static void only_registered_files_are_reached(UNUSED void **state)
{
	struct io_uring_sqe entry = { 0 };

	io_uring_prep_write(&entry, disk.image.fd, "x", 1, 0);
	assert_int_equal(submit(entry), -EACCES);
	entry.fd = 0;
	entry.flags = IOSQE_FIXED_FILE;
	assert_int_equal(submit(entry), 1);
}

static void nothing_else_is_registered(UNUSED void **state)
{
	assert_int_equal(io_uring_register_personality(ring), -EACCES);
	assert_int_equal(io_uring_unregister_files(ring), -EACCES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_the_disk_operations_pass),
		cmocka_unit_test(no_file_is_opened),
		cmocka_unit_test(only_registered_files_are_reached),
		cmocka_unit_test(nothing_else_is_registered),
	};

	return cmocka_run_group_tests(tests, set_up, tear_down);
}
