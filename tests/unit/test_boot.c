/* Reads what the loader leaves in memory as a guest would: by the specifications' offsets, not by our structs. */
#include <unistd.h>

#include "base/fd.h"
#include "boot/boot.h"
#include "tests/unit/support/elf_file.h"
#include "tests/unit/support/expect.h"

#define KERNEL_END (ELF_FILE_ADDRESS + PAGE_BYTES + ELF_FILE_BSS)

static struct memory memory;
static struct boot_request request;
static struct boot_result result;
static struct vmm_error error;
static struct elf_file elf;

static int set_up(UNUSED void **state)
{
	request = (struct boot_request){ .initrd_fd = -1, .command_line = "the line", .vcpu_count = 1 };
	elf = elf_file_make();
	return 0;
}

static int tear_down(UNUSED void **state)
{
	memory_destroy(&memory);
	return 0;
}

static int load(const void *kernel, size_t size, uint64_t mib)
{
	AUTO_CLOSE int fd = memory_file(kernel, size);

	memory_destroy(&memory);
	assert_done(memory_create(&memory, mib * MIB, VMM_HUGE_PAGES_NONE, &error), error);
	request.kernel_fd = fd;
	return boot_load(&memory, &request, &result, &error);
}

static int load_elf(uint64_t mib)
{
	return load(&elf, sizeof(elf), mib);
}

static const void *at(uint64_t address)
{
	assert_in_range(address, 0, memory.regions[0].size - 1);
	return memory.ram + address;
}

static uint64_t number(uint64_t address, size_t size)
{
	uint64_t value = 0;

	memcpy(&value, at(address), size);
	return value;
}

static void give_initrd(void)
{
	request.initrd_data = "the initrd";
	request.initrd_size = sizeof("the initrd");
}

static void pvh_is_preferred(UNUSED void **state)
{
	assert_done(load_elf(32), error);
	assert_false(result.entry.long_mode);
	assert_true(result.is_linux);
	assert_int_equal(result.entry.rip, ELF_FILE_PVH_ENTRY);
	assert_string_equal(at(ELF_FILE_ADDRESS), "the code");
	assert_string_equal(at(ELF_FILE_ADDRESS + PAGE_BYTES), "the data");
	assert_int_equal(number(result.entry.rbx, 4), 0x336ec578);
	assert_int_equal(number(result.entry.rbx + 12, 4), 0);
	assert_string_equal(at(number(result.entry.rbx + 24, 8)), "the line");
}

static void a_pvh_note_may_be_in_a_section_only(UNUSED void **state)
{
	elf.segments[ELF_FILE_NOTES].p_type = PT_NULL;
	elf.notes.linux_name[0] = 'M';
	assert_done(load_elf(32), error);
	assert_int_equal(result.entry.rip, ELF_FILE_PVH_ENTRY);
	assert_false(result.is_linux);
}

static void a_pvh_boot_writes_four_low_pages(UNUSED void **state)
{
	uint32_t count = 0;

	request.vcpu_count = VMM_MAX_VCPUS;
	assert_done(load_elf(32), error);
	for (size_t i = 0; i < MIB / PAGE_BYTES; i++)
		count += memcmp(at(i * PAGE_BYTES), at(30 * MIB), PAGE_BYTES) != 0;
	assert_int_equal(count, 4);
	assert_int_equal(number(BOOT_RESET_FLAG.value, 2), 0);
}

static uint64_t translate(uint64_t address)
{
	uint64_t entry = result.entry.cr3;

	for (int shift = 39; shift >= 21; shift -= 9) {
		entry = number(align_down(entry, PAGE_BYTES) + (address >> shift & 511) * 8, 8);
		assert_int_equal(entry & 3, 3);
	}
	assert_true(entry & 0x80);
	return align_down(entry, PAGE_BYTES) + address % HUGE_PAGE_BYTES;
}

static void a_plain_elf_starts_in_long_mode(UNUSED void **state)
{
	const struct boot_params *params;

	elf.notes.pvh_header.n_type = 0;
	elf.header.e_entry = 0xffffffff81000004;
	elf.segments[ELF_FILE_CODE].p_vaddr = 0xffffffff81000000;
	give_initrd();
	assert_done(load_elf(4096), error);
	params = at(result.entry.rsi);
	assert_true(result.entry.long_mode);
	assert_int_equal(result.entry.rip, ELF_FILE_ADDRESS + 4);
	assert_int_equal(result.entry.code_selector, 0x10);
	assert_true(number(result.entry.gdt_base + 0x10, 8) & BIT(53));
	assert_int_equal(translate(result.entry.rip), result.entry.rip);
	assert_int_equal(translate(4 * GIB - 1), 4 * GIB - 1);
	assert_string_equal(at(params->hdr.cmd_line_ptr), "the line");
	assert_string_equal(at(params->hdr.ramdisk_image), "the initrd");
	assert_int_equal(params->hdr.ramdisk_size, sizeof("the initrd"));
	assert_int_equal(params->e820_table[params->e820_entries - 1].addr, 4 * GIB);
	assert_int_equal(params->e820_table[params->e820_entries - 1].size, GIB);
}

