#include "net_rig.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/socket.h>

#include <cmocka.h>

#include "base/fd.h"

struct rig *rig_create(struct vmm_net config, bool with_mmds)
{
	int type = config.backend == VMM_NET_STREAM ? SOCK_STREAM : SOCK_SEQPACKET;
	struct rig *rig = calloc(1, sizeof(*rig));
	struct mmds *mmds = NULL;
	int ends[2];

	assert_int_equal(socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, ends), 0);
	rig->driver = driver_create();
	rig->config = config;
	rig->config.iface_id = "eth0";
	rig->config.fd = ends[0];
	rig->peer = ends[1];
	rig->tx_buffer = driver_allocate(rig->driver, 2 * NET_MAX_PACKET);
	if (with_mmds)
		assert_int_equal(mmds_create(&rig->driver->loop, htonl(RIG_MMDS_ADDRESS), &mmds, NULL), 0);
	assert_int_equal(net_create(&rig->config, mmds, &rig->driver->host, &rig->net, NULL), 0);
	if (with_mmds)
		mmds_release(mmds);
	driver_attach(rig->driver, &rig->net->virtio);
	return rig;
}

void rig_destroy(struct rig *rig)
{
	driver_destroy(rig->driver);
	fd_close(&rig->config.fd);
	fd_close(&rig->peer);
	free(rig);
}

bool rig_transmit(struct rig *rig, const void *frame, size_t length)
{
	struct driver_buffer buffer = { rig->tx_buffer, (uint32_t)(NET_HEADER_BYTES + length), false };
	struct vring_used_elem used;

	memcpy(driver_host(rig->driver, buffer.address + NET_HEADER_BYTES), frame, length);
	driver_post(rig->driver, NET_TX_QUEUE, &buffer, 1);
	return driver_take(rig->driver, NET_TX_QUEUE, &used, 0);
}

static void post_buffer(struct rig *rig, struct driver_buffer buffer)
{
	rig->rx_buffers[driver_post(rig->driver, NET_RX_QUEUE, &buffer, 1)] = buffer;
}

void rig_add_buffers(struct rig *rig, unsigned count, uint32_t length)
{
	while (count--)
		post_buffer(rig, (struct driver_buffer){ driver_allocate(rig->driver, length), length, true });
}

size_t rig_receive(struct rig *rig, uint8_t *frame)
{
	struct virtio_net_hdr_v1 header;
	struct vring_used_elem used;
	size_t length = 0;

	if (!driver_take(rig->driver, NET_RX_QUEUE, &used, 0))
		return 0;
	memcpy(&header, driver_host(rig->driver, rig->rx_buffers[used.id].address), sizeof(header));
	assert_true(header.num_buffers >= 1);
	for (size_t skip = sizeof(header);; skip = 0) {
		struct driver_buffer buffer = rig->rx_buffers[used.id];

		assert_in_range(used.len, 1, buffer.length);
		memcpy(frame + length, driver_host(rig->driver, buffer.address + skip), used.len - skip);
		length += used.len - skip;
		post_buffer(rig, buffer);
		if (!--header.num_buffers)
			return length;
		assert_int_equal(used.len, buffer.length); /* virtio 1.2, 5.1.6.4.1 */
		assert_true(driver_take(rig->driver, NET_RX_QUEUE, &used, 0));
	}
}

bool rig_expire(struct rig *rig)
{
	struct loop_timer *timer = rig->driver->loop.timers;

	if (!timer)
		return false;
	loop_disarm(&rig->driver->loop, timer);
	timer->expired(timer);
	return true;
}
