/* Which fdatasync a flush waits for, when writes complete while one is running. The test stands in for the ring. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "io/disk_internal.h"

#define UNANSWERED 1

struct flush {
	struct disk_request request;
	int result;
};

static struct loop loop;
static struct disk disk;

static int set_up(UNUSED void **state)
{
	assert_int_equal(loop_init(&loop, NULL), 0);
	disk_init(&disk, (struct disk_image){ -1, -1 }, false);
	return disk_attach(&disk, &loop, NULL);
}

static int tear_down(UNUSED void **state)
{
	loop_destroy(&loop);
	return 0;
}

static void on_flushed(struct disk_request *request, int result)
{
	CONTAINER_OF(request, struct flush, request)->result = result;
}

static void on_written(UNUSED struct disk_request *request, int result)
{
	assert_int_equal(result, 0);
}

static void start_flush(struct flush *flush)
{
	*flush = (struct flush){ { .operation = DISK_FLUSH, .done = on_flushed }, UNANSWERED };
	disk.flusher.has_readers = true; /* so that the sync is queued, and not made on the spot */
	disk_submit(&disk, &flush->request);
	disk_flusher_run(&disk);
}

static void start_write(struct disk_request *write)
{
	struct disk_list before = disk_list_take_all(&disk.queued);

	disk_submit(&disk, write);
	disk.queued = before;
}

static void complete_a_write(void)
{
	struct disk_request write = { .operation = DISK_WRITE, .done = on_written };

	start_write(&write);
	disk_conclude(&disk, &write, 0);
}

static void end_sync(int result)
{
	struct disk_request *sync = disk_list_take(&disk.queued);

	assert_non_null(sync);
	assert_null(disk.queued.first);
	disk_conclude(&disk, sync, result);
	disk.flusher.has_readers = true;
	disk_flusher_run(&disk);
}

static void a_flush_after_a_further_write_waits_for_the_next_sync(UNUSED void **state)
{
	struct flush first, joining, later, needless;

	start_flush(&first);
	start_flush(&joining);
	complete_a_write();
	start_flush(&later);
	end_sync(0);
	assert_int_equal(first.result, 0);
	assert_int_equal(joining.result, 0);
	assert_int_equal(later.result, UNANSWERED);
	end_sync(0);
	assert_int_equal(later.result, 0);
	start_flush(&needless);
	assert_int_equal(needless.result, 0);
}

static void an_error_also_reaches_the_flush_of_a_write_that_completed_meanwhile(UNUSED void **state)
{
	struct flush first, second, third;

	start_flush(&first);
	complete_a_write();
	end_sync(-ENOSPC);
	assert_int_equal(first.result, -ENOSPC);
	start_flush(&second);
	complete_a_write();
	end_sync(0);
	assert_int_equal(second.result, -EIO);
	start_flush(&third);
	end_sync(0);
	assert_int_equal(third.result, 0);
}

static void an_error_reaches_a_write_that_was_in_flight(UNUSED void **state)
{
	struct flush flush, write = { { .operation = DISK_WRITE, .done = on_flushed }, UNANSWERED };

	start_write(&write.request);
	start_flush(&flush);
	end_sync(-EIO);
	disk_conclude(&disk, &write.request, 0);
	assert_int_equal(write.result, -EIO);
	complete_a_write();
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(a_flush_after_a_further_write_waits_for_the_next_sync),
		TEST(an_error_also_reaches_the_flush_of_a_write_that_completed_meanwhile),
		TEST(an_error_reaches_a_write_that_was_in_flight),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
