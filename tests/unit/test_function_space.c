#include "base/fd.h"
#include "function/space.h"
#include "tests/unit/support/elf_file.h"
#include "tests/unit/support/expect.h"

#define DATA (ELF_FILE_ADDRESS + PAGE_BYTES)

static struct vmm_function_options options;
static struct vmm_error error;
static struct space space;
static struct elf_file elf;

static int set_up(UNUSED void **state)
{
	options =
		(struct vmm_function_options){ .max_input_size = 1, .max_output_size = 256 * MIB, .stack_size = 5000 };
	elf = elf_file_make();
	return 0;
}

static int tear_down(UNUSED void **state)
{
	space_destroy(&space);
	space = (struct space){ 0 };
	return 0;
}

static int create(void)
{
	AUTO_CLOSE int fd = memory_file(&elf, sizeof(elf));

	tear_down(NULL);
	return space_create(&space, fd, &options, &error);
}

/* What ring 3 may do at an address, by the processor's walk. */
static const char *rights(uint64_t address)
{
	uint64_t entry = space.page_tables;

	for (int shift = 39; shift >= 12; shift -= 9) {
		assert_true(memory_read(&space.memory, GPA((entry & 0xffffff000) + (address >> shift & 511) * 8),
					&entry, 8));
		if ((entry & 5) != 5)
			return "";
	}
	assert_int_equal(entry & 0xffffff000, align_down(address, PAGE_BYTES));
	return (const char *[]){ "rx", "rwx", "r", "rw" }[(entry >> 1 & 1) | entry >> 63 << 1];
}

static void ring_3_gets_each_areas_rights_and_nothing_else(UNUSED void **state)
{
	uint64_t mapped = 0;

	assert_done(create(), error);
	assert_string_equal(rights(ELF_FILE_ADDRESS), "rx");
	assert_string_equal(rights(DATA + ELF_FILE_BSS - 1), "rw");
	assert_string_equal(rights(space.areas[AREA_STACK].start), "rw");
	assert_string_equal(rights(space.areas[AREA_INPUT].start), "r");
	assert_string_equal(rights(space.areas[AREA_OUTPUT].end - 1), "rw");
	assert_string_equal(rights(space.areas[AREA_STUB].start), "rx");
	assert_string_equal(rights(space.areas[AREA_SYSTEM].start), "");
	for (uint64_t address = 0; address < 4 * GIB; address += PAGE_BYTES)
		mapped += *rights(address) ? PAGE_BYTES : 0;
	/* The code, two pages of stack, the input, the stub and the mailbox make six. */
	assert_int_equal(mapped, ELF_FILE_BSS + options.max_output_size + 6 * PAGE_BYTES);
}

static void only_dirty_pages_are_restored(UNUSED void **state)
{
	uint64_t far;

	assert_done(create(), error);
	far = space.areas[AREA_OUTPUT].end - 1;
	memset(space.memory.ram + DATA, 'x', ELF_FILE_BSS);
	space.memory.ram[far] = 'x';
	for (size_t i = 0; i < 4; i++) {
		uint64_t page = (uint64_t[]){ DATA, DATA + 2 * PAGE_BYTES, far, space.page_tables }[i] / PAGE_BYTES;

		space.memory.dirty[page / 64] |= BIT(page % 64);
	}
	assert_int_equal(space_restore(&space), 3);
	assert_string_equal((char *)space.memory.ram + DATA, "the data");
	assert_int_equal(space.memory.ram[DATA + PAGE_BYTES - 1], 0);
	assert_int_equal(space.memory.ram[DATA + PAGE_BYTES], 'x');
	assert_int_equal(space.memory.ram[DATA + 2 * PAGE_BYTES], 0);
	assert_int_equal(space.memory.ram[far], 0);
	assert_string_equal(rights(DATA), "rw");
}

static void an_unfit_file_or_size_is_refused(UNUSED void **state)
{
	elf.header.e_entry = DATA;
	assert_refused(create(), ENOEXEC, error, "-e vmm_guest_main");
	elf.segments[ELF_FILE_DATA].p_vaddr = ELF_FILE_ADDRESS + 16;
	assert_refused(create(), ENOEXEC, error, "permissions of its own");
	elf.segments[ELF_FILE_DATA].p_vaddr = GIB - 16;
	assert_refused(create(), ENOEXEC, error, "between 4 KiB and 1 GiB");
	elf.segments[ELF_FILE_NOTES].p_type = PT_TLS;
	assert_refused(create(), ENOEXEC, error, "thread-local");
	elf.segments[ELF_FILE_NOTES].p_type = PT_INTERP;
	assert_refused(create(), ENOEXEC, error, "-static");
	assert_string_equal(error.field, "path");
	options.stack_size = SIZE_MAX;
	assert_refused(create(), EINVAL, error, "256 MiB");
	assert_string_equal(error.field, "stack_size");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(ring_3_gets_each_areas_rights_and_nothing_else, set_up, tear_down),
		cmocka_unit_test_setup_teardown(only_dirty_pages_are_restored, set_up, tear_down),
		cmocka_unit_test_setup_teardown(an_unfit_file_or_size_is_refused, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
