/*
 * A tap speaks virtio's packet format itself, one packet to a system call. A lone or large packet goes that way,
 * straight on the guest's buffers. For a small one the call costs far more than a copy, so once several have come in a
 * row, the next ones pass through buffers of ours in batches.
 */
#include <linux/if_tun.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/sparse.h"
#include "devices/net/backend.h"
#include "io/batch.h"

#define SMALL_PACKET (2 * KIB)

/* Small packets in a row, after which more are expected. A read that finds nothing is wasted, so reads wait longer. */
#define SEND_STREAK 2
#define RECEIVE_STREAK 4

struct tap {
	struct net_backend backend;
	struct batch batch;

	uint32_t in_streak;
	uint32_t in_next, in_count;
	struct batch_item in[BATCH_SIZE];

	uint32_t out_streak;
	uint32_t out_count;
	int out_failure; /* of a packet that was taken earlier in this turn */
	struct batch_item out[BATCH_SIZE];

	struct {
		uint8_t out[BATCH_SIZE][SMALL_PACKET];
		uint8_t in[BATCH_SIZE][NET_MAX_PACKET];
	} * buffers;
};

static struct tap *tap_of(struct net_backend *backend)
{
	return CONTAINER_OF(backend, struct tap, backend);
}

/* Asks for no more than have just come, so that at most half of all reads find nothing. */
static void read_ahead(struct tap *tap)
{
	tap->in_next = 0;
	tap->in_count = tap->in_streak;
	for (uint32_t i = 0; i < tap->in_count; i++)
		tap->in[i] = (struct batch_item){ .data = tap->buffers->in[i], .length = NET_MAX_PACKET };
	batch_run(&tap->batch, tap->backend.fd, BATCH_READ, tap->in, tap->in_count);
}

static ssize_t take_read_ahead(struct tap *tap, const struct iov *room)
{
	struct iovec storage[NET_MAX_SEGMENTS];
	struct iov cursor = iov_clone(room, storage);
	const struct batch_item *item;

	/* A packet may have come just after a read that found none. */
	do
		item = &tap->in[tap->in_next++];
	while (item->result == -EAGAIN && tap->in_next < tap->in_count);
	if (item->result <= 0)
		return item->result;
	return iov_write(&cursor, item->data, min_u64((size_t)item->result, item->length)) ? item->result : -EFAULT;
}

static ssize_t read_direct(const struct tap *tap, const struct iov *room)
{
	ssize_t length = readv(tap->backend.fd, room->segments, (int)room->count);

	return length < 0 ? -error_number() : length;
}

static ssize_t tap_receive(struct net_backend *backend, const struct iov *room)
{
	struct tap *tap = tap_of(backend);
	ssize_t length;

	if (tap->in_next == tap->in_count && tap->in_streak >= RECEIVE_STREAK && tap->batch.saves_calls)
		read_ahead(tap);
	length = tap->in_next < tap->in_count ? take_read_ahead(tap, room) : read_direct(tap, room);
	if (length <= 0 || length > (ssize_t)SMALL_PACKET)
		tap->in_streak = 0;
	else if (tap->in_streak < BATCH_SIZE)
		tap->in_streak++;
	return length > 0 || length == -EAGAIN || length == -EFAULT ? length : -EPIPE;
}

/* A tap says EIO while its link is down, and EBADFD once it has been deleted. */
static int send_failure(int code)
{
	if (code == EIO)
		return -ENETDOWN;
	return code == EBADFD ? -EPIPE : -code;
}

/* Returns 0, or -EAGAIN if the tap had no room for some, which then stay. */
static int write_gathered(struct tap *tap)
{
	uint32_t count = tap->out_count;

	if (!count)
		return 0;
	batch_run(&tap->batch, tap->backend.fd, BATCH_WRITE, tap->out, count);
	tap->out_count = 0;
	for (const struct batch_item *item = tap->out; item < tap->out + count; item++) {
		if (item->result == -EAGAIN) {
			memmove(tap->buffers->out[tap->out_count], item->data, item->length);
			tap->out[tap->out_count++].length = item->length;
		} else if (item->result < 0) {
			tap->out_failure = send_failure(-item->result);
		}
	}
	return tap->out_count ? -EAGAIN : 0;
}

