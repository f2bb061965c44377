/*
 * The registers, as vCPUs see them (virtio 1.2, 4.2.2). Nothing here touches a queue or calls a device: activation,
 * reset and the stopping of a queue are left in device->pending for the IO thread. A write that the device's status
 * does not allow is ignored.
 *
 * An acknowledgement may reach us late, at the driver's next access of another kind. So it clears only causes that the
 * driver has read, which are kept apart from newer ones, and every new cause raises the line.
 */
#include <linux/virtio_mmio.h>
#include <string.h>

#include "devices/virtio/device.h"

#define MMIO_MAGIC 0x74726976 /* "virt" */
#define MMIO_VERSION 2

#define DRIVER_STATUS_BITS                                                                                             \
	(VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER | VIRTIO_CONFIG_S_FEATURES_OK |                          \
	 VIRTIO_CONFIG_S_DRIVER_OK | VIRTIO_CONFIG_S_FAILED)

void virtio_interrupt(struct virtio_device *device, uint32_t bits)
{
	device->transport_counters.interrupts++;
	device->unread_causes |= bits;
	irq_raise(device->irq);
}

void virtio_clear_registers(struct virtio_device *device)
{
	struct virtio_registers cleared = { .config_generation = device->registers.config_generation };

	memcpy(cleared.config, device->registers.config, sizeof(cleared.config));
	device->registers = cleared;
	device->unread_causes = 0;
	device->handed_over = false;
}

static struct virtq_settings *selected_queue(struct virtio_device *device)
{
	uint32_t index = device->registers.queue_select;

	return index < device->queue_count ? &device->registers.queues[index] : NULL;
}

static uint32_t read_register(struct virtio_device *device, uint64_t offset)
{
	struct virtio_registers *registers = &device->registers;
	const struct virtq_settings *queue = selected_queue(device);

	switch (offset) {
	case VIRTIO_MMIO_MAGIC_VALUE:
		return MMIO_MAGIC;
	case VIRTIO_MMIO_VERSION:
		return MMIO_VERSION;
	case VIRTIO_MMIO_DEVICE_ID:
		return device->ops->id;
	case VIRTIO_MMIO_DEVICE_FEATURES:
		if (registers->device_features_select > 1)
			return 0;
		return (uint32_t)(device->offered >> (32 * registers->device_features_select));
	case VIRTIO_MMIO_QUEUE_NUM_MAX:
		return queue ? VIRTQ_MAX_SIZE : 0;
	case VIRTIO_MMIO_QUEUE_READY:
		return queue ? queue->ready : 0;
	case VIRTIO_MMIO_INTERRUPT_STATUS:
		registers->interrupt_status |= atomic_exchange(&device->unread_causes, 0);
		return registers->interrupt_status;
	case VIRTIO_MMIO_STATUS:
		return registers->status;
	case VIRTIO_MMIO_SHM_LEN_LOW:
	case VIRTIO_MMIO_SHM_LEN_HIGH:
	case VIRTIO_MMIO_SHM_BASE_LOW:
	case VIRTIO_MMIO_SHM_BASE_HIGH:
		return UINT32_MAX; /* there is no shared memory region */
	case VIRTIO_MMIO_CONFIG_GENERATION:
		return registers->config_generation;
	default:
		return 0;
	}
}

static uint64_t mmio_read(void *context, uint64_t offset, uint32_t size)
{
	struct virtio_device *device = context;
	uint64_t value = 0;

	pthread_mutex_lock(&device->lock);
	device->probed = true;
	if (offset < VIRTIO_MMIO_CONFIG)
		value = size == sizeof(uint32_t) ? read_register(device, offset) : 0;
	else if (range_fits(offset - VIRTIO_MMIO_CONFIG, size, VIRTIO_MAX_CONFIG))
		memcpy(&value, device->registers.config + (offset - VIRTIO_MMIO_CONFIG), size);
	pthread_mutex_unlock(&device->lock);
	return value;
}

static void set_half(uint64_t *whole, bool high, uint32_t value)
{
	*whole = high ? (uint32_t)*whole | (uint64_t)value << 32 : (*whole & ~(uint64_t)UINT32_MAX) | value;
}

static void ask_io_thread(struct virtio_device *device, uint32_t request)
{
	device->pending |= request;
	fd_signal(device->kick.fd);
}

