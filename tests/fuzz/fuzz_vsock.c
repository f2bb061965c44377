/* Both sides of the vsock device: the guest's packets, and the host's sockets with their CONNECT lines. */
#include <linux/virtio_vsock.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/unix_socket.h"
#include "devices/vsock/vsock.h"
#include "tests/fuzz/support/device.h"

#define GUEST_CID 3
#define SERVED_PORT 1 /* the host listens on it, with a short queue */
#define SOCKETS 4

enum { QUEUE_RX, QUEUE_TX };

static char folder[] = "/tmp/vmm-fuzz-XXXXXX";
static char path[64], served_path[64];
static int listener = -1, server = -1;
static int sockets[SOCKETS];

/* The last few headers from the device, for the guest to answer. */
static struct virtio_vsock_hdr seen[4];

static void remove_folder(void)
{
	rmdir(folder);
}

static void open_host(void)
{
	if (!*path) {
		FUZZ_CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
		snprintf(path, sizeof(path), "%s/v", folder);
		snprintf(served_path, sizeof(served_path), "%s/v_%d", folder, SERVED_PORT);
	}
	listener = unix_listen(path, NULL);
	server = unix_listen(served_path, NULL);
	FUZZ_CHECK(listener >= 0 && server >= 0 && listen(server, 1) == 0);
	memset(sockets, -1, sizeof(sockets));
	memset(seen, 0, sizeof(seen));
}

static struct virtio_device *create(struct fuzz *fuzz)
{
	const struct vmm_vsock config = { .guest_cid = GUEST_CID, .uds_path = fuzz->variant == 0xff ? NULL : path };
	struct virtio_device *device;

	if (listener < 0)
		open_host();
	FUZZ_CHECK(vsock_create(&fuzz->driver->host, &config, config.uds_path ? listener : -1, &device, NULL) == 0);
	return device;
}

static void compose_packet(struct input *input, struct fuzz_request *request)
{
	static const uint16_t operations[] = {
		VIRTIO_VSOCK_OP_RW,
		VIRTIO_VSOCK_OP_RW,
		VIRTIO_VSOCK_OP_REQUEST,
		VIRTIO_VSOCK_OP_RESPONSE,
		VIRTIO_VSOCK_OP_SHUTDOWN,
		VIRTIO_VSOCK_OP_RST,
		VIRTIO_VSOCK_OP_CREDIT_UPDATE,
		VIRTIO_VSOCK_OP_CREDIT_REQUEST,
	};
	static const uint32_t sizes[] = { 64 * KIB, 1, 100, 5000 };
	const struct virtio_vsock_hdr *answered = &seen[input_below(input, ARRAY_SIZE(seen))];
	struct virtio_vsock_hdr header = { .src_port = answered->dst_port, .dst_port = answered->src_port };

	header.op = operations[input_below(input, ARRAY_SIZE(operations))];
	if (header.op == VIRTIO_VSOCK_OP_REQUEST) {
		header.src_port = input_below(input, 8);
		header.dst_port = SERVED_PORT + input_one_in(input, 4);
	}
	if (header.op == VIRTIO_VSOCK_OP_RW)
		header.len = sizes[input_below(input, ARRAY_SIZE(sizes))];
	header.src_cid = GUEST_CID;
	header.dst_cid = 2;
	header.type = VIRTIO_VSOCK_TYPE_STREAM;
	header.flags = input_below(input, 4);
	header.buf_alloc = sizes[input_below(input, ARRAY_SIZE(sizes))];
	memcpy(request->bytes, &header, sizeof(header));
	request->readable = (uint32_t)input_mostly(input, sizeof(header) + header.len);
	while (input_one_in(input, 8)) {
		uint32_t place = input_below(input, sizeof(header));

		request->bytes[place] = (uint8_t)input_number(input, 1);
	}
}

static void compose(struct fuzz *fuzz, uint32_t queue, struct fuzz_request *request)
{
	if (queue == QUEUE_TX)
		compose_packet(&fuzz->input, request);
	else if (queue == QUEUE_RX)
		request->writable = (uint32_t)input_mostly(&fuzz->input, input_one_in(&fuzz->input, 4) ? 50 : 4096);
	else
		request->writable = (uint32_t)input_mostly(&fuzz->input, sizeof(struct virtio_vsock_event));
}

static void used(UNUSED struct fuzz *fuzz, uint32_t queue, const void *bytes, size_t length)
{
	if (queue != QUEUE_RX)
		return;
	FUZZ_CHECK(length >= sizeof(*seen));
	memmove(seen + 1, seen, sizeof(seen) - sizeof(*seen));
	memcpy(seen, bytes, sizeof(*seen));
}

static int open_socket(struct fuzz *fuzz)
{
	struct input *input = &fuzz->input;
	char line[32] = "CONNECT 5\n";
	size_t length = strlen(line);
	int pair[2];

	switch (input_below(input, 3)) {
	case 0:
		return accept4(server, NULL, NULL, SOCK_NONBLOCK);
	case 1:
		FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
		FUZZ_CHECK(vsock_adopt(fuzz->driver->device, input_below(input, 2), SERVED_PORT, pair[1]) == 0);
		return pair[0];
	default:
		if (input_one_in(input, 4)) {
			size_t kept = input_below(input, (uint32_t)length);

			length = kept + input_below(input, (uint32_t)(sizeof(line) - kept));
			input_fill(input, line + kept, length - kept);
		}
		pair[0] = unix_connect(path, SOCK_NONBLOCK, NULL);
		FUZZ_CHECK(pair[0] < 0 || write(pair[0], line, length) == (ssize_t)length);
		return pair[0] < 0 ? -1 : pair[0];
	}
}

static void act(struct fuzz *fuzz)
{
	static char data[100000];
	struct input *input = &fuzz->input;
	int *fd = &sockets[input_below(input, SOCKETS)];
	size_t length = input_one_in(input, 2) ? sizeof(data) : 10;

	if (*fd < 0) {
		*fd = open_socket(fuzz);
		return;
	}
	switch (input_below(input, 6)) {
	case 0 ... 1:
		send(*fd, data, length, 0);
		break;
	case 2 ... 3:
		recv(*fd, data, length, 0);
		break;
	case 4:
		shutdown(*fd, input_one_in(input, 2) ? SHUT_RD : SHUT_WR);
		break;
	default:
		fd_close(fd);
	}
}

static void finish(UNUSED struct fuzz *fuzz)
{
	for (size_t i = 0; i < SOCKETS; i++)
		fd_close(&sockets[i]);
	fd_close(&listener);
	fd_close(&server);
	unlink(path);
	unlink(served_path);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { create, compose, used, act, finish };

	return fuzz_device(&target, data, size);
}