static int gather(struct tap *tap, struct iov *packet)
{
	struct batch_item *item = &tap->out[tap->out_count];

	*item = (struct batch_item){ .data = tap->buffers->out[tap->out_count], .length = (uint32_t)packet->length };
	if (!iov_read(packet, item->data, item->length))
		return -EMSGSIZE;
	tap->out_count++;
	return 0;
}

static int tap_send(struct net_backend *backend, struct iov *packet)
{
	struct tap *tap = tap_of(backend);
	bool is_small = packet->length <= SMALL_PACKET;
	bool gathers = is_small && tap->out_streak >= SEND_STREAK && tap->batch.saves_calls;
	ssize_t sent;

	if ((!gathers || tap->out_count == BATCH_SIZE) && write_gathered(tap) < 0)
		return -EAGAIN;
	if (gathers)
		return gather(tap, packet);
	sent = packet->count == 1 ? write(backend->fd, packet->segments->iov_base, packet->length)
				  : writev(backend->fd, packet->segments, (int)packet->count);
	tap->out_streak = sent >= 0 && is_small ? tap->out_streak + 1 : 0;
	return sent < 0 ? send_failure(error_number()) : 0;
}

static int tap_flush(struct net_backend *backend)
{
	struct tap *tap = tap_of(backend);
	int result = write_gathered(tap);

	if (result < 0)
		return result;
	result = tap->out_failure;
	tap->out_failure = 0;
	tap->out_streak = 0;
	return result;
}

/* Each offload builds on the one before (virtio 1.2, 5.1.3.1), and the kernel refuses a set that skips one. */
static int tap_set_features(struct net_backend *backend, uint64_t features)
{
	struct tap *tap = tap_of(backend);
	unsigned long offloads = 0;

	tap->in_next = tap->in_count; /* those were made for the driver before */
	if (features & BIT(VIRTIO_NET_F_GUEST_CSUM))
		offloads |= TUN_F_CSUM;
	if (offloads && features & BIT(VIRTIO_NET_F_GUEST_TSO4))
		offloads |= TUN_F_TSO4;
	if (offloads && features & BIT(VIRTIO_NET_F_GUEST_TSO6))
		offloads |= TUN_F_TSO6;
	if (offloads & (TUN_F_TSO4 | TUN_F_TSO6) && features & BIT(VIRTIO_NET_F_GUEST_ECN))
		offloads |= TUN_F_TSO_ECN;
	return ioctl(backend->fd, TUNSETOFFLOAD, offloads) < 0 ? -errno : 0;
}

static void tap_close(struct net_backend *backend)
{
	struct tap *tap = tap_of(backend);

	batch_destroy(&tap->batch);
	sparse_unmap(tap->buffers, sizeof(*tap->buffers));
}

static const struct net_backend_ops tap_ops = {
	.offloads = BIT(VIRTIO_NET_F_CSUM) | BIT(VIRTIO_NET_F_HOST_TSO4) | BIT(VIRTIO_NET_F_HOST_TSO6) |
		    BIT(VIRTIO_NET_F_HOST_ECN) | BIT(VIRTIO_NET_F_GUEST_CSUM) | BIT(VIRTIO_NET_F_GUEST_TSO4) |
		    BIT(VIRTIO_NET_F_GUEST_TSO6) | BIT(VIRTIO_NET_F_GUEST_ECN),
	.receive = tap_receive,
	.send = tap_send,
	.flush = tap_flush,
	.set_features = tap_set_features,
	.close = tap_close,
};

struct net_backend *net_tap_create(const struct vmm_net *config)
{
	struct tap *tap = calloc(1, sizeof(*tap));

	if (tap)
		tap->buffers = sparse_map(sizeof(*tap->buffers));
	if (!tap || !tap->buffers) {
		free(tap);
		return NULL;
	}
	tap->backend = (struct net_backend){ .ops = &tap_ops, .fd = config->fd };
	batch_init(&tap->batch);
	return &tap->backend;
}
