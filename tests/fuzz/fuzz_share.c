/*
 * Fuzzes a share that is full of links to what lies beside it, while the host swaps names too. After each run, nothing
 * beside the share may have changed, and nothing in it either if it is read-only.
 */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "devices/fs/device.h"
#include "tests/fuzz/support/device.h"
#include "tests/unit/support/share_client.h"

#define SECRET "what lies outside"
#define KNOWN_NODES 16

enum { READ_ONLY = 1, SINGLE_FILE = 2, NOT_ROOT = 4 };

static const char *const watched[] = { ".", "secret", "outside", "outside/file", "share", "share/file", "share/dir" };
#define WATCHED_OUTSIDE 4

static const char *const names[] = { "file",      "dir",       "new",  "other",     "up",      "link",
				     "fifo",      "..",        ".",    "../secret", "up/file", "",
				     "user.a",    "trusted.a", "dir/", "secret",    "../new",  "user.vmm.owner",
				     "../outside" };

static char folder[PATH_MAX];
static int shared = -1;
static struct stat before[ARRAY_SIZE(watched)];
static uint64_t nodes[KNOWN_NODES];
static uint32_t node_count;
static bool host_has_written;

static void put(const char *path, const char *text)
{
	AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT, 0644);

	FUZZ_CHECK(fd_write_all(fd, text, strlen(text)) == 0);
}

static void lay_out(void)
{
	const struct timespec long_ago[2] = { 0 };

	make_folder(folder);
	FUZZ_CHECK(!chdir(folder) && !mkdir("share", 0755) && !mkdir("share/dir", 0755) && !mkdir("outside", 0755));
	put("secret", SECRET);
	put("outside/file", SECRET);
	put("share/file", "shared");
	put("share/dir/file", "shared");
	FUZZ_CHECK(!symlink("../outside", "share/up") && !symlink("../secret", "share/link"));
	FUZZ_CHECK(!mkfifo("share/fifo", 0644));
	for (size_t i = 0; i < ARRAY_SIZE(watched); i++)
		FUZZ_CHECK(!utimensat(AT_FDCWD, watched[i], long_ago, 0) && !lstat(watched[i], &before[i]));
	nodes[0] = FUSE_ROOT_ID;
	node_count = 1;
	host_has_written = false;
}

static struct virtio_device *create(struct fuzz *fuzz)
{
	const struct vmm_share config = { .id = "a",
					  .path_on_host = fuzz->variant & SINGLE_FILE ? "share/file" : "share",
					  .read_only = fuzz->variant & READ_ONLY };
	struct virtio_device *device;

	if (shared < 0) {
		lay_out();
		shared = fs_open_share(&config, NULL);
	}
	FUZZ_CHECK(fs_device_create(&fuzz->driver->host, &config, shared, 3, &device, NULL) == 0);
	fs_device_server(device)->max_nodes = 8;
	fs_device_server(device)->privileged &= !(fuzz->variant & NOT_ROOT);
	return device;
}

static void remember(uint64_t node)
{
	if (node)
		nodes[1 + node_count++ % (KNOWN_NODES - 1)] = node;
}

static uint64_t any_node(struct input *input)
{
	uint64_t node = nodes[input_below(input, KNOWN_NODES)];

	return input_mostly(input, node ? node : FUSE_ROOT_ID);
}

/* Returns the argument's size, and through name_count how many names follow it. */
static size_t compose_argument(struct input *input, uint32_t opcode, union fs_argument *argument, uint32_t *name_count)
{
	uint64_t handle = input_mostly(input, 1 + input_below(input, 3));
	uint64_t offset = input_mostly(input, input_below(input, 200));
	uint32_t size = (uint32_t)input_mostly(input, input_below(input, 1000));
	uint32_t bits = (uint32_t)input_number(input, 2);

	*name_count = 1;
	switch (opcode) {
	case FUSE_INIT:
		argument->init = (struct fuse_init_in){ .major = FUSE_KERNEL_VERSION, .minor = size, .flags = bits };
		return sizeof(argument->init);
	case FUSE_SETATTR:
		input_fill(input, &argument->setattr, sizeof(argument->setattr));
		argument->setattr.size = offset;
		return sizeof(argument->setattr);
	case FUSE_CREATE:
	case FUSE_MKNOD:
	case FUSE_OPEN:
		argument->create = (struct fuse_create_in){ .flags = bits, .mode = (uint32_t)input_number(input, 2) };
		return sizeof(argument->create);
	case FUSE_MKDIR:
	case FUSE_GETXATTR:
	case FUSE_LISTXATTR:
	case FUSE_SETXATTR:
	case FUSE_FORGET:
	case FUSE_BATCH_FORGET:
		argument->handle = size;
		return sizeof(argument->handle);
	case FUSE_LINK:
	case FUSE_RENAME:
	case FUSE_RENAME2:
		*name_count = 2;
		argument->rename = (struct fuse_rename2_in){ .newdir = any_node(input), .flags = bits % 8 };
		return opcode == FUSE_RENAME2 ? sizeof(argument->rename) : sizeof(argument->link);
	case FUSE_FALLOCATE:
		argument->fallocate = (struct fuse_fallocate_in){ handle, offset, size % 10000, bits % 64, 0 };
		return sizeof(argument->fallocate);
	case FUSE_IOCTL:
		argument->ioctl = (struct fuse_ioctl_in){ .cmd = (uint32_t)input_mostly(input, VMM_SHARE_SET_OWNER) };
		return sizeof(argument->ioctl);
	case FUSE_COPY_FILE_RANGE:
		argument->copy =
			(struct fuse_copy_file_range_in){ handle, 0, any_node(input), bits % 4, offset, size, 0 };
		return sizeof(argument->copy);
	case FUSE_LOOKUP:
	case FUSE_SYMLINK:
	case FUSE_UNLINK:
	case FUSE_RMDIR:
	case FUSE_REMOVEXATTR:
		*name_count = 2;
		return 0;
	default:
		argument->write = (struct fuse_write_in){ handle, offset, size, bits % 8, 0, bits, 0 };
		return sizeof(argument->write);
	}
}