static void a_bzimage_keeps_its_header_and_room_to_unpack(UNUSED void **state)
{
	struct bzimage image = bzimage_make();
	const struct boot_params *params;

	give_initrd();
	assert_done(load(&image, sizeof(image), 32), error);
	params = at(result.entry.rsi);
	assert_true(result.is_linux && result.entry.long_mode);
	assert_int_equal(result.entry.rip, 16 * MIB + 0x200);
	assert_string_equal(at(16 * MIB), "the payload");
	assert_int_equal(params->hdr.init_size, 8 * MIB);
	assert_int_equal(params->hdr.type_of_loader, 0xff);
	assert_true(params->hdr.ramdisk_image >= 24 * MIB);
}

static void an_unfit_bzimage_is_refused(UNUSED void **state)
{
	struct bzimage image = bzimage_make();

	assert_refused(load(&image, sizeof(image), 23), ENOMEM, error, "at least 24 MiB");
	assert_refused(load(&image, sizeof(image) - 16, 32), ENOEXEC, error, "truncated");
	assert_refused(load(&image, 0x300, 32), ENOEXEC, error, "truncated");
	give_initrd();
	image.setup.hdr.initrd_addr_max = 24 * MIB - 1;
	assert_refused(load(&image, sizeof(image), 64), EFBIG, error, "between the kernel and 24 MiB");
	image.setup.hdr.cmdline_size = 7;
	assert_refused(load(&image, sizeof(image), 32), E2BIG, error, "this kernel takes 7");
	image.setup.hdr.xloadflags = 0;
	assert_refused(load(&image, sizeof(image), 32), ENOEXEC, error, "64-bit");
}

static void the_guest_is_told_of_all_memory_and_the_initrd_is_low(UNUSED void **state)
{
	static const uint64_t sizes[] = { 17, 3071, 3072, 3073, 4096 };

	request.initrd_fd = memory_file("the initrd", sizeof("the initrd"));
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		uint64_t total = 0;
		uint64_t initrd;

		assert_done(load_elf(sizes[i]), error);
		for (uint64_t j = 0; j < number(result.entry.rbx + 48, 4); j++) {
			uint64_t entry = number(result.entry.rbx + 40, 8) + j * 24;

			assert_non_null(
				memory_translate(&memory, GPA(number(entry, 8)), number(entry + 8, 8), MEMORY_READ));
			assert_false(BOOT_MARK_PAGE.value - number(entry, 8) < number(entry + 8, 8));
			total += number(entry + 16, 4) == 1 ? number(entry + 8, 8) : 0;
		}
		assert_int_equal(total, sizes[i] * MIB - 384 * KIB);
		assert_int_equal(number(result.entry.rbx + 12, 4), 1);
		initrd = number(number(result.entry.rbx + 16, 8), 8);
		assert_string_equal(at(initrd), "the initrd");
		/* The pages after the kernel and after the initrd are free RAM. */
		assert_in_range(initrd, KERNEL_END + PAGE_BYTES, memory.regions[0].size - 2 * PAGE_BYTES);
	}
	close(request.initrd_fd);
}

static void an_initrd_that_does_not_fit_is_refused(UNUSED void **state)
{
	request.initrd_fd = memory_file("", 0);
	assert_int_equal(ftruncate(request.initrd_fd, 16 * MIB), 0);
	assert_refused(load_elf(32), ENOMEM, error, "at least 33 MiB");
	assert_string_equal(error.field, "initrd_path");
	assert_int_equal(ftruncate(request.initrd_fd, 3 * GIB), 0);
	assert_refused(load_elf(8192), EFBIG, error, "3072 MiB");
	close(request.initrd_fd);
}

static uint8_t sum(uint64_t address, uint64_t length)
{
	uint8_t total = 0;

	while (length--)
		total += (uint8_t)number(address++, 1);
	return total;
}

