#include "driver.h"

#include <linux/virtio_mmio.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"

#define RINGS_START 0x10000
#define RING_BYTES 0x4000
#define HEAP_START MIB

static void require(bool condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "driver: %s\n", what);
		abort();
	}
}

static void keep_log(void *context, const struct vmm_log_entry *entry)
{
	struct driver *driver = context;

	driver->log_lines++;
	snprintf(driver->last_log, sizeof(driver->last_log), "%s", entry->message);
}

struct driver *driver_create(void)
{
	struct driver *driver = calloc(1, sizeof(*driver));

	require(driver, "out of memory");
	driver->log = (struct log){ keep_log, driver };
	driver->stop_waiting = true; /* nobody else would run the loop */
	driver->next_free = HEAP_START;
	driver->host = (struct virtio_host){ .memory = &driver->memory,
					     .loop = &driver->loop,
					     .log = &driver->log,
					     .stop_waiting = &driver->stop_waiting };
	require(!memory_create(&driver->memory, DRIVER_RAM_BYTES, VMM_HUGE_PAGES_NONE, NULL), "no guest memory");
	require(!loop_init(&driver->loop, NULL), "no loop");
	return driver;
}

void driver_attach(struct driver *driver, struct virtio_device *device)
{
	driver->device = device;
}

void driver_destroy(struct driver *driver)
{
	if (driver->device) {
		driver_pause(driver);
		driver->device->ops->destroy(driver->device);
	}
	loop_destroy(&driver->loop);
	memory_destroy(&driver->memory);
	free(driver);
}

uint32_t driver_read(struct driver *driver, uint64_t offset)
{
	return (uint32_t)virtio_bus_range(driver->device, 0).read(driver->device, offset, sizeof(uint32_t));
}

void driver_write(struct driver *driver, uint64_t offset, uint32_t value)
{
	virtio_bus_range(driver->device, 0).write(driver->device, offset, sizeof(value), value);
}

void driver_run(struct driver *driver)
{
	struct pollfd events = { .fd = driver->loop.epoll, .events = POLLIN };

	for (int round = 0; round < 10000; round++) {
		loop_run_once(&driver->loop, 0);
		if (!driver->loop.tasks && poll(&events, 1, 0) == 0)
			return;
	}
	require(false, "the device never comes to rest");
}

void driver_reset(struct driver *driver)
{
	driver_write(driver, VIRTIO_MMIO_STATUS, 0);
	while (driver_read(driver, VIRTIO_MMIO_STATUS))
		loop_run_once(&driver->loop, -1);
}

void *driver_host(struct driver *driver, uint64_t address)
{
	return driver->memory.ram + address;
}

uint64_t driver_allocate(struct driver *driver, size_t length)
{
	uint64_t address = align_up(driver->next_free, length >= PAGE_BYTES ? PAGE_BYTES : 16);

	require(range_fits(address, length, DRIVER_RAM_BYTES), "guest memory is used up");
	driver->next_free = address + length;
	return address;
}

static void set_up_queue(struct driver *driver, uint32_t index)
{
	struct driver_queue *queue = &driver->queues[index];
	uint64_t base = RINGS_START + (uint64_t)index * RING_BYTES;

	*queue = (struct driver_queue){ .settings = { base, base + PAGE_BYTES, base + 2 * PAGE_BYTES, VIRTQ_MAX_SIZE,
						      1 } };
	memset(driver_host(driver, base), 0, RING_BYTES);
	vring_init(&queue->ring, VIRTQ_MAX_SIZE, driver_host(driver, base), PAGE_BYTES);
	driver_write(driver, VIRTIO_MMIO_QUEUE_SEL, index);
	driver_write(driver, VIRTIO_MMIO_QUEUE_NUM, VIRTQ_MAX_SIZE);
	driver_write(driver, VIRTIO_MMIO_QUEUE_DESC_LOW, (uint32_t)queue->settings.descriptors);
	driver_write(driver, VIRTIO_MMIO_QUEUE_AVAIL_LOW, (uint32_t)queue->settings.available);
	driver_write(driver, VIRTIO_MMIO_QUEUE_USED_LOW, (uint32_t)queue->settings.used);
	driver_write(driver, VIRTIO_MMIO_QUEUE_READY, 1);
}

