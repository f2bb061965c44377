/*
 * Speaks FUSE to the first share, as a hostile kernel would. tests/system/test_share.py lays the share out.
 *
 *	mode=escape	tries every request with every bad name on every node that it can find, and then makes "done"
 *	mode=walk	looks up and opens all that is in the share, and never forgets or closes anything
 *	mode=hold	opens "kept", and prints what is in it at each key press
 */
#include <errno.h>
#include <linux/fuse.h>

#include "runtime/virtio.h"

enum { READ_WRITE = 2, CREATE = 0100, TRUNCATE = 01000, REGULAR = 0100000, DIRECTORY = 0040000, TYPE = 0170000 };

static struct virtqueue urgent, requests;
static uint8_t request[1024];
static size_t request_length;
static struct fuse_out_header header;
static union {
	struct fuse_entry_out entry;
	struct fuse_open_out open;
	char bytes[4096];
} reply;

static void add(const void *bytes, size_t length)
{
	memcpy(request + request_length, bytes, length);
	request_length += length;
}

static void add_name(const char *name)
{
	add(name, strlen(name) + 1);
}

#define ADD(type, ...) add(&(struct type){ __VA_ARGS__ }, sizeof(struct type))

/* Sends what has been added. Returns the length of the reply, or a negative errno. */
static int send(uint32_t opcode, uint64_t node)
{
	const struct fuse_in_header in = { .opcode = opcode, .nodeid = node };
	const struct virtio_buffer buffers[] = { { &in, sizeof(in), false },
						 { request, (uint32_t)request_length, false },
						 { &header, sizeof(header), true },
						 { &reply, sizeof(reply) - 1, true } };
	uint32_t length = virtqueue_transfer(&requests, buffers, COUNT_OF(buffers));

	request_length = 0;
	CHECK(length == header.len);
	reply.bytes[length - sizeof(header)] = '\0';
	return header.error ? header.error : (int)(length - sizeof(header));
}

static uint64_t look_up(uint64_t parent, const char *name)
{
	add_name(name);
	return send(FUSE_LOOKUP, parent) > 0 ? reply.entry.nodeid : 0;
}

static int open_node(uint64_t node, uint32_t flags)
{
	ADD(fuse_open_in, .flags = flags);
	return send(FUSE_OPEN, node) < 0 ? header.error : (int)reply.open.fh;
}

static int read_from(uint32_t opcode, uint64_t node, uint64_t handle, uint64_t offset)
{
	ADD(fuse_read_in, .fh = handle, .offset = offset, .size = sizeof(reply) - 8);
	return send(opcode, node);
}

static void abuse_node(uint64_t node)
{
	open_node(node, 0);
	for (uint64_t handle = 0; handle < 5; handle++)
		CHECK(read_from(FUSE_READ, node, handle, 0) < 0 || !strstr(reply.bytes, "outside"));
	open_node(node, READ_WRITE | TRUNCATE);
	for (uint64_t handle = 0; handle < 5; handle++) {
		ADD(fuse_write_in, .fh = handle, .size = 4);
		add("evil", 4);
		send(FUSE_WRITE, node);
		ADD(fuse_fallocate_in, .fh = handle, .length = 5000);
		send(FUSE_FALLOCATE, node);
	}
	for (uint32_t valid = FATTR_MODE; valid <= FATTR_MTIME; valid *= 2) {
		ADD(fuse_setattr_in, .valid = valid, .mode = 0777, .uid = 9, .gid = 9, .size = 1);
		send(FUSE_SETATTR, node);
	}
	add((const uint32_t[]){ 4, 0 }, 8);
	add("user.evil\0evil", 14);
	send(FUSE_SETXATTR, node);
	ADD(fuse_link_in, node);
	add_name("linked");
	send(FUSE_LINK, FUSE_ROOT_ID);
	add_name("linked");
	send(FUSE_UNLINK, FUSE_ROOT_ID);
}