static void check_mptable(uint32_t vcpu_count)
{
	uint64_t pointer = (number(0x413, 2) - 1) * KIB;
	uint64_t table = number(pointer + 4, 4);
	uint64_t entry = table + 44;
	uint64_t io_apic = 0;
	uint32_t counts[5] = { 0 };
	uint64_t last_type = 0;

	assert_int_equal(number(0x40e, 2), 0);
	assert_int_equal(pointer, 639 * KIB);
	assert_memory_equal(at(pointer), "_MP_", 4);
	assert_int_equal(sum(pointer, 16 * number(pointer + 8, 1)), 0);
	assert_memory_equal(at(table), "PCMP", 4);
	assert_int_equal(sum(table, number(table + 4, 2)), 0);
	for (uint64_t i = 0; i < number(table + 34, 2); i++) {
		uint64_t type = number(entry, 1);

		assert_in_range(type, last_type, 4);
		if (type == 0) {
			assert_int_equal(number(entry + 1, 1), counts[0]);
			assert_int_equal(number(entry + 3, 1), counts[0] ? 1 : 3);
		} else if (type == 2) {
			io_apic = number(entry + 1, 1);
			assert_true(io_apic >= vcpu_count);
		} else if (type == 3) {
			assert_int_equal(number(entry + 5, 3), counts[3] | io_apic << 8 | counts[3] << 16);
		}
		counts[last_type = type]++;
		entry += type ? 8 : 20;
	}
	assert_int_equal(entry, table + number(table + 4, 2));
	assert_memory_equal(counts, ((uint32_t[]){ vcpu_count, 1, 1, 24, 2 }), sizeof(counts));
}

static void the_mptable_follows_the_specification(UNUSED void **state)
{
	for (request.vcpu_count = 1; request.vcpu_count <= VMM_MAX_VCPUS; request.vcpu_count++) {
		assert_done(load_elf(32), error);
		check_mptable(request.vcpu_count);
	}
}

#define assert_spoilt(member, value, text)                                                                             \
	do {                                                                                                           \
		elf = elf_file_make();                                                                                 \
		elf.member = (value);                                                                                  \
		assert_refused(load_elf(32), ENOEXEC, error, text);                                                    \
		assert_string_equal(error.field, "kernel_image_path");                                                 \
	} while (0)

static void an_unfit_elf_is_refused_by_its_cause(UNUSED void **state)
{
	assert_refused(load("", 0, 32), ENOEXEC, error, "empty");
	assert_refused(load("\x1f\x8b\x08", 3, 32), ENOEXEC, error, "compressed");
	assert_refused(load_elf(16), ENOMEM, error, "at least 17 MiB and there are 16");
	assert_refused(load_elf(1), ENOMEM, error, "mem_size_mib");
	for (size_t size = SELFMAG; size < sizeof(elf); size++)
		assert_refused(load(&elf, size, 32), ENOEXEC, error, "truncated");
	assert_spoilt(header.e_machine, EM_AARCH64, "x86-64");
	assert_spoilt(header.e_ident[EI_CLASS], ELFCLASS32, "x86-64");
	assert_spoilt(header.e_type, ET_REL, "not an executable");
	assert_spoilt(header.e_phnum, 0xffff, "program headers");
	assert_spoilt(header.e_phnum, 0, "no segment");
	assert_spoilt(header.e_phoff, UINT64_MAX, "truncated");
	assert_spoilt(segments[ELF_FILE_DATA].p_offset, UINT64_MAX, "truncated");
	assert_spoilt(segments[ELF_FILE_DATA].p_memsz, 8, "impossible size");
	assert_spoilt(segments[ELF_FILE_DATA].p_memsz, UINT64_MAX, "impossible size");
	assert_spoilt(segments[ELF_FILE_DATA].p_paddr, 0x6000, "between 1 MiB and 3 GiB");
	assert_spoilt(segments[ELF_FILE_DATA].p_paddr, 3 * GIB - 8, "between 1 MiB and 3 GiB");
	assert_spoilt(segments[ELF_FILE_NOTES].p_filesz, UINT64_MAX, "truncated");
	assert_spoilt(notes.pvh_entry, 0x2000, "entry point 0x2000");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(pvh_is_preferred),
		TEST(a_pvh_note_may_be_in_a_section_only),
		TEST(a_pvh_boot_writes_four_low_pages),
		TEST(a_plain_elf_starts_in_long_mode),
		TEST(a_bzimage_keeps_its_header_and_room_to_unpack),
		TEST(an_unfit_bzimage_is_refused),
		TEST(the_guest_is_told_of_all_memory_and_the_initrd_is_low),
		TEST(an_initrd_that_does_not_fit_is_refused),
		TEST(the_mptable_follows_the_specification),
		TEST(an_unfit_elf_is_refused_by_its_cause),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
