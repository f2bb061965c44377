#include "runtime/virtio.h"

enum {
	STATUS_FOUND = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER,
	STATUS_NEGOTIATED = STATUS_FOUND | VIRTIO_CONFIG_S_FEATURES_OK,
};

bool virtio_find(struct virtio_device *device, uint32_t id, unsigned nth)
{
	for (const char *text = command_line(); (text = strstr(text, "virtio_mmio.device="));) {
		text = strstr(text, "@") + 1;
		device->base = parse_number(&text);
		text++;
		device->irq = (unsigned)parse_number(&text);
		if (virtio_read(device, VIRTIO_MMIO_DEVICE_ID) == id && nth-- == 0)
			return true;
	}
	return false;
}

uint32_t virtio_read(const struct virtio_device *device, unsigned reg)
{
	uint32_t value;

	/* Plain moves, since KVM has to emulate whichever instruction touches a register. */
	__asm__ volatile("movl (%1), %0" : "=r"(value) : "r"(device->base + reg) : "memory");
	return value;
}

void virtio_write(const struct virtio_device *device, unsigned reg, uint32_t value)
{
	__asm__ volatile("movl %0, (%1)" : : "r"(value), "r"(device->base + reg) : "memory");
}

void virtio_read_config(const struct virtio_device *device, unsigned offset, void *data, size_t size)
{
	const volatile uint8_t *config = (const volatile uint8_t *)(device->base + VIRTIO_MMIO_CONFIG + offset);

	for (size_t i = 0; i < size; i++)
		((uint8_t *)data)[i] = config[i];
}

void virtio_negotiate(struct virtio_device *device, uint64_t wanted)
{
	virtio_write(device, VIRTIO_MMIO_STATUS, 0);
	virtio_write(device, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	virtio_write(device, VIRTIO_MMIO_STATUS, STATUS_FOUND);
	wanted |= FEATURE(VIRTIO_F_VERSION_1);
	device->features = 0;
	for (uint32_t half = 0; half < 2; half++) {
		virtio_write(device, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
		uint32_t accepted = virtio_read(device, VIRTIO_MMIO_DEVICE_FEATURES) & (uint32_t)(wanted >> 32 * half);

		virtio_write(device, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
		virtio_write(device, VIRTIO_MMIO_DRIVER_FEATURES, accepted);
		device->features |= (uint64_t)accepted << 32 * half;
	}
	virtio_write(device, VIRTIO_MMIO_STATUS, STATUS_NEGOTIATED);
	CHECK(virtio_read(device, VIRTIO_MMIO_STATUS) == STATUS_NEGOTIATED);
}

void virtio_start(const struct virtio_device *device)
{
	virtio_write(device, VIRTIO_MMIO_STATUS, STATUS_NEGOTIATED | VIRTIO_CONFIG_S_DRIVER_OK);
}

bool virtio_needs_reset(const struct virtio_device *device)
{
	return virtio_read(device, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET;
}

static void write_address(const struct virtio_device *device, unsigned low_reg, const volatile void *address)
{
	virtio_write(device, low_reg, (uint32_t)(uintptr_t)address);
	virtio_write(device, low_reg + 4, (uint32_t)((uintptr_t)address >> 32));
}

void virtqueue_init(struct virtqueue *queue, const struct virtio_device *device, uint16_t index, uint16_t size)
{
	memset(queue, 0, sizeof(*queue));
	queue->device = device;
	queue->index = index;
	queue->size = size;
	virtio_write(device, VIRTIO_MMIO_QUEUE_SEL, index);
	CHECK(size <= VIRTQUEUE_MAX && size <= virtio_read(device, VIRTIO_MMIO_QUEUE_NUM_MAX));
	while (size)
		queue->free[queue->free_count++] = --size;
	virtio_write(device, VIRTIO_MMIO_QUEUE_NUM, queue->size);
	write_address(device, VIRTIO_MMIO_QUEUE_DESC_LOW, queue->desc);
	write_address(device, VIRTIO_MMIO_QUEUE_AVAIL_LOW, &queue->avail);
	write_address(device, VIRTIO_MMIO_QUEUE_USED_LOW, &queue->used);
	virtio_write(device, VIRTIO_MMIO_QUEUE_READY, 1);
}

uint16_t virtqueue_add(struct virtqueue *queue, const struct virtio_buffer *buffers, size_t count)
{
	uint16_t head = 0;

	CHECK(count <= queue->free_count);
	for (size_t i = count; i--;) {
		uint16_t slot = queue->free[--queue->free_count];

		queue->desc[slot].addr = (uintptr_t)buffers[i].data;
		queue->desc[slot].len = buffers[i].length;
		queue->desc[slot].flags =
			(buffers[i].device_writes ? VRING_DESC_F_WRITE : 0) | (i + 1 < count ? VRING_DESC_F_NEXT : 0);
		queue->desc[slot].next = head;
		head = slot;
	}
	virtqueue_offer(queue, head);
	return head;
}

void virtqueue_offer(struct virtqueue *queue, uint16_t head)
{
	queue->avail.ring[queue->next_avail++ & (queue->size - 1)] = head;
}

void virtqueue_kick(struct virtqueue *queue)
{
	uint16_t published = queue->avail.idx;
	bool wanted;

	__atomic_store_n(&queue->avail.idx, queue->next_avail, __ATOMIC_RELEASE);
	fence();
	if (queue->device->features & FEATURE(VIRTIO_RING_F_EVENT_IDX))
		wanted = vring_need_event((uint16_t)queue->used.ring[queue->size].id, queue->next_avail, published);
	else
		wanted = !(queue->used.flags & VRING_USED_F_NO_NOTIFY);
	if (wanted)
		virtio_write(queue->device, VIRTIO_MMIO_QUEUE_NOTIFY, queue->index);
}

bool virtqueue_take(struct virtqueue *queue, struct vring_used_elem *used)
{
	if (__atomic_load_n(&queue->used.idx, __ATOMIC_ACQUIRE) == queue->next_used)
		return false;
	*used = queue->used.ring[queue->next_used++ & (queue->size - 1)];
	CHECK(used->id < queue->size);
	return true;
}

bool virtqueue_poll(struct virtqueue *queue, struct vring_used_elem *used)
{
	if (!virtqueue_take(queue, used))
		return false;
	for (uint16_t slot = (uint16_t)used->id;; slot = queue->desc[slot].next) {
		CHECK(queue->free_count < queue->size);
		queue->free[queue->free_count++] = slot;
		if (!(queue->desc[slot].flags & VRING_DESC_F_NEXT))
			return true;
	}
}

uint32_t virtqueue_transfer(struct virtqueue *queue, const struct virtio_buffer *buffers, size_t count)
{
	struct vring_used_elem used;

	virtqueue_add(queue, buffers, count);
	virtqueue_kick(queue);
	while (!virtqueue_poll(queue, &used))
		continue;
	return used.len;
}