static void compose(struct fuzz *fuzz, UNUSED uint32_t queue, struct fuzz_request *request)
{
	struct input *input = &fuzz->input;
	struct fuse_in_header header = { .opcode = (uint32_t)input_mostly(input, 1 + input_below(input, FUSE_SYNCFS)) };
	union fs_argument argument = { 0 };
	uint32_t name_count;
	size_t size = compose_argument(input, header.opcode, &argument, &name_count);
	char *next;

	header.nodeid = any_node(input);
	header.uid = header.gid = input_below(input, 2);
	next = mempcpy(mempcpy(request->bytes, &header, sizeof(header)), &argument, size);
	while (name_count--)
		next = stpcpy(next, names[input_below(input, ARRAY_SIZE(names))]) + 1;
	request->readable = (uint32_t)input_mostly(input, (uint64_t)(next - (char *)request->bytes) + 1000);
	request->writable = (uint32_t)input_mostly(input, PAGE_BYTES);
}

static void used(UNUSED struct fuzz *fuzz, UNUSED uint32_t queue, const void *bytes, size_t length)
{
	uint64_t node;

	FUZZ_CHECK(!memmem(bytes, length, SECRET, strlen(SECRET)));
	if (length >= sizeof(struct fuse_out_header) + sizeof(struct fuse_entry_out)) {
		memcpy(&node, (const char *)bytes + sizeof(struct fuse_out_header), sizeof(node));
		remember(node);
	}
}

/* Either gives the guest a head start, with a file that it has looked up and opened, or swaps two names. */
static void act(struct fuzz *fuzz)
{
	struct client client = { .server = fs_device_server(fuzz->driver->device) };
	const char *name = names[input_below(&fuzz->input, 7)];

	if (input_one_in(&fuzz->input, 4)) {
		host_has_written = true;
		renameat2(shared, name, shared, names[input_below(&fuzz->input, 7)], RENAME_EXCHANGE);
	} else if (client_lookup(&client, any_node(&fuzz->input), name) == 0) {
		remember(client.entry.nodeid);
		client_open(&client, client.entry.nodeid, fuzz->variant & READ_ONLY ? O_RDONLY : O_RDWR);
	}
}

static void finish(struct fuzz *fuzz)
{
	bool frozen = (fuzz->variant & READ_ONLY) && !host_has_written;

	for (size_t i = 0; i < (frozen ? ARRAY_SIZE(watched) : WATCHED_OUTSIDE); i++) {
		struct stat now;

		FUZZ_CHECK(lstat(watched[i], &now) == 0);
		now.st_atim = before[i].st_atim;
		FUZZ_CHECK(!memcmp(&now, &before[i], offsetof(struct stat, st_ctim) + sizeof(now.st_ctim)));
		FUZZ_CHECK(lgetxattr(watched[i], "user.a", NULL, 0) < 0);
	}
	fd_close(&shared);
	remove_folder(folder);
	memset(nodes, 0, sizeof(nodes));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { create, compose, used, act, finish };
	AUTO_CLOSE int start = open(".", O_PATH);
	int result;

	/* In memory, where a flush costs nothing. A share's own threads have SIGXFSZ blocked. */
	setenv("TMPDIR", "/dev/shm", 1);
	signal(SIGXFSZ, SIG_IGN);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 64 * MIB, 64 * MIB });
	result = fuzz_device(&target, data, size);
	FUZZ_CHECK(fchdir(start) == 0);
	return result;
}