static void abuse_name(uint64_t parent, const char *name, uint64_t file)
{
	uint64_t node = look_up(parent, name);

	if (node)
		abuse_node(node);
	ADD(fuse_create_in, .flags = READ_WRITE | CREATE | TRUNCATE, .mode = REGULAR | 0666);
	add_name(name);
	send(FUSE_CREATE, parent);
	ADD(fuse_mkdir_in, .mode = 0777);
	add_name(name);
	send(FUSE_MKDIR, parent);
	ADD(fuse_link_in, file);
	add_name(name);
	send(FUSE_LINK, parent);
	ADD(fuse_rename_in, FUSE_ROOT_ID);
	add_name(name);
	add_name("loot");
	send(FUSE_RENAME, parent);
	ADD(fuse_rename_in, parent);
	add_name("loot");
	add_name(name);
	send(FUSE_RENAME, FUSE_ROOT_ID);
	add_name(name);
	send(FUSE_UNLINK, parent);
	add_name(name);
	send(FUSE_RMDIR, parent);
}

/* The host swaps "swapped" for a link before the key press. */
static void escape(void)
{
	static const char *const starts[] = { "file", "swapped", "up", "absolute", "to_secret", "fifo", "device" };
	static char absolute[256];
	const char *names[] = { "secret",         "new",       "..",    ".", "", "../outside/secret",
				"../outside/new", "up/secret", absolute };
	uint64_t nodes[COUNT_OF(starts) + 2] = { FUSE_ROOT_ID };
	int length = send(FUSE_READLINK, look_up(FUSE_ROOT_ID, "to_secret"));

	CHECK(length > 0 && length < (int)sizeof(absolute));
	memcpy(absolute, reply.bytes, sizeof(absolute));
	for (size_t i = 0; i < COUNT_OF(starts); i++)
		CHECK((nodes[i + 1] = look_up(FUSE_ROOT_ID, starts[i])));
	CHECK((nodes[COUNT_OF(starts) + 1] = look_up(nodes[2], "secret")));
	print("LOOKED\n");
	read_char();

	CHECK(open_node(nodes[6], 0) == -EPERM && open_node(nodes[7], 0) == -EPERM);
	ADD(fuse_rename_in, FUSE_ROOT_ID);
	add("device\0file", sizeof("device\0file"));
	CHECK(send(FUSE_RENAME, FUSE_ROOT_ID) < 0);
	for (size_t i = 0; i < COUNT_OF(nodes); i++) {
		abuse_node(nodes[i]);
		for (size_t j = 0; j < COUNT_OF(names); j++)
			abuse_name(nodes[i], names[j], nodes[1]);
	}
	ADD(fuse_mknod_in, .mode = 0020666, .rdev = 0x103);
	add_name("null");
	CHECK(send(FUSE_MKNOD, FUSE_ROOT_ID) < 0);
	ADD(fuse_mkdir_in, .mode = 0777);
	add_name("done");
	print("DONE %u\n", send(FUSE_MKDIR, FUSE_ROOT_ID) < 0 ? (unsigned)-header.error : 0);
}

static uint64_t walk(uint64_t directory)
{
	uint64_t page[sizeof(reply) / sizeof(uint64_t)], offset = 0, count = 0;
	int length;

	while ((length = read_from(FUSE_READDIRPLUS, directory, 0, offset)) > 0) {
		memcpy(page, &reply, sizeof(page));
		for (size_t at = 0; at < (size_t)length;) {
			const struct fuse_direntplus *found = (const void *)((char *)page + at);
			uint64_t node = found->entry_out.nodeid;

			at += FUSE_DIRENTPLUS_SIZE(found);
			offset = found->dirent.off;
			if (node && (found->entry_out.attr.mode & TYPE) == DIRECTORY)
				count += walk(node);
			else if (node && count++ % option_number("open_every", 1) == 0)
				CHECK(open_node(node, 0) > 0);
		}
	}
	CHECK(length == 0);
	return count;
}

static void hold(void)
{
	uint64_t node = look_up(FUSE_ROOT_ID, "kept");
	int handle = open_node(node, 0);

	do {
		CHECK(read_from(FUSE_READ, node, (uint64_t)handle, 0) > 0);
		print("HOLDS %s\n", reply.bytes);
	} while (read_char());
}

void guest_main(void)
{
	struct virtio_device device;

	CHECK(virtio_find(&device, VIRTIO_ID_FS, 0));
	virtio_negotiate(&device, 0);
	virtqueue_init(&urgent, &device, 0, 8);
	virtqueue_init(&requests, &device, 1, 8);
	virtio_start(&device);
	if (option_is("mode", "escape"))
		escape();
	else if (option_is("mode", "walk"))
		print("WALKED %lu\n", walk(FUSE_ROOT_ID));
	else
		hold();
	read_char();
}
