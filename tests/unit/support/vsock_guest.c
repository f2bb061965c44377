#include "vsock_guest.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/unix_socket.h"

#define HEADER_BYTES ((uint32_t)sizeof(struct virtio_vsock_hdr))

static struct virtio_device *create_device(struct vsock_guest *guest)
{
	const struct vmm_vsock config = { .guest_cid = GUEST_CID, .uds_path = guest->path };
	struct virtio_device *device;

	assert_int_equal(vsock_create(&guest->driver->host, &config, guest->listener, &device, NULL), 0);
	return device;
}

struct vsock_guest *vsock_guest_create(void)
{
	struct vsock_guest *guest = malloc(sizeof(*guest));

	assert_non_null(guest);
	*guest = (struct vsock_guest){ .driver = driver_create(), .folder = "/tmp/vmm-vsock-XXXXXX" };
	assert_non_null(mkdtemp(guest->folder));
	snprintf(guest->path, sizeof(guest->path), "%s/v", guest->folder);
	guest->listener = unix_listen(guest->path, NULL);
	assert_true(guest->listener >= 0);
	guest->tx_buffer = driver_allocate(guest->driver, HEADER_BYTES + 2 * VSOCK_WINDOW);
	driver_attach(guest->driver, create_device(guest));
	return guest;
}

void vsock_guest_destroy(struct vsock_guest *guest)
{
	driver_destroy(guest->driver);
	close(guest->listener);
	unlink(guest->path);
	rmdir(guest->folder);
	free(guest);
}

/* Cut within the header, where no driver would. */
static void post_buffer(struct vsock_guest *guest, uint64_t address)
{
	const struct driver_buffer pieces[] = { { address, 10, true },
						{ address + 10, HEADER_BYTES + GUEST_RX_PAYLOAD - 10, true } };

	guest->rx_buffers[driver_post(guest->driver, VSOCK_RX, pieces, ARRAY_SIZE(pieces))] = address;
}

void vsock_guest_post(struct vsock_guest *guest, uint32_t buffers)
{
	while (buffers--)
		post_buffer(guest, driver_allocate(guest->driver, HEADER_BYTES + GUEST_RX_PAYLOAD));
}

void vsock_guest_start(struct vsock_guest *guest, uint32_t buffers)
{
	driver_activate(guest->driver, BIT(VIRTIO_RING_F_EVENT_IDX));
	vsock_guest_post(guest, buffers);
}

void vsock_guest_restore(struct vsock_guest *guest)
{
	assert_int_equal(driver_migrate(guest->driver, create_device(guest), NULL), 0);
	driver_resume(guest->driver);
}

struct virtio_vsock_hdr link_header(const struct link *link, uint16_t operation)
{
	return (struct virtio_vsock_hdr){
		.src_cid = GUEST_CID,
		.dst_cid = 2,
		.src_port = link->guest_port,
		.dst_port = link->host_port,
		.type = VIRTIO_VSOCK_TYPE_STREAM,
		.op = operation,
		.buf_alloc = link->buffer,
		.fwd_cnt = link->consumed,
	};
}

void vsock_guest_send(struct vsock_guest *guest, struct virtio_vsock_hdr header, const void *payload)
{
	uint32_t length = HEADER_BYTES + (payload ? header.len : 0);
	uint32_t first = length / 3;
	const struct driver_buffer pieces[] = { { guest->tx_buffer, first, false },
						{ guest->tx_buffer + first, length - first, false } };
	uint8_t *bytes = driver_host(guest->driver, guest->tx_buffer);
	struct vring_used_elem used;

	memcpy(bytes, &header, sizeof(header));
	if (payload)
		memcpy(bytes + sizeof(header), payload, header.len);
	driver_post(guest->driver, VSOCK_TX, pieces, ARRAY_SIZE(pieces));
	assert_true(driver_take(guest->driver, VSOCK_TX, &used, 0) || driver_needs_reset(guest->driver));
}

bool vsock_guest_receive(struct vsock_guest *guest, struct virtio_vsock_hdr *header)
{
	struct vring_used_elem used;
	const uint8_t *bytes;

	if (!driver_take(guest->driver, VSOCK_RX, &used, 0))
		return false;
	bytes = driver_host(guest->driver, guest->rx_buffers[used.id]);
	memcpy(header, bytes, sizeof(*header));
	assert_int_equal(used.len, sizeof(*header) + header->len);
	assert_in_range(header->len, 0, GUEST_RX_PAYLOAD);
	assert_true(header->src_cid == 2 && header->dst_cid == GUEST_CID && header->type == VIRTIO_VSOCK_TYPE_STREAM);
	memcpy(guest->payload, bytes + sizeof(*header), header->len);
	post_buffer(guest, guest->rx_buffers[used.id]);
	return true;
}

void link_send(struct vsock_guest *guest, const struct link *link, uint16_t operation, uint32_t flags)
{
	struct virtio_vsock_hdr header = link_header(link, operation);

	header.flags = flags;
	vsock_guest_send(guest, header, NULL);
}

void link_write(struct vsock_guest *guest, const struct link *link, const void *data, uint32_t length)
{
	struct virtio_vsock_hdr header = link_header(link, VIRTIO_VSOCK_OP_RW);

	header.len = length;
	vsock_guest_send(guest, header, data);
}

struct virtio_vsock_hdr link_expect(struct vsock_guest *guest, const struct link *link, uint16_t operation)
{
	struct virtio_vsock_hdr header = { 0 };

	assert_true(vsock_guest_receive(guest, &header));
	assert_int_equal(header.op, operation);
	assert_int_equal(header.src_port, link->host_port);
	assert_int_equal(header.dst_port, link->guest_port);
	return header;
}

int vsock_guest_dial(struct vsock_guest *guest, const char *text)
{
	int fd = unix_connect(guest->path, SOCK_NONBLOCK, NULL);

	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	return fd;
}

struct link link_accept(struct vsock_guest *guest, int fd)
{
	struct virtio_vsock_hdr request = { 0 };
	struct link link;

	assert_true(vsock_guest_receive(guest, &request));
	assert_int_equal(request.op, VIRTIO_VSOCK_OP_REQUEST);
	link = (struct link){ fd, request.src_port, request.dst_port, GUEST_BUFFER, 0 };
	link_send(guest, &link, VIRTIO_VSOCK_OP_RESPONSE, 0);
	return link;
}

struct link link_open(struct vsock_guest *guest, uint32_t port)
{
	char line[32], answer[32] = "";
	struct link link;

	snprintf(line, sizeof(line), "CONNECT %u\n", port);
	link = link_accept(guest, vsock_guest_dial(guest, line));
	assert_int_equal(link.guest_port, port);
	snprintf(line, sizeof(line), "OK %u\n", link.host_port);
	assert_true(read(link.fd, answer, sizeof(answer) - 1) > 0);
	assert_string_equal(answer, line);
	return link;
}
