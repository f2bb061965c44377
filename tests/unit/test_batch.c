/* Batches of reads and writes, with a ring and where a ring will not do. */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <unistd.h>

#include "io/batch.h"

#include <cmocka.h>

static struct batch batch;

static int set_up(UNUSED void **state)
{
	batch_init(&batch);
	return !batch.saves_calls;
}

static int tear_down(UNUSED void **state)
{
	batch_destroy(&batch);
	return 0;
}

static void each_item_gets_its_own_result_and_none_waits(UNUSED void **state)
{
	uint8_t text[] = "abc", rooms[3][8];
	struct batch_item out[] = { { text, 3, 0 }, { NULL, 1, 0 }, { text + 1, 1, 0 } };
	struct batch_item in[] = { { rooms[0], 8, 0 }, { rooms[1], 8, 0 }, { rooms[2], 8, 0 } };
	int ends[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
	batch_run(&batch, ends[0], BATCH_WRITE, out, ARRAY_SIZE(out));
	batch_run(&batch, ends[1], BATCH_READ, in, ARRAY_SIZE(in));
	assert_true(out[0].result == 3 && out[1].result == -EFAULT && out[2].result == 1);
	assert_true(in[0].result == 3 && in[1].result == 1 && in[2].result == -EAGAIN);
	assert_memory_equal(rooms[0], "abc", 3);
	assert_memory_equal(rooms[1], "b", 1);
	assert_true(batch.saves_calls);
	close(ends[0]);
	close(ends[1]);
}

/* inotify knows no RWF_NOWAIT, like the taps of older kernels. */
static void a_file_that_refuses_the_ring_is_read_by_plain_calls(UNUSED void **state)
{
	struct inotify_event events[2];
	struct batch_item in[] = { { (uint8_t *)&events[0], sizeof(*events), 0 },
				   { (uint8_t *)&events[1], sizeof(*events), 0 } };
	int fd = inotify_init1(IN_NONBLOCK);

	assert_int_equal(inotify_rm_watch(fd, inotify_add_watch(fd, "/", IN_DELETE_SELF)), 0);
	batch_run(&batch, fd, BATCH_READ, in, ARRAY_SIZE(in));
	assert_false(batch.saves_calls);
	assert_int_equal(in[0].result, sizeof(*events));
	assert_int_equal(events[0].mask, IN_IGNORED);
	assert_int_equal(in[1].result, -EAGAIN);
	close(fd);
}

static void the_ring_only_reads_and_writes(UNUSED void **state)
{
	struct io_uring_cqe *completion;

	for (int operation = 0; operation <= IORING_OP_TEE; operation++) {
		*io_uring_get_sqe(&batch.ring) = (struct io_uring_sqe){ (uint8_t)operation, .fd = -1 };
		assert_int_equal(io_uring_submit(&batch.ring), 1);
		assert_int_equal(io_uring_wait_cqe(&batch.ring, &completion), 0);
		assert_int_equal(completion->res != -EACCES,
				 operation == IORING_OP_READ || operation == IORING_OP_WRITE);
		io_uring_cqe_seen(&batch.ring, completion);
	}
	assert_int_equal(io_uring_register_files(&batch.ring, &(int){ 0 }, 1), -EACCES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(each_item_gets_its_own_result_and_none_waits, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_file_that_refuses_the_ring_is_read_by_plain_calls, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_ring_only_reads_and_writes, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
