/* Translation, dirty pages, discarding, and writing pages to a file. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/file.h"
#include "memory/pages.h"

static struct memory memory;

static int set_up(UNUSED void **state)
{
	return memory_create(&memory, 4 * GIB, VMM_HUGE_PAGES_NONE, NULL);
}

static int tear_down(UNUSED void **state)
{
	memory_destroy(&memory);
	return 0;
}

static void *readable(uint64_t address, uint64_t length)
{
	return memory_translate(&memory, GPA(address), length, MEMORY_READ);
}

static void poke(uint64_t address, uint8_t value)
{
	assert_true(memory_write(&memory, GPA(address), &value, 1));
}

static int empty_file(void)
{
	int fd = memfd_create("memory", 0);

	assert_int_equal(ftruncate(fd, (off_t)memory.ram_size), 0);
	return fd;
}

static uint64_t data_pages(int fd)
{
	uint64_t offset = 0, length, total = 0;

	for (; file_next_data(fd, &offset, &length, memory.ram_size) > 0; offset += length)
		total += length;
	return total / PAGE_BYTES;
}

static void a_range_lies_within_one_region(UNUSED void **state)
{
	assert_ptr_equal(readable(3 * GIB - 8, 8), memory.ram + 3 * GIB - 8);
	assert_ptr_equal(readable(4 * GIB, GIB), memory.ram + 3 * GIB);
	assert_null(readable(3 * GIB - 8, 9));
	assert_null(readable(4 * GIB - 1, 2));
	assert_null(readable(5 * GIB - 1, 2));
	assert_null(readable(8, UINT64_MAX));
	assert_null(readable(UINT64_MAX, 2));
}

static void a_read_only_region_cannot_be_written_or_discarded(UNUSED void **state)
{
	uint8_t image[64];
	const struct memory_region *region = memory_add_region(&memory, image, sizeof(image), true);

	assert_int_equal(region->start.value, 5 * GIB);
	assert_ptr_equal(readable(5 * GIB + 1, 63), image + 1);
	assert_null(memory_translate(&memory, region->start, 1, MEMORY_WRITE));
	assert_int_equal(memory_discard(&memory, region->start, 64), -EFAULT);
}

static void our_own_writes_are_dirty_until_they_are_marked_clean(UNUSED void **state)
{
	memory.track_writes = true;
	assert_non_null(memory_translate(&memory, GPA(63 * PAGE_BYTES - 1), 66 * PAGE_BYTES + 2, MEMORY_WRITE));
	assert_non_null(readable(0, MIB));
	poke(4 * GIB, 1);
	for (int round = 0; round < 2; round++) {
		AUTO_FREE uint64_t *pages = pages_changed(&memory);

		for (uint64_t page = 0; page < 256; page++)
			assert_int_equal(bitmap_test(pages, page), !round && page >= 62 && page <= 129);
		assert_int_equal(bitmap_test(pages, 3 * GIB / PAGE_BYTES), !round);
		pages_mark_clean(&memory);
	}
}

static void only_whole_pages_are_discarded(UNUSED void **state)
{
	memset(memory.ram, 7, 3 * PAGE_BYTES);
	assert_int_equal(memory_discard(&memory, GPA(1), 3 * PAGE_BYTES - 2), 0);
	assert_int_equal(memory.ram[PAGE_BYTES - 1], 7);
	assert_int_equal(memory.ram[PAGE_BYTES], 0);
	assert_int_equal(memory.ram[2 * PAGE_BYTES], 7);
}

static void discarding_a_mapped_file_gives_zeros_in_a_bounded_number_of_pieces(UNUSED void **state)
{
	AUTO_CLOSE int fd = empty_file();
	uint64_t page = 0;
	uint8_t byte = 9;

	assert_int_equal(fd_write_at(fd, &byte, 1, 0), 0);
	assert_int_equal(memory_map_file(&memory, fd, NULL), 0);
	assert_int_equal(memory.ram[0], 9);
	while (!memory_discard(&memory, GPA(page * PAGE_BYTES), PAGE_BYTES))
		page += 2;
	assert_int_equal(memory.ram[0], 0);
	assert_int_equal(page / 2, 8192);
	assert_int_equal(memory_discard(&memory, GPA(PAGE_BYTES), PAGE_BYTES), 0); /* joins two */
	assert_int_equal(memory_discard(&memory, GPA(page * PAGE_BYTES), PAGE_BYTES), 0);
	assert_int_equal(fd_read_at(fd, &byte, 1, 0), 0);
	assert_int_equal(byte, 9);
}

static void zeros_are_skipped_written_or_punched(UNUSED void **state)
{
	AUTO_CLOSE int fd = empty_file();
	AUTO_FREE uint64_t *pages = NULL;
	uint8_t byte = 0;

	poke(64 * PAGE_BYTES - 1, 1);
	poke(64 * PAGE_BYTES, 0);
	poke(5 * GIB - 1, 2);
	pages = pages_used(&memory);
	assert_int_equal(pages_write(&memory, pages, PAGES_SKIP_ZEROS, fd), 0);
	assert_int_equal(data_pages(fd), 2);
	assert_int_equal(fd_read_at(fd, &byte, 1, 4 * GIB - 1), 0);
	assert_int_equal(byte, 2);
	assert_int_equal(pages_write(&memory, pages, PAGES_WRITE_ZEROS, fd), 0);
	assert_true(data_pages(fd) >= 3);
	assert_int_equal(pages_write(&memory, pages, PAGES_PUNCH_ZEROS, fd), 0);
	assert_int_equal(data_pages(fd), 2);
}

static void a_large_load_is_exact_wherever_it_starts_and_ends(UNUSED void **state)
{
	static const uint64_t skews[] = { 0, 1, MIB + 7, 2 * MIB - 1 };
	static uint8_t contents[7 * MIB];
	int fd = memfd_create("kernel", 0);

	for (size_t i = 0; i < sizeof(contents); i++)
		contents[i] = (uint8_t)(1 + i % 251);
	assert_int_equal(write(fd, contents, sizeof(contents)), sizeof(contents));
	for (size_t i = 0; i < ARRAY_SIZE(skews); i++) {
		uint64_t address = (i + 1) * 16 * MIB + skews[i], length = 6 * MIB + i;

		assert_int_equal(memory_load(&memory, GPA(address), length, fd, 5), 0);
		assert_memory_equal(memory.ram + address, contents + 5, length);
		assert_int_equal(memory.ram[address - 1] | memory.ram[address + length], 0);
	}
	assert_int_equal(memory_load(&memory, GPA(0), sizeof(contents) + 1, fd, 0), -ENODATA);
	close(fd);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_range_lies_within_one_region, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_read_only_region_cannot_be_written_or_discarded, set_up, tear_down),
		cmocka_unit_test_setup_teardown(our_own_writes_are_dirty_until_they_are_marked_clean, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(only_whole_pages_are_discarded, set_up, tear_down),
		cmocka_unit_test_setup_teardown(discarding_a_mapped_file_gives_zeros_in_a_bounded_number_of_pieces,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(zeros_are_skipped_written_or_punched, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_large_load_is_exact_wherever_it_starts_and_ends, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