static bool write_queue_register(struct virtio_device *device, uint64_t offset, uint32_t value)
{
	struct virtq_settings *queue = selected_queue(device);

	if (queue && device->handed_over && offset == VIRTIO_MMIO_QUEUE_READY && !value) {
		ask_io_thread(device, VIRTIO_PENDING_STOP(device->registers.queue_select));
		return true;
	}
	if (!queue || device->handed_over || (queue->ready && offset != VIRTIO_MMIO_QUEUE_READY))
		return false;
	switch (offset) {
	case VIRTIO_MMIO_QUEUE_NUM:
		queue->size = value;
		return true;
	case VIRTIO_MMIO_QUEUE_READY:
		queue->ready = value & 1;
		return true;
	case VIRTIO_MMIO_QUEUE_DESC_LOW:
	case VIRTIO_MMIO_QUEUE_DESC_HIGH:
		set_half(&queue->descriptors, offset == VIRTIO_MMIO_QUEUE_DESC_HIGH, value);
		return true;
	case VIRTIO_MMIO_QUEUE_AVAIL_LOW:
	case VIRTIO_MMIO_QUEUE_AVAIL_HIGH:
		set_half(&queue->available, offset == VIRTIO_MMIO_QUEUE_AVAIL_HIGH, value);
		return true;
	case VIRTIO_MMIO_QUEUE_USED_LOW:
	case VIRTIO_MMIO_QUEUE_USED_HIGH:
		set_half(&queue->used, offset == VIRTIO_MMIO_QUEUE_USED_HIGH, value);
		return true;
	default:
		return false;
	}
}

/* Bits are only ever added (2.1.1), and FEATURES_OK only for features that we offered (3.1.1). */
static bool write_status(struct virtio_device *device, uint32_t value)
{
	struct virtio_registers *registers = &device->registers;
	uint32_t status = registers->status | (value & DRIVER_STATUS_BITS);

	if (!value) {
		if (device->handed_over)
			ask_io_thread(device, VIRTIO_PENDING_RESET);
		else
			virtio_clear_registers(device);
		return true;
	}
	if ((status & VIRTIO_CONFIG_S_FEATURES_OK) && (registers->driver_features & ~device->offered))
		return false;
	if ((status & VIRTIO_CONFIG_S_DRIVER_OK) && !(status & VIRTIO_CONFIG_S_FEATURES_OK))
		return false;
	registers->status = status;
	if ((status & VIRTIO_CONFIG_S_DRIVER_OK) && !device->handed_over) {
		device->handed_over = true;
		ask_io_thread(device, VIRTIO_PENDING_ACTIVATE);
	}
	return true;
}

static bool write_register(struct virtio_device *device, uint64_t offset, uint32_t value)
{
	struct virtio_registers *registers = &device->registers;

	switch (offset) {
	case VIRTIO_MMIO_DEVICE_FEATURES_SEL:
		registers->device_features_select = value;
		return true;
	case VIRTIO_MMIO_DRIVER_FEATURES_SEL:
		registers->driver_features_select = value;
		return true;
	case VIRTIO_MMIO_DRIVER_FEATURES:
		if ((registers->status & VIRTIO_CONFIG_S_FEATURES_OK) || registers->driver_features_select > 1)
			return !value;
		set_half(&registers->driver_features, registers->driver_features_select, value);
		return true;
	case VIRTIO_MMIO_QUEUE_SEL:
		registers->queue_select = value;
		return true;
	case VIRTIO_MMIO_QUEUE_NOTIFY: /* KVM takes these itself, as a rule */
		fd_signal(device->kick.fd);
		return true;
	case VIRTIO_MMIO_INTERRUPT_ACK:
		registers->interrupt_status &= ~value;
		return true;
	case VIRTIO_MMIO_STATUS:
		return write_status(device, value);
	case VIRTIO_MMIO_SHM_SEL:
		return true;
	default:
		return write_queue_register(device, offset, value);
	}
}

static bool write_config(struct virtio_device *device, uint64_t offset, uint32_t size, uint64_t value)
{
	if (!range_fits(offset, size, 8 * sizeof(device->config_writable)) ||
	    (BIT(size) - 1) << offset & ~device->config_writable)
		return false;
	memcpy(device->registers.config + offset, &value, size);
	return true;
}

/* Linux frees a device's buffers as soon as its write of Status or QueueReady returns. If a pause cuts the wait
 * short, that pause finishes the work before the guest runs again. */
static void await_release(struct virtio_device *device)
{
	uint32_t pending;

	while (((pending = device->pending) & VIRTIO_PENDING_RELEASE) && !*device->host.stop_waiting)
		futex_wait(&device->pending, pending, 0);
}

static void mmio_write(void *context, uint64_t offset, uint32_t size, uint64_t value)
{
	struct virtio_device *device = context;
	bool accepted;

	pthread_mutex_lock(&device->lock);
	device->probed = true;
	if (offset >= VIRTIO_MMIO_CONFIG)
		accepted = write_config(device, offset - VIRTIO_MMIO_CONFIG, size, value);
	else
		accepted = size == sizeof(uint32_t) && write_register(device, offset, (uint32_t)value);
	pthread_mutex_unlock(&device->lock);

	if (!accepted)
		virtio_warn(device, "ignored the driver's write to register %#x", (uint32_t)offset);
	if (offset == VIRTIO_MMIO_STATUS || offset == VIRTIO_MMIO_QUEUE_READY)
		await_release(device);
}

struct bus_range virtio_bus_range(struct virtio_device *device, uint64_t base)
{
	return (struct bus_range){ base, VIRTIO_MMIO_BYTES, device, mmio_read, mmio_write };
}

bool virtio_was_probed(struct virtio_device *device)
{
	bool probed;

	pthread_mutex_lock(&device->lock);
	probed = device->probed;
	pthread_mutex_unlock(&device->lock);
	return probed;
}
