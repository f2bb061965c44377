/* The directory of bases, with small files in place of guests. tests/system/test_run_bases.py has real ones. */
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <sys/resource.h>

#include "base/fd.h"
#include "sandbox/base_store.h"
#include "tests/unit/support/expect.h"
#include "tests/unit/support/two_users.h"

#define STORE "above/store"
#define MEMORY "template.memory"
#define SMALL_MIB 64

static char folder[32];

static int set_up(UNUSED void **state)
{
	snprintf(folder, sizeof(folder), "/tmp/vmm-bases-XXXXXX");
	return !mkdtemp(folder) || chdir(folder);
}

static int remove_one(const char *path, UNUSED const struct stat *status, UNUSED int type, UNUSED struct FTW *place)
{
	return remove(path);
}

static int tear_down(UNUSED void **state)
{
	return nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const struct base_entry *entry, const char *name, const char *text)
{
	AUTO_CLOSE int fd = openat(entry->folder, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	assert_int_equal(fd_write_all(fd, text, strlen(text)), 0);
}

/* It was last used at that time, or now. */
static void make(const char *key, time_t used)
{
	AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;

	assert_true(base_entry_open(&entry, STORE, key) && base_entry_begin(&entry, SMALL_MIB));
	put(&entry, MEMORY, "memory");
	base_entry_end(&entry, true);
	if (used)
		assert_int_equal(futimens(entry.folder, (struct timespec[]){ { used, 0 }, { used, 0 } }), 0);
}

static bool is_there(const char *key)
{
	AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;

	return base_entry_open(&entry, STORE, key) && base_entry_is_sealed(&entry);
}

static size_t count_entries(void)
{
	glob_t found = { 0 };
	size_t count = glob(STORE "/*", 0, NULL, &found) ? 0 : found.gl_pathc;

	globfree(&found);
	return count;
}

static void a_base_counts_only_while_it_is_as_it_was_sealed(UNUSED void **state)
{
	static const char *const names[] = { MEMORY, "template.state", "template.pages", "seal" };

	assert_false(is_there("a"));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;

		make("a", 0);
		assert_true(is_there("a") && !is_there("b") && base_entry_open(&entry, STORE, "a"));
		assert_false(base_entry_begin(&entry, SMALL_MIB));
		usleep(20000); /* a file's time moves in ticks */
		put(&entry, names[i], "MEMORY");
		assert_false(is_there("a"));
	}
}

static void what_a_dead_or_failed_maker_left_is_removed(UNUSED void **state)
{
	AUTO_BASE_ENTRY struct base_entry dead = BASE_ENTRY_NONE;
	AUTO_BASE_ENTRY struct base_entry next = BASE_ENTRY_NONE;

	assert_true(base_entry_open(&dead, STORE, "a") && base_entry_begin(&dead, SMALL_MIB));
	put(&dead, MEMORY, "half");
	/* The lock keeps it from others, for as long as its maker lives. */
	assert_true(base_entry_open(&next, STORE, "a"));
	base_entry_remove(&next);
	assert_int_equal(faccessat(dead.folder, MEMORY, F_OK, 0), 0);
	base_entry_close(&dead);

	assert_false(is_there("a"));
	assert_true(base_entry_begin(&next, SMALL_MIB));
	assert_int_equal(faccessat(next.folder, MEMORY, F_OK, 0), -1);
	base_entry_end(&next, false);
	assert_int_equal(count_entries(), 0);
}

static void a_base_that_failed_is_begun_again_only_later(UNUSED void **state)
{
	AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;

	assert_true(base_entry_open(&entry, STORE, "a") && base_entry_begin(&entry, SMALL_MIB));
	base_entry_fail(&entry);
	assert_false(is_there("a") || base_entry_begin(&entry, SMALL_MIB));
	assert_int_equal(utimensat(entry.folder, "failed", (struct timespec[]){ { 1, 0 }, { 1, 0 } }, 0), 0);
	make("a", 0);
	assert_true(is_there("a"));
}

