/*
 * What a sandbox's host reads from the agent: frames, streams, and the trees of --copy-out. The input composes
 * frames that are mostly valid, with names and link targets that aim at a folder beside the destination. Afterwards
 * that folder must be as it was, and the destination must be within its budget and hold nothing special.
 */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/tree.h"
#include "base/fd.h"
#include "tests/fuzz/support/input.h"
#include "tests/unit/support/descriptors.h"

#define BUDGET (600 * KIB)
#define SCRIPT_BYTES MIB

/* The guest's side: all that it will say, written as the host waits. */
struct guest {
	int fd;
	size_t length, sent, waits;
	char script[SCRIPT_BYTES];
};

static struct guest guest;
static struct channel channel;
static struct stream streams[STREAM_COUNT];
static char payload[FRAME_MAX_BYTES];
static uint64_t bytes_found;

static size_t add_name(struct input *input, size_t at)
{
	static const char *const names[] = { "a",          "b", "soft", "hard",       "..",
					     ".",          "",  "a/b",  "../outside", "../outside/victim",
					     "soft/victim" };

	if (!input_one_in(input, 32))
		return (size_t)(stpcpy(payload + at,
				       names[input_below(input, input_one_in(input, 4) ? ARRAY_SIZE(names) : 4)]) +
				1 - payload);
	memset(payload + at, 'n', 257);
	at += 255 + input_below(input, 2);
	payload[at] = '\0';
	return at + 1;
}

static size_t compose_payload(struct input *input, uint16_t type)
{
	struct tree_entry entry;

	memset(payload, 0, KIB);
	switch (type) {
	case FRAME_DIRECTORY:
	case FRAME_FILE:
	case FRAME_LINK:
		entry = (struct tree_entry){ (int64_t)input_mostly(input, 0), input_mostly(input, 0) };
		memcpy(payload, &entry, sizeof(entry));
		return type == FRAME_LINK ? add_name(input, add_name(input, sizeof(entry)))
					  : add_name(input, sizeof(entry));
	case FRAME_FAILURE:
		return add_name(input, 0);
	case FRAME_HOLE:
		memcpy(payload, &(uint64_t){ input_mostly(input, input_below(input, 3 * PAGE_BYTES)) },
		       sizeof(uint64_t));
		return sizeof(uint64_t);
	case FRAME_CREDIT:
		input_fill(input, payload, sizeof(uint32_t));
		return sizeof(uint32_t);
	case FRAME_DATA:
	case FRAME_CONTENTS:
		return input_below(input, input_one_in(input, 4) ? FRAME_MAX_BYTES + 1 : 16);
	default:
		return 0;
	}
}

static void compose(struct input *input, uint16_t first_type, uint16_t last_type)
{
	while (input->length) {
		uint16_t type =
			(uint16_t)input_mostly(input, first_type + input_below(input, last_type - first_type + 1U));
		uint16_t value = (uint16_t)input_mostly(
			input, first_type == FRAME_DATA ? input_below(input, STREAM_COUNT) : 0755);
		size_t length = compose_payload(input, type);
		struct frame_header header = { type, value, (uint32_t)input_mostly(input, length) };
		size_t copies = input_one_in(input, 32) ? input_below(input, 256) : 1;

		for (; copies && range_fits(guest.length, sizeof(header) + length, SCRIPT_BYTES); copies--) {
			memcpy(mempcpy(guest.script + guest.length, &header, sizeof(header)), payload, length);
			guest.length += sizeof(header) + length;
		}
	}
}

static int feed(UNUSED void *context, struct pollfd *fds, size_t count)
{
	ssize_t sent =
		write(guest.fd, guest.script + guest.sent, min_u64(guest.length - guest.sent, ++guest.waits * 61));

	guest.sent += sent > 0 ? (size_t)sent : 0;
	if (guest.sent == guest.length)
		shutdown(guest.fd, SHUT_WR);
	(void)!read(guest.fd, payload, sizeof(payload));
	FUZZ_CHECK(poll(fds, count, 0) > 0);
	return 0;
}

static void fuzz_streams(struct input *input)
{
	bool stalled = input_one_in(input, 2), broken = input_one_in(input, 4);
	struct frame frame;
	int ends[2], result = 0;

	FUZZ_CHECK(pipe2(ends, O_NONBLOCK) == 0);
	if (broken)
		fd_close(&ends[0]);
	memset(streams, 0, sizeof(streams));
	streams[0].fd = open(input_one_in(input, 2) ? "/dev/zero" : "/dev/null", O_RDONLY);
	streams[1].fd = stalled ? fd_take(&ends[1]) : open("/dev/null", O_WRONLY);
	streams[2].drops = input_one_in(input, 2);
	streams[2].fd = streams[2].drops ? -1 : open("/dev/null", O_WRONLY);
	streams[1].is_sink = streams[2].is_sink = true;
	compose(input, FRAME_DATA, FRAME_NO_READER);
	while (result >= 0) {
		result = streams_next(streams, &channel, &frame) ?: streams_serve(streams, &channel, NULL);
		if (result > 0 && frame_string(&frame))
			FUZZ_CHECK(strlen(frame.payload) == frame.length - 1);
	}
	for (size_t i = 0; i < STREAM_COUNT; i++) {
		FUZZ_CHECK(streams[i].queue.start <= streams[i].queue.end && streams[i].queue.end <= CHANNEL_BYTES);
		fd_close(&streams[i].fd);
	}
	fd_close(&ends[0]);
	fd_close(&ends[1]);
}

