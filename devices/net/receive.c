/*
 * From the host to the guest.
 *
 * A packet is read straight into the guest's buffers, but its size is known only afterwards, and room for the largest
 * takes some forty of Linux's buffers. Walking those and handing them to the kernel would cost more than a small packet
 * does. So while packets are small a read gets one buffer, with the device's own spill area behind it. A packet that
 * runs over is put together there and copied, and from then on reads get room for the largest, until there has been no
 * large one for a while. The spill area also holds a packet for which the guest lacks buffers, and those of the
 * metadata service.
 *
 * Buffers that are left over serve the next packet, and go back on the ring at the end of the turn.
 */
#include <string.h>

#include "devices/net/net.h"

#define LARGE_PATIENCE 256 /* packets */

struct buffer {
	uint16_t head;
	uint32_t segment_count;
	size_t length;
};

/* The buffers that are off the ring and not yet filled, and all their bytes as one stream. */
struct room {
	struct iov bytes;
	uint32_t count;
	struct buffer buffers[VIRTQ_MAX_SIZE];
	struct iovec segments[NET_MAX_SEGMENTS];
};

static struct virtq *rx_queue(struct net *net)
{
	return &net->virtio.queues[NET_RX_QUEUE];
}

/* Whether waiting would bring no further buffer for this packet. One segment stays free for the spill area. */
static bool room_is_final(struct net *net, const struct room *room)
{
	uint32_t most = virtio_has(&net->virtio, VIRTIO_NET_F_MRG_RXBUF) ? rx_queue(net)->size : 1;

	return room->count && (room->count >= most || room->bytes.count + VIRTQ_MAX_SIZE >= NET_MAX_SEGMENTS);
}

/* Returns whether the room now has that many bytes. */
static bool room_gather(struct net *net, struct room *room, size_t wanted)
{
	struct virtq_chain chain;

	while (room->bytes.length < wanted) {
		if (room_is_final(net, room) || !virtq_pop(rx_queue(net), &chain))
			return false;
		if (chain.writable.length < NET_HEADER_BYTES) {
			virtio_fail(&net->virtio, "a receive buffer of %zu bytes cannot hold a packet's header",
				    chain.writable.length);
			return false;
		}
		room->buffers[room->count++] =
			(struct buffer){ chain.head, chain.writable.count, chain.writable.length };
		room->bytes.count += iov_clone(&chain.writable, room->segments + room->bytes.count).count;
		room->bytes.length += chain.writable.length;
	}
	return true;
}

/* Gives the guest the packet at the start of the room, and keeps the buffers that it did not reach. */
static void room_complete(struct net *net, struct room *room, size_t length)
{
	struct iov header = room->bytes;
	uint32_t segments = 0;
	uint16_t used = 0;

	while (length) {
		const struct buffer *buffer = &room->buffers[used++];
		size_t written = min_u64(length, buffer->length);

		virtq_push(rx_queue(net), buffer->head, (uint32_t)written);
		length -= written;
		segments += buffer->segment_count;
		room->bytes.length -= buffer->length;
	}
	iov_skip(&header, offsetof(struct virtio_net_hdr_v1, num_buffers));
	if (!iov_write(&header, &used, sizeof(used)))
		counter_add(&net->counters.rx_fails, 1);

	room->count -= used;
	room->bytes.count -= segments;
	if (!room->count)
		return;
	memmove(room->buffers, room->buffers + used, room->count * sizeof(*room->buffers));
	memmove(room->segments, room->segments + segments, room->bytes.count * sizeof(*room->segments));
}

static void deliver(struct net *net, struct room *room, size_t length)
{
	room_complete(net, room, length);
	counter_add(&net->counters.rx_count, 1);
	counter_add(&net->counters.rx_packets_count, 1);
	counter_add(&net->counters.rx_bytes_count, length - NET_HEADER_BYTES);
}

/* This and the functions below return whether another packet may follow at once. */
static bool deliver_held(struct net *net, struct room *room)
{
	struct iovec storage[NET_MAX_SEGMENTS];
	struct iov cursor;

	if (!room_gather(net, room, net->held) && !room_is_final(net, room)) {
		counter_add(&net->counters.no_rx_avail_buffer, 1);
		return false;
	}
	cursor = iov_clone(&room->bytes, storage);
	if (iov_write(&cursor, net->spill, net->held)) {
		deliver(net, room, net->held);
	} else {
		counter_add(&net->counters.rx_fails, 1);
		virtio_warn(&net->virtio, "dropped a frame of %zu bytes, too large for the guest's buffers",
			    net->held - NET_HEADER_BYTES);
	}
	net->held = 0;
	return true;
}

/* The packet's end is in the spill area, at its proper offset. Fetches its start back from the guest's buffers. */
static bool hold(struct net *net, struct room *room, size_t length)
{
	struct iovec storage[NET_MAX_SEGMENTS];
	struct iov cursor = iov_clone(&room->bytes, storage);

	if (iov_read(&cursor, net->spill, cursor.length))
		net->held = length;
	return deliver_held(net, room);
}

static ssize_t read_packet(struct net *net, struct room *room)
{
	struct iov all = room->bytes;

	if (all.length < NET_MAX_PACKET) {
		all.segments[all.count++] = (struct iovec){ net->spill + all.length, NET_MAX_PACKET - all.length };
		all.length = NET_MAX_PACKET;
	}
	return net->backend->ops->receive(net->backend, &all);
}

static bool read_failed(struct net *net, ssize_t result)
{
	if (result == -EAGAIN) {
		net->readable = false;
		return false;
	}
	counter_add(&net->counters.rx_fails, 1);
	counter_add(&net->counters.tap_read_fails, 1);
	if (result == -EPIPE)
		net_lose_backend(net);
	return !net->gone;
}

static bool receive_from_backend(struct net *net, struct room *room)
{
	ssize_t result;
	size_t length;

	if (!throttle_allows(&net->rx_throttle)) {
		counter_add(&net->counters.rx_rate_limiter_throttled, 1);
		return false;
	}
	if (!room_gather(net, room, net->large_expected ? NET_MAX_PACKET : 1) && !room->count) {
		counter_add(&net->counters.no_rx_avail_buffer, 1);
		return false;
	}
	result = read_packet(net, room);
	if (result < (ssize_t)(NET_HEADER_BYTES + ETH_HLEN))
		return read_failed(net, result);
	length = (size_t)result;
	throttle_charge(&net->rx_throttle, length - NET_HEADER_BYTES);

	if (length > room->buffers[0].length)
		net->large_expected = LARGE_PATIENCE;
	else if (net->large_expected)
		net->large_expected--;
	if (length > room->bytes.length)
		return hold(net, room, length);
	deliver(net, room, length);
	return true;
}

static bool receive_one(struct net *net, struct room *room)
{
	if (!net->held && net->mmds.has_output) {
		size_t length = mmds_output(&net->mmds, net->spill + NET_HEADER_BYTES);

		memset(net->spill, 0, NET_HEADER_BYTES);
		net->held = length ? NET_HEADER_BYTES + length : 0;
	}
	if (net->held)
		return deliver_held(net, room);
	return net->readable && receive_from_backend(net, room);
}

void net_receive(struct net *net)
{
	struct net_turn turn = net_turn_begin(net, &net->counters.rx_bytes_count);
	struct room room;

	room.bytes = (struct iov){ .segments = room.segments };
	room.count = 0;
	while (!net->virtio.broken && net_turn_goes_on(net, &turn) && receive_one(net, &room))
		continue;
	while (room.count && !net->virtio.broken)
		virtq_unpop(rx_queue(net), room.buffers[--room.count].head);
}