void driver_negotiate(struct driver *driver, uint64_t features)
{
	uint32_t status = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;

	driver_reset(driver);
	driver_write(driver, VIRTIO_MMIO_STATUS, status);
	features |= BIT(VIRTIO_F_VERSION_1);
	for (uint32_t half = 0; half < 2; half++) {
		driver_write(driver, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
		driver_write(driver, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
		driver_write(driver, VIRTIO_MMIO_DRIVER_FEATURES,
			     (uint32_t)(features >> 32 * half) & driver_read(driver, VIRTIO_MMIO_DEVICE_FEATURES));
	}
	driver_write(driver, VIRTIO_MMIO_STATUS, status | VIRTIO_CONFIG_S_FEATURES_OK);
	for (uint32_t i = 0; i < driver->device->queue_count; i++)
		set_up_queue(driver, i);
}

void driver_activate(struct driver *driver, uint64_t features)
{
	driver_negotiate(driver, features);
	driver_write(driver, VIRTIO_MMIO_STATUS, driver_read(driver, VIRTIO_MMIO_STATUS) | VIRTIO_CONFIG_S_DRIVER_OK);
	driver_run(driver);
}

void driver_post_head(struct driver *driver, unsigned queue, uint16_t head)
{
	struct driver_queue *state = &driver->queues[queue];
	struct vring *ring = &state->ring;
	uint16_t before = state->next_available++;
	bool kick = !(ring->used->flags & VRING_USED_F_NO_NOTIFY);

	ring->avail->ring[before % VIRTQ_MAX_SIZE] = head;
	ring->avail->idx = state->next_available;
	if (virtio_has(driver->device, VIRTIO_RING_F_EVENT_IDX))
		kick = vring_need_event(vring_avail_event(ring), state->next_available, before);
	if (kick)
		driver_write(driver, VIRTIO_MMIO_QUEUE_NOTIFY, queue);
}

uint16_t driver_post(struct driver *driver, unsigned queue, const struct driver_buffer *buffers, unsigned count)
{
	struct driver_queue *state = &driver->queues[queue];
	uint16_t index = 0, next = 0;

	for (unsigned i = count; i--; next = index) {
		while (index < VIRTQ_MAX_SIZE && state->busy[index])
			index++;
		require(index < VIRTQ_MAX_SIZE, "the queue is full");
		state->busy[index] = true;
		state->ring.desc[index] =
			(struct vring_desc){ buffers[i].address, buffers[i].length,
					     (uint16_t)((buffers[i].writable ? VRING_DESC_F_WRITE : 0) |
							(i + 1 < count ? VRING_DESC_F_NEXT : 0)),
					     next };
	}
	driver_post_head(driver, queue, index);
	return index;
}

bool driver_take(struct driver *driver, unsigned queue, struct vring_used_elem *used, int timeout_ms)
{
	struct driver_queue *state = &driver->queues[queue];
	uint64_t deadline = clock_now() + (uint64_t)timeout_ms * NS_PER_MS;

	if (state->ring.used->idx == state->next_used)
		driver_run(driver);
	while (state->ring.used->idx == state->next_used) {
		if (clock_now() >= deadline)
			return false;
		loop_run_once(&driver->loop, 1);
	}
	*used = state->ring.used->ring[state->next_used++ % VIRTQ_MAX_SIZE];
	vring_used_event(&state->ring) = state->next_used;
	for (uint32_t index = used->id; index < VIRTQ_MAX_SIZE && state->busy[index];) {
		const struct vring_desc *descriptor = &state->ring.desc[index];

		state->busy[index] = false;
		index = descriptor->flags & VRING_DESC_F_NEXT ? descriptor->next : VIRTQ_MAX_SIZE;
	}
	return true;
}

bool driver_needs_reset(struct driver *driver)
{
	return driver_read(driver, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET;
}

void driver_drain(struct driver *driver)
{
	if (driver->device->ops->drain)
		driver->device->ops->drain(driver->device);
}

void driver_pause(struct driver *driver)
{
	virtio_pause(driver->device);
	virtio_settle(driver->device);
}

void driver_resume(struct driver *driver)
{
	virtio_resume(driver->device);
}

int driver_migrate(struct driver *driver, struct virtio_device *fresh, struct vmm_error *error)
{
	struct state_writer writer = { 0 };
	int result;

	driver_pause(driver);
	result = virtio_save(driver->device, &writer, error);
	require(!writer.failed, "out of memory");

	/* A machine's loop dies with its devices; this one lives on, so it must forget the old device. */
	driver_run(driver);
	while (driver->loop.timers)
		loop_disarm(&driver->loop, driver->loop.timers);
	driver->device->ops->destroy(driver->device);
	driver->device = fresh;
	if (!result)
		result = virtio_load(fresh, (struct state_reader){ writer.bytes, writer.length }, error);
	free(writer.bytes);
	return result;
}
