/*
 * From the guest to the host.
 *
 * The start of each packet, enough for all its headers, is copied out of guest memory. Every decision is made on that
 * copy and the backend gets that same copy, so a guest that rewrites its buffer meanwhile cannot slip a frame for the
 * metadata service past us. The payload goes from the guest's pages to the backend untouched.
 */
#include <string.h>

#include "devices/net/net.h"

struct packet {
	struct iov bytes;
	uint8_t head[NET_HEADER_BYTES + MMDS_HEAD_BYTES];
	struct iovec segments[1 + VIRTQ_MAX_SIZE];
};

static bool packet_take(struct packet *packet, struct iov *guest)
{
	size_t length = guest->length;
	size_t head_length = min_u64(length, sizeof(packet->head));

	if (length < NET_HEADER_BYTES + ETH_HLEN || length > NET_MAX_PACKET ||
	    !iov_read(guest, packet->head, head_length))
		return false;
	packet->segments[0] = (struct iovec){ packet->head, head_length };
	packet->bytes = (struct iov){ packet->segments, 1 + iov_clone(guest, packet->segments + 1).count, length };
	return true;
}

static void note_failure(struct net *net, int result)
{
	if (result == -EAGAIN) {
		net->congested = true;
		return;
	}
	if (result == -EPERM) {
		counter_add(&net->counters.tx_filtered_frames, 1);
		net->readable = true; /* the filter may have left a reply */
		return;
	}
	counter_add(&net->counters.tx_fails, 1);
	if (net->gone)
		return;
	counter_add(&net->counters.tap_write_fails, 1);
	if (result == -EPIPE)
		net_lose_backend(net);
	else
		virtio_warn(&net->virtio, "dropped a frame from the guest: %s", error_text(-result));
}

static void send_to_backend(struct net *net, struct packet *packet)
{
	const uint8_t *source = packet->head + NET_HEADER_BYTES + offsetof(struct ethhdr, h_source);
	size_t length = packet->bytes.length - NET_HEADER_BYTES;
	int result = net->gone ? -EPIPE : net->backend->ops->send(net->backend, &packet->bytes);

	if (result != -EAGAIN)
		throttle_charge(&net->tx_throttle, length);
	if (result < 0) {
		note_failure(net, result);
		return;
	}
	counter_add(&net->counters.tx_count, 1);
	counter_add(&net->counters.tx_packets_count, 1);
	counter_add(&net->counters.tx_bytes_count, length);
	if (net->virtio.offered & BIT(VIRTIO_NET_F_MAC) && memcmp(source, net->mac, ETH_ALEN) != 0)
		counter_add(&net->counters.tx_spoofed_mac_count, 1);
}

static void send_chain(struct net *net, struct virtq_chain *chain)
{
	struct packet packet;

	if (!packet_take(&packet, &chain->readable)) {
		counter_add(&net->counters.tx_malformed_frames, 1);
	} else if (mmds_claims(&net->mmds, packet.head + NET_HEADER_BYTES, packet.bytes.length - NET_HEADER_BYTES)) {
		iov_skip(&packet.bytes, NET_HEADER_BYTES);
		mmds_input(&net->mmds, &packet.bytes);
	} else {
		send_to_backend(net, &packet);
	}
}

/* Returns whether another may follow at once. */
static bool transmit_one(struct net *net)
{
	struct virtq *queue = &net->virtio.queues[NET_TX_QUEUE];
	struct virtq_chain chain;

	if (!throttle_allows(&net->tx_throttle)) {
		counter_add(&net->counters.tx_rate_limiter_throttled, 1);
		return false;
	}
	if (!virtq_pop(queue, &chain))
		return false;
	send_chain(net, &chain);
	if (net->congested)
		virtq_unpop(queue, chain.head);
	else
		virtq_push(queue, chain.head, 0);
	return !net->congested;
}

void net_transmit(struct net *net)
{
	struct net_turn turn = net_turn_begin(net, &net->counters.tx_bytes_count);
	int result;

	if (net->congested)
		return;
	while (net_turn_goes_on(net, &turn) && transmit_one(net))
		continue;
	if (net->congested || net->gone)
		return;
	result = net->backend->ops->flush(net->backend);
	if (result < 0)
		note_failure(net, result);
}