static void the_bases_that_were_used_last_are_kept(UNUSED void **state)
{
	char key[16];

	for (int i = 1; i <= 32; i++) {
		snprintf(key, sizeof(key), "%d", i);
		make(key, i);
	}
	assert_true(is_there("1"));
	assert_int_equal(mkdir(STORE "/00000000-00000000", 0700), 0); /* from an earlier boot of the host */
	assert_int_equal(mkdir(STORE "/the user's", 0700), 0);
	make("33", 0);
	assert_true(is_there("1") && !is_there("2") && is_there("3") && is_there("33"));
	assert_int_equal(rmdir(STORE "/the user's"), 0);
	assert_int_equal(count_entries(), 32);
}

/* The store counts the blocks of each name, so links to one file of 16 MiB make bases of 48. */
static void bases_are_kept_only_up_to_a_gibibyte(UNUSED void **state)
{
	static const char *const names[] = { MEMORY, "template.state", "template.pages" };
	AUTO_CLOSE int large = open("large", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	AUTO_BASE_ENTRY struct base_entry oldest = BASE_ENTRY_NONE;
	const size_t fit = GIB / (48 * MIB);

	assert_int_equal(posix_fallocate(large, 0, 16 * MIB), 0);
	for (size_t i = 1; i <= fit + 1; i++) {
		AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;
		const struct timespec used = { (time_t)i, 0 };
		char key[16];

		snprintf(key, sizeof(key), "%zu", i);
		assert_true(base_entry_open(&entry, STORE, key) && base_entry_begin(&entry, SMALL_MIB));
		for (size_t j = 0; j < ARRAY_SIZE(names); j++)
			assert_int_equal(linkat(AT_FDCWD, "large", entry.folder, names[j], 0), 0);
		base_entry_end(&entry, true);
		assert_int_equal(futimens(entry.folder, (struct timespec[]){ used, used }), 0);
		assert_int_equal(count_entries(), min_u64(i, fit));
	}
	assert_true(base_entry_open(&oldest, STORE, "1"));
	assert_int_equal(oldest.folder, -1);
}

static void a_store_that_others_can_write_is_not_used(UNUSED void **state)
{
	make("a", 0);
	assert_int_equal(chmod(STORE, 0770), 0);
	assert_false(is_there("a"));
	assert_int_equal(chmod(STORE, 0755), 0);
	assert_true(is_there("a"));
	if (geteuid() != 0)
		return;
	assert_int_equal(chown(STORE, NOBODY, NOBODY), 0);
	assert_false(is_there("a"));
	/* Nor does root leave a directory in a user's home. */
	assert_false(base_entry_open(&BASE_ENTRY_NONE, STORE "/below", "a"));
	assert_int_equal(access(STORE "/below", F_OK), -1);
}

static void no_base_is_begun_without_room(UNUSED void **state)
{
	AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;
	bool has_begun;

	assert_true(base_entry_open(&entry, STORE, "a"));
	assert_int_equal(mkdir(STORE "/00000000-00000000", 0700), 0);
	assert_false(base_entry_begin(&entry, 32 * KIB));
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ GIB, RLIM_INFINITY }), 0);
	has_begun = base_entry_begin(&entry, SMALL_MIB);
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ RLIM_INFINITY, RLIM_INFINITY }), 0);
	assert_false(has_begun);
	assert_int_equal(count_entries(), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

static int run(void)
{
	const struct CMUnitTest tests[] = {
		TEST(a_base_counts_only_while_it_is_as_it_was_sealed),
		TEST(what_a_dead_or_failed_maker_left_is_removed),
		TEST(a_base_that_failed_is_begun_again_only_later),
		TEST(the_bases_that_were_used_last_are_kept),
		TEST(bases_are_kept_only_up_to_a_gibibyte),
		TEST(a_store_that_others_can_write_is_not_used),
		TEST(no_base_is_begun_without_room),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
	return run_as_both_users(run);
}
