/* op=send or receive: count= times size= bytes of the pattern, on one connection to the host's port 5000. The
 * buffers and the window are those of Linux. */
#include <linux/virtio_vsock.h>

#include "bench.h"

enum { RX, TX, EVENT, HOST_CID = 2, GUEST_CID = 3, PORT = 5000, RX_SIZE = 4096, WINDOW = 256 * 1024 };

static struct virtqueue queues[3];
static struct packet {
	struct virtio_vsock_hdr header;
	uint8_t data[RX_SIZE];
} inbox[VIRTQUEUE_MAX];

static bool connected;
static uint64_t sent, received, announced;
static uint32_t peer_window, peer_taken;

static void transmit(uint16_t op, uint32_t length)
{
	static struct virtio_vsock_hdr headers[VIRTQUEUE_MAX];
	struct virtqueue *queue = &queues[TX];
	struct virtio_vsock_hdr *header = &headers[queue->next_avail % VIRTQUEUE_MAX];
	struct virtio_buffer packet[] = { { header, sizeof(*header), false }, { pattern_at(sent), length, false } };

	*header = (struct virtio_vsock_hdr){
		.src_cid = GUEST_CID,
		.dst_cid = HOST_CID,
		.src_port = PORT,
		.dst_port = PORT,
		.len = length,
		.type = VIRTIO_VSOCK_TYPE_STREAM,
		.op = op,
		.buf_alloc = WINDOW,
		.fwd_cnt = (uint32_t)received,
	};
	virtqueue_add(queue, packet, length ? 2 : 1);
	sent += length;
	announced = received;
}

static void take(const struct packet *packet)
{
	uint32_t length = packet->header.len;

	CHECK(packet->header.op != VIRTIO_VSOCK_OP_RST);
	connected = true;
	peer_window = packet->header.buf_alloc;
	peer_taken = packet->header.fwd_cnt;
	if (packet->header.op == VIRTIO_VSOCK_OP_RW) {
		CHECK(packet->data[0] == *pattern_at(received));
		CHECK(packet->data[length - 1] == *pattern_at(received + length - 1));
		received += length;
	}
	if (packet->header.op == VIRTIO_VSOCK_OP_CREDIT_REQUEST || received - announced >= WINDOW / 4)
		transmit(VIRTIO_VSOCK_OP_CREDIT_UPDATE, 0);
}

static void exchange(void)
{
	struct vring_used_elem used;

	virtqueue_kick(&queues[RX]);
	virtqueue_kick(&queues[TX]);
	await_used(queues, 2);
	while (virtqueue_poll(&queues[TX], &used))
		continue;
	while (virtqueue_take(&queues[RX], &used)) {
		take(&inbox[used.id]);
		virtqueue_offer(&queues[RX], (uint16_t)used.id);
	}
}

static uint32_t next_length(void)
{
	uint32_t credit = peer_window - ((uint32_t)sent - peer_taken), rest = size - (uint32_t)(sent % size);

	return sent == count * size ? 0 : credit < rest ? credit : rest;
}

void bench_vsock(void)
{
	attach(VIRTIO_ID_VSOCK, 0, queues, EVENT + 1);
	for (size_t i = 0; i < VIRTQUEUE_MAX; i++)
		CHECK(virtqueue_add(&queues[RX], &(struct virtio_buffer){ &inbox[i], sizeof(inbox[i]), true }, 1) == i);
	transmit(VIRTIO_VSOCK_OP_REQUEST, 0);
	while (!connected)
		exchange();
	await_go();

	if (option_is("op", "receive")) {
		while (received < count * size)
			exchange();
		return;
	}
	while (sent < count * size || queues[TX].free_count < VIRTQUEUE_MAX) {
		while (next_length() && queues[TX].free_count > 4)
			transmit(VIRTIO_VSOCK_OP_RW, next_length());
		exchange();
	}
}
