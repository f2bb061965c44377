/* op=send or receive. Frame n has an experimental EtherType and size= bytes of the pattern from offset n. */
#include <linux/if_ether.h>
#include <linux/virtio_net.h>

#include "bench.h"

enum { RX, TX, LARGEST_FRAME = 65536 + ETH_HLEN };

struct headers {
	struct virtio_net_hdr_v1 virtio;
	struct ethhdr ethernet;
} __attribute__((packed));

static struct virtqueue queues[2];

static void send_frames(void)
{
	static struct headers headers = { .ethernet = { .h_dest = { 2, 0, 0, 0, 0, 1 },
							.h_source = { 2, 0, 0, 0, 0, 2 } } };
	struct virtqueue *queue = &queues[TX];

	headers.ethernet.h_proto = __builtin_bswap16(ETH_P_802_EX1);
	await_go();
	for (uint64_t sent = 0, done = 0; done < count;) {
		for (; sent < count && queue->free_count >= 2; sent++) {
			struct virtio_buffer frame[] = { { &headers, sizeof(headers), false },
							 { pattern_at(sent), size, false } };

			virtqueue_add(queue, frame, 2);
		}
		virtqueue_kick(queue);
		await_used(queue, 1);
		for (struct vring_used_elem used; virtqueue_poll(queue, &used);)
			done++;
	}
}

static void receive_frames(void)
{
	static uint8_t buffers[VIRTQUEUE_MAX][sizeof(struct virtio_net_hdr_v1) + LARGEST_FRAME];
	struct virtqueue *queue = &queues[RX];

	for (size_t i = 0; i < VIRTQUEUE_MAX; i++) {
		memset(buffers[i], 0, sizeof(struct headers) + size);
		CHECK(virtqueue_add(queue, &(struct virtio_buffer){ buffers[i], sizeof(buffers[i]), true }, 1) == i);
	}
	await_go();
	for (uint64_t done = 0; done < count;) {
		virtqueue_kick(queue);
		await_used(queue, 1);
		for (struct vring_used_elem used; virtqueue_take(queue, &used); done++) {
			const uint8_t *payload = buffers[used.id] + sizeof(struct headers);

			CHECK(used.len == sizeof(struct headers) + size);
			CHECK(payload[0] == *pattern_at(done) && payload[size - 1] == *pattern_at(done + size - 1));
			virtqueue_offer(queue, (uint16_t)used.id);
		}
	}
}

void bench_net(void)
{
	/* With these a device expects buffers for frames of 64 KiB. */
	attach(VIRTIO_ID_NET, FEATURE(VIRTIO_NET_F_GUEST_CSUM) | FEATURE(VIRTIO_NET_F_GUEST_TSO4), queues, 2);
	if (option_is("op", "send"))
		send_frames();
	else
		receive_frames();
}
