/* The loaders of kernels and functions, on valid files with a few fields spoilt, and the command line. */
#include "base/fd.h"
#include "boot/boot.h"
#include "boot/cmdline.h"
#include "function/space.h"
#include "tests/fuzz/support/input.h"
#include "tests/unit/support/elf_file.h"

/* Spoils the bytes from start to end, and now and then cuts the file short. */
static int spoilt_file(struct input *input, void *file, size_t size, size_t start, size_t end)
{
	for (uint32_t count = input_below(input, 8); count; count--) {
		size_t width = BIT(input_below(input, 4));
		size_t place = start + input_below(input, (uint32_t)((end - start) / width)) * width;
		uint64_t value = input_edge(input);

		memcpy((char *)file + place, &value, width);
	}
	return memory_file(file, input_one_in(input, 16) ? input_below(input, (uint32_t)size) : size);
}

static int make_file(struct input *input)
{
	struct bzimage image = bzimage_make();
	struct elf_file elf = elf_file_make();

	if (input_one_in(input, 4))
		return spoilt_file(input, &image, sizeof(image), offsetof(struct boot_params, hdr) - 1,
				   offsetof(struct boot_params, hdr) + sizeof(struct setup_header));
	return spoilt_file(input, &elf, sizeof(elf), 0, offsetof(struct elf_file, code));
}

static void make_command_line(struct input *input, struct cmdline *line)
{
	char user[CMDLINE_BYTES + 2] = { 0 };
	size_t padding = input_one_in(input, 8) ? input_below(input, CMDLINE_BYTES + 1) : 0;
	const char *value;

	memset(user, 'x', padding);
	input_fill(input, user + padding, min_u64(16, CMDLINE_BYTES - padding));
	if (cmdline_init(line, user, NULL) < 0)
		FUZZ_CHECK(cmdline_init(line, "", NULL) == 0);
	if (cmdline_add(line, NULL, "ours=1") == 0)
		FUZZ_CHECK(strstr(line->text, "ours=1"));
	value = cmdline_find(line, "ours");
	FUZZ_CHECK(!value || (value > line->text && value <= line->text + strlen(line->text)));
}

static void load_kernel(struct input *input, int fd)
{
	static const uint64_t sizes_mib[] = { 32, 1, 2, 17, 24, 3073 };
	static const char initrd[8192];
	struct vmm_error error = { 0 };
	struct boot_result result;
	struct memory memory;
	struct cmdline line;
	struct boot_request request = {
		.kernel_fd = fd,
		.initrd_fd = input_one_in(input, 4) ? fd : -1,
		.initrd_data = initrd,
		.command_line = line.text,
	};

	request.initrd_size = input_below(input, sizeof(initrd));
	request.vcpu_count = 1 + input_below(input, VMM_MAX_VCPUS);
	make_command_line(input, &line);
	FUZZ_CHECK(!memory_create(&memory, sizes_mib[input_below(input, ARRAY_SIZE(sizes_mib))] * MIB,
				  VMM_HUGE_PAGES_NONE, NULL));
	if (boot_load(&memory, &request, &result, &error) < 0)
		FUZZ_CHECK(error.field && error.message[0]);
	else
		FUZZ_CHECK(result.entry.rip >= MIB && result.entry.rip < memory.regions[0].size);
	memory_destroy(&memory);
}

static void load_function(int fd)
{
	struct vmm_function_options options = { .max_input_size = 1, .max_output_size = 1, .stack_size = 1 };
	struct space space = { 0 };

	if (space_create(&space, fd, &options, NULL) == 0) {
		for (uint32_t i = AREA_FIRST_SEGMENT; i < space.area_count; i++) {
			FUZZ_CHECK(space.areas[i].start && space.areas[i].end < space.areas[AREA_SYSTEM].start);
			space.memory.dirty[space.areas[i].start / PAGE_BYTES / 64] = UINT64_MAX;
		}
		space_restore(&space);
	}
	space_destroy(&space);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	AUTO_CLOSE int fd = make_file(&input);

	load_kernel(&input, fd);
	load_function(fd);
	return 0;
}
