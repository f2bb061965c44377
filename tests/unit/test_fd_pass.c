/* Descriptors over a Unix socket. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/fd_pass.h"
#include "base/util.h"

static void an_empty_message_leaves_no_descriptor_open(UNUSED void **state)
{
	int sockets[2], ends[2], received;
	char byte;

	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
	assert_int_equal(pipe2(ends, O_NONBLOCK), 0);
	assert_int_equal(fd_pass_send(sockets[0], "", 0, &ends[1], 1), 0);
	close(ends[1]);
	assert_int_equal(fd_pass_receive(sockets[1], &byte, 1, &received, 1), 0);
	assert_int_equal(received, -1);
	/* The pipe ends only when no writer is left. */
	assert_int_equal(read(ends[0], &byte, 1), 0);
	close(ends[0]);
	close(sockets[0]);
	close(sockets[1]);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(an_empty_message_leaves_no_descriptor_open) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
