/* A network device between the test driver and a socket pair: one of packets for a tap, or a stream. */
#pragma once

#include "devices/net/net.h"
#include "driver.h"

#define RIG_MERGEABLE BIT(VIRTIO_NET_F_MRG_RXBUF)
#define RIG_MMDS_ADDRESS 0xa9fe4d4d /* 169.254.77.77 */

struct rig {
	struct driver *driver;
	struct net *net;
	struct vmm_net config;
	int peer; /* the host's end, non-blocking */
	uint64_t tx_buffer;
	struct driver_buffer rx_buffers[VIRTQ_MAX_SIZE]; /* by head */
};

/* config needs no id and no descriptor. The device is left for driver_activate. */
struct rig *rig_create(struct vmm_net config, bool with_mmds);
void rig_destroy(struct rig *rig);

/* Sends a frame from the guest in one descriptor. Returns whether the device is done with it. */
bool rig_transmit(struct rig *rig, const void *frame, size_t length);

void rig_add_buffers(struct rig *rig, unsigned count, uint32_t length);

/* Takes the guest's next frame, checks how it was spread over buffers, and posts those again. Returns its length, or
 * 0 if there is none. frame has room for NET_MAX_FRAME bytes. */
size_t rig_receive(struct rig *rig, uint8_t *frame);

/* Lets the earliest timer expire now. Returns false if none is armed. */
bool rig_expire(struct rig *rig);
