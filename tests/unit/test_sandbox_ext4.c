#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "sandbox/ext4.h"

#include <cmocka.h>

static bool succeeds(int fd, const char *command)
{
	char script[256];
	int status;
	pid_t pid = fork();

	if (!pid) {
		snprintf(script, sizeof(script), "PATH=$PATH:/sbin; image=/dev/fd/%d; %s", fd, command);
		execl("/bin/sh", "sh", "-c", script, NULL);
		_exit(127);
	}
	assert_int_equal(waitpid(pid, &status, 0), pid);
	return status == 0;
}

/* With -n, e2fsck still gives 0 for some things that it would mend, so its questions are looked for too. */
static bool e2fsck_approves(int fd)
{
	return succeeds(fd, "said=$(e2fsck -fn $image 2>&1) && ! echo \"$said\" | grep '? no'");
}

static void every_size_is_a_clean_and_sparse_file_system(UNUSED void **state)
{
	static const uint64_t sizes[] = { EXT4_MIN_BYTES, 128 * MIB, 129 * MIB,           130 * MIB,
					  131 * MIB,      4 * GIB,   16 * GIB + 77 * MIB, EXT4_MAX_BYTES };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		AUTO_CLOSE int fd = memfd_create("scratch", 0);
		struct stat status;

		assert_int_equal(ext4_format(fd, sizes[i], EXT4_SCRATCH), 0);
		assert_int_equal(fstat(fd, &status), 0);
		assert_int_equal(status.st_size, sizes[i]);
		assert_in_range((uint64_t)status.st_blocks * 512, 1, 32 * KIB + sizes[i] / GIB * 256);
		if (!e2fsck_approves(fd))
			fail_msg("e2fsck objects to %lu MiB", sizes[i] / MIB);
	}
}

static void a_volume_of_every_size_is_clean_and_has_a_journal(UNUSED void **state)
{
	static const uint64_t sizes[] = { EXT4_MIN_BYTES, 131 * MIB, 256 * MIB, 259 * MIB, 16 * GIB, 200 * GIB };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		AUTO_CLOSE int fd = memfd_create("volume", 0);
		struct ext4_summary summary;

		assert_int_equal(ext4_format(fd, sizes[i], EXT4_VOLUME), 0);
		assert_true(ext4_examine(fd, &summary) && summary.has_journal && !summary.needs_recovery);
		assert_int_equal(summary.bytes, sizes[i]);
		if (!e2fsck_approves(fd))
			fail_msg("e2fsck objects to %lu MiB", sizes[i] / MIB);
	}
}

static void a_volume_can_be_repaired_from_its_spare_superblock_and_can_grow(UNUSED void **state)
{
	AUTO_CLOSE int fd = memfd_create("volume", 0);
	static const char zeros[8 * KIB];

	assert_int_equal(ext4_format(fd, GIB, EXT4_VOLUME), 0);
	assert_int_equal(fd_write_at(fd, zeros, sizeof(zeros), 0), 0);
	assert_true(
		succeeds(fd, "e2fsck -fy $image >/dev/null 2>&1; [ $? = 1 ] && resize2fs $image 40G >/dev/null 2>&1"));
	assert_true(e2fsck_approves(fd));
}

static void the_checker_notices_a_wrong_count(UNUSED void **state)
{
	AUTO_CLOSE int fd = memfd_create("scratch", 0);
	uint32_t free_blocks = 1;

	assert_int_equal(ext4_format(fd, GIB, EXT4_SCRATCH), 0);
	assert_int_equal(fd_write_at(fd, &free_blocks, sizeof(free_blocks), KIB + 12), 0);
	assert_false(e2fsck_approves(fd));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_size_is_a_clean_and_sparse_file_system),
		cmocka_unit_test(a_volume_of_every_size_is_clean_and_has_a_journal),
		cmocka_unit_test(a_volume_can_be_repaired_from_its_spare_superblock_and_can_grow),
		cmocka_unit_test(the_checker_notices_a_wrong_count),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