static void remove_checked(int parent, const char *name);

/* Removes what is in a folder, and counts it. */
static void empty_folder(int parent, const char *name)
{
	const struct dirent *entry;
	DIR *folder;

	FUZZ_CHECK(fchmodat(parent, name, 0700, 0) == 0);
	folder = fdopendir(openat(parent, name, O_RDONLY | O_NOFOLLOW));
	FUZZ_CHECK(folder);
	while ((entry = readdir(folder)))
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			remove_checked(dirfd(folder), entry->d_name);
	closedir(folder);
}

static void remove_checked(int parent, const char *name)
{
	struct stat status;

	FUZZ_CHECK(fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0);
	FUZZ_CHECK(S_ISDIR(status.st_mode) || S_ISREG(status.st_mode) || S_ISLNK(status.st_mode));
	FUZZ_CHECK(!(status.st_mode & (S_ISUID | S_ISGID | S_ISVTX)) && *name != '.');
	bytes_found +=
		S_ISREG(status.st_mode) ? min_u64((uint64_t)status.st_size, (uint64_t)status.st_blocks * 512) : 0;
	if (S_ISDIR(status.st_mode))
		empty_folder(parent, name);
	FUZZ_CHECK(unlinkat(parent, name, S_ISDIR(status.st_mode) ? AT_REMOVEDIR : 0) == 0);
}

static void fuzz_tree(struct input *input)
{
	char path[] = "/tmp/vmm-fuzz-XXXXXX";
	AUTO_CLOSE int top = open(mkdtemp(path) ? path : "", O_PATH);
	struct place place = { .parent = top, .name = "out", .path = "out" };
	static const char *const patterns[] = { "hard", "a/b", NULL };
	struct tree_rules rules = {
		.budget = BUDGET, .permissions = ALLPERMS, .owner = OWNER_CALLER, .mirror = input_one_in(input, 2)
	};
	struct vmm_error error;
	struct stat victim;
	int result = 0;

	FUZZ_CHECK(!mkdirat(top, "out", 0700) && !mkdirat(top, "outside", 0700) &&
		   !mknodat(top, "outside/victim", S_IFREG | 0600, 0) && !symlinkat("../outside", top, "out/soft") &&
		   !linkat(top, "outside/victim", top, "out/hard", 0));
	rules.filter.patterns = input_one_in(input, 2) ? patterns : NULL;
	compose(input, FRAME_DIRECTORY, FRAME_HOLE);
	while (!result || result == -EREMOTE)
		result = tree_receive(&channel, &place, &rules, &error);

	/* What is excluded is still the victim's other name, unless the top has become a file. */
	if (rules.filter.patterns && !fstatat(top, "out/.", &victim, 0))
		FUZZ_CHECK(!fstatat(top, "out/hard", &victim, AT_SYMLINK_NOFOLLOW) && victim.st_nlink == 2);
	bytes_found = 0;
	remove_checked(top, "out");
	FUZZ_CHECK(bytes_found <= BUDGET - rules.budget && rules.budget <= BUDGET);
	FUZZ_CHECK(!fstatat(top, "outside/victim", &victim, AT_SYMLINK_NOFOLLOW));
	FUZZ_CHECK(victim.st_mode == (S_IFREG | 0600) && !victim.st_size && victim.st_mtime > 0);
	FUZZ_CHECK(!unlinkat(top, "outside/victim", 0) && !unlinkat(top, "outside", AT_REMOVEDIR) && !rmdir(path));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	int ends[2], descriptors = count_descriptors();

	signal(SIGPIPE, SIG_IGN);
	FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
	guest.length = guest.sent = guest.waits = 0;
	guest.fd = ends[0];
	channel.fd = ends[1];
	channel.wait = feed;
	channel.in.start = channel.in.end = channel.out.start = channel.out.end = 0;
	if (input_one_in(&input, 4))
		fuzz_streams(&input);
	else
		fuzz_tree(&input);
	close(ends[0]);
	close(ends[1]);
	FUZZ_CHECK(count_descriptors() == descriptors);
	return 0;
}
