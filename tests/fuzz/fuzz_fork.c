/*
 * A fork's descriptor, as far as a child takes it before it builds a machine: the parcel, the "fork" record and the
 * layout of memory. The input describes a fork, and then damages its records or its message. The "vm" record holds a
 * snapshot's records, which fuzz_snapshot.c damages.
 */
#include <sys/socket.h>

#include "tests/fuzz/support/input.h"
#include "vm/fork.h"

#define PAGES 16
#define MAX_FILES (LAYOUT_MAX_LAYERS + 2)
#define MAX_DAMAGE 4

static void describe(struct fork_contents *contents, struct input *input, uint32_t file_count)
{
	uint32_t page = 0;

	contents->layer_count = (uint32_t)input_mostly(input, file_count);
	contents->run_count = 1 + input_below(input, PAGES);
	for (uint32_t i = 0; i < contents->run_count; i++, page += 1 + input_below(input, 3)) {
		uint32_t layer = input_below(input, file_count + 1);

		contents->runs[i].first = (uint32_t)input_mostly(input, page);
		contents->runs[i].layer = (uint32_t)input_mostly(input, layer < file_count ? layer : LAYOUT_ZEROS);
	}
	contents->image_count = input_below(input, VMM_MAX_DEVICES + 1);
	for (uint32_t i = 0; i < contents->image_count; i++) {
		contents->images[i].file = input_mostly(input, input_one_in(input, 2) ? 0 : FORK_NO_FILE);
		contents->images[i].offset = input_mostly(input, 0);
		contents->images[i].length = input_mostly(input, PAGE_BYTES);
	}
}

/* Each of its pages begins with this byte. */
static int make_file(struct input *input, uint8_t byte)
{
	uint32_t pages = input_one_in(input, 32) ? input_below(input, 2 * PAGES) : PAGES;
	int fd = file_create_in_memory("a layer", pages * PAGE_BYTES, NULL);

	FUZZ_CHECK(fd >= 0);
	for (uint32_t page = 0; page < pages; page++)
		FUZZ_CHECK(fd_write_at(fd, &byte, 1, page * PAGE_BYTES) == 0);
	return fd;
}

static void damage(uint8_t *bytes, size_t length, struct input *input)
{
	for (uint32_t count = 1 + input_below(input, MAX_DAMAGE); count; count--) {
		uint32_t place = input_below(input, (uint32_t)length);

		bytes[place] = (uint8_t)input_number(input, 1);
	}
}

static int make_fork(struct fork_contents *contents, struct input *input)
{
	AUTO_PARCEL struct parcel parcel = { .fd_count = input_below(input, MAX_FILES + 1) };
	struct state_writer writer = { 0 };

	for (uint32_t i = 0; i < parcel.fd_count; i++)
		parcel.fds[i] = make_file(input, (uint8_t)(i + 1));
	describe(contents, input, parcel.fd_count);
	state_end(&writer, state_begin(&writer, "vm"));
	state_save(&writer, "fork", &fork_table, contents);
	FUZZ_CHECK(!writer.failed);
	if (input_one_in(input, 4))
		damage(writer.bytes, writer.length, input);
	parcel.bytes = writer.bytes;
	parcel.length = writer.length;
	return parcel_make(&parcel, FORK_KIND, NULL);
}

/* Replaces the fork by one whose message is damaged. */
static void damage_message(int *fork, struct input *input)
{
	uint8_t message[256];
	int fds[FD_PASS_MAX], ends[2];
	ssize_t length = fd_pass_receive(*fork, message, sizeof(message), fds, ARRAY_SIZE(fds));

	FUZZ_CHECK(length > 0 && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
	damage(message, (size_t)length, input);
	if (input_one_in(input, 4))
		length = 1 + input_below(input, (uint32_t)length);
	FUZZ_CHECK(fd_pass_send(ends[1], message, (size_t)length, fds, ARRAY_SIZE(fds)) == length);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		fd_close(&fds[i]);
	fd_close(&ends[1]);
	fd_close(fork);
	*fork = ends[0];
}

/* A layout that is accepted gives each page what its run says. */
static int map(const struct layout *layout, struct vmm_error *error)
{
	struct memory memory;
	int result;

	FUZZ_CHECK(memory_create(&memory, PAGES * PAGE_BYTES, VMM_HUGE_PAGES_NONE, NULL) == 0);
	result = memory_map_layout(&memory, *layout, error);
	for (uint32_t page = 0, run = 0; !result && page < PAGES; page++) {
		uint32_t layer;

		run += page == layout_run_end(memory.layout, run);
		layer = layout->runs[run].layer;
		FUZZ_CHECK(memory.ram[page * PAGE_BYTES] == (layer == LAYOUT_ZEROS ? 0 : layer + 1));
	}
	memory_destroy(&memory);
	return result;
}

static void check_images(const struct fork_source *source)
{
	for (const struct file_range *image = source->images; image < source->images + VMM_MAX_DEVICES; image++) {
		uint64_t size;

		FUZZ_CHECK(image->fd < 0 ||
			   (!fd_size(image->fd, &size) && range_fits(image->offset, image->length, INT64_MAX)));
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct fork_contents written, contents;
	struct input input = { data, size };
	AUTO_CLOSE int fork = make_fork(&written, &input);
	AUTO_PARCEL struct parcel parcel = { 0 };
	struct vmm_error error = { 0 };
	struct fork_source source;
	int result;

	FUZZ_CHECK(fork >= 0);
	if (input_one_in(&input, 8))
		damage_message(&fork, &input);
	result = parcel_open(&parcel, fork, FORK_KIND, &error);
	if (!result)
		result = fork_read(&source, &contents, &parcel, &error);
	if (!result) {
		check_images(&source);
		result = map(&source.layout, &error);
	}
	FUZZ_CHECK(!result || *error.message);
	return 0;
}
