/* A virtio-mmio driver with split queues. The usual order is virtio_find, virtio_negotiate, virtqueue_init for each
 * queue, virtio_start. Every field is open, so that a guest can also break the rules. */
#pragma once

#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_mmio.h>
#define VIRTIO_RING_NO_LEGACY
#include <linux/virtio_ring.h>

#include "runtime/guest.h"

#define FEATURE(bit) (UINT64_C(1) << (bit))

enum { VIRTQUEUE_MAX = 256 };

struct virtio_device {
	uintptr_t base;
	unsigned irq;
	uint64_t features; /* as negotiated */
};

/* Large, so make it static. With fewer than VIRTQUEUE_MAX entries the event index follows the last one in use. */
struct virtqueue {
	volatile struct vring_desc desc[VIRTQUEUE_MAX] PAGE_ALIGNED;
	volatile struct {
		uint16_t flags, idx, ring[VIRTQUEUE_MAX + 1];
	} avail PAGE_ALIGNED;
	volatile struct {
		uint16_t flags, idx;
		struct vring_used_elem ring[VIRTQUEUE_MAX + 1];
	} used PAGE_ALIGNED;
	const struct virtio_device *device;
	uint16_t index, size;
	uint16_t next_avail, next_used;
	uint16_t free_count, free[VIRTQUEUE_MAX];
};

struct virtio_buffer {
	const volatile void *data;
	uint32_t length;
	bool device_writes;
};

/* Finds the nth device (from 0) of one VIRTIO_ID_* among those on the command line. */
bool virtio_find(struct virtio_device *device, uint32_t id, unsigned nth);
/* Registers are VIRTIO_MMIO_*. */
uint32_t virtio_read(const struct virtio_device *device, unsigned reg);
void virtio_write(const struct virtio_device *device, unsigned reg, uint32_t value);
/* Reads the device's configuration a byte at a time. */
void virtio_read_config(const struct virtio_device *device, unsigned offset, void *data, size_t size);
/* Resets the device, then accepts VERSION_1 and those wanted features that it offers. */
void virtio_negotiate(struct virtio_device *device, uint64_t wanted);
void virtio_start(const struct virtio_device *device);
bool virtio_needs_reset(const struct virtio_device *device);

void virtqueue_init(struct virtqueue *queue, const struct virtio_device *device, uint16_t index, uint16_t size);
/* Builds a chain, puts it on the ring and returns its head. The device sees it after the next kick. */
uint16_t virtqueue_add(struct virtqueue *queue, const struct virtio_buffer *buffers, size_t count);
/* Puts a head on the ring, for a chain that the caller built in desc[]. */
void virtqueue_offer(struct virtqueue *queue, uint16_t head);
/* Publishes what was put on the ring, and notifies the device unless it has asked not to be. */
void virtqueue_kick(struct virtqueue *queue);
/* Takes one used element, if there is one, and leaves its descriptors alone. Pairs with virtqueue_offer. */
bool virtqueue_take(struct virtqueue *queue, struct vring_used_elem *used);
/* The same, and frees the descriptors. Pairs with virtqueue_add. */
bool virtqueue_poll(struct virtqueue *queue, struct vring_used_elem *used);
/* Adds one chain, kicks, spins until a chain is used, and returns the length that the device wrote. */
uint32_t virtqueue_transfer(struct virtqueue *queue, const struct virtio_buffer *buffers, size_t count);
