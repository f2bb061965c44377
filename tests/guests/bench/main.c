#include "bench.h"

uint64_t count;
uint32_t size;

static struct virtio_device device;
static bool halts;
static uint8_t pattern[MAX_SIZE + PATTERN_PERIOD];

const uint8_t *pattern_at(uint64_t offset)
{
	return pattern + offset % PATTERN_PERIOD;
}

void attach(uint32_t id, uint64_t features, struct virtqueue *queues, uint16_t queue_count)
{
	CHECK(virtio_find(&device, id, 0));
	virtio_negotiate(&device, features | FEATURE(VIRTIO_RING_F_EVENT_IDX));
	for (uint16_t i = 0; i < queue_count; i++)
		virtqueue_init(&queues[i], &device, i, VIRTQUEUE_MAX);
	if (halts)
		interrupt_enable(device.irq);
	virtio_start(&device);
}

void await_go(void)
{
	print("READY\n");
	read_char();
}

static bool any_used(const struct virtqueue *queues, size_t queue_count)
{
	for (size_t i = 0; i < queue_count; i++)
		if (queues[i].used.idx != queues[i].next_used)
			return true;
	return false;
}

void await_used(struct virtqueue *queues, size_t queue_count)
{
	while (!any_used(queues, queue_count)) {
		if (!halts)
			continue;
		for (size_t i = 0; i < queue_count; i++)
			queues[i].avail.ring[queues[i].size] = queues[i].next_used;
		fence();
		if (any_used(queues, queue_count))
			return;
		interrupt_wait();
		virtio_write(&device, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
	}
}

void guest_main(void)
{
	count = option_number("count", 0);
	size = (uint32_t)option_number("size", 0);
	halts = option_is("wait", "halt");
	CHECK(size <= MAX_SIZE);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i % PATTERN_PERIOD);

	if (option_is("device", "disk"))
		bench_disk();
	else if (option_is("device", "net"))
		bench_net();
	else
		bench_vsock();
	print("DONE\n");
	for (;;)
		halts ? interrupt_wait() : fence();
}
