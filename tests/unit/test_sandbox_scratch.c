#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "sandbox/scratch.h"

#include <cmocka.h>

/* With -n, e2fsck still gives 0 for some things that it would mend, so its questions are looked for too. */
static bool e2fsck_approves(int fd)
{
	char script[160];
	int status;
	pid_t pid = fork();

	if (!pid) {
		snprintf(script, sizeof(script),
			 "PATH=$PATH:/sbin; said=$(e2fsck -fn /dev/fd/%d 2>&1) && ! echo \"$said\" | grep '? no'", fd);
		execl("/bin/sh", "sh", "-c", script, NULL);
		_exit(127);
	}
	assert_int_equal(waitpid(pid, &status, 0), pid);
	return status == 0;
}

static void every_size_is_a_clean_and_sparse_file_system(UNUSED void **state)
{
	static const uint64_t sizes[] = { SCRATCH_MIN_BYTES, 128 * MIB, 129 * MIB,           130 * MIB,
					  131 * MIB,         4 * GIB,   16 * GIB + 77 * MIB, SCRATCH_MAX_BYTES };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		AUTO_CLOSE int fd = memfd_create("scratch", 0);
		struct stat status;

		assert_int_equal(scratch_format(fd, sizes[i], NULL), 0);
		assert_int_equal(fstat(fd, &status), 0);
		assert_int_equal(status.st_size, sizes[i]);
		assert_in_range((uint64_t)status.st_blocks * 512, 1, 32 * KIB + sizes[i] / GIB * 256);
		if (!e2fsck_approves(fd))
			fail_msg("e2fsck objects to %lu MiB", sizes[i] / MIB);
	}
}

static void the_checker_notices_a_wrong_count(UNUSED void **state)
{
	AUTO_CLOSE int fd = memfd_create("scratch", 0);
	uint32_t free_blocks = 1;

	assert_int_equal(scratch_format(fd, GIB, NULL), 0);
	assert_int_equal(fd_write_at(fd, &free_blocks, sizeof(free_blocks), KIB + 12), 0);
	assert_false(e2fsck_approves(fd));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_size_is_a_clean_and_sparse_file_system),
		cmocka_unit_test(the_checker_notices_a_wrong_count),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
