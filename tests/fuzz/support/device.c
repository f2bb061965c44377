#include "tests/fuzz/support/device.h"

#include <linux/virtio_mmio.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/support/descriptors.h"

#define MAX_STEPS 300
#define MAX_SNAPSHOTS 4
#define MAX_PIECES 4 /* descriptors for one stream */
#define MAX_STREAM (256 * KIB)
#define WILD_ROUNDS 16

/* Buffers are taken from this range in turn, and reuse it when it runs out. */
#define BUFFERS_START MIB
#define BUFFERS_END (16 * MIB)

struct session {
	struct fuzz fuzz;
	const struct fuzz_target *target;
	uint64_t next_buffer;
	uint32_t snapshots;
	bool wild; /* the rings may no longer say what we think */
	struct driver_buffer responses[VIRTIO_MAX_QUEUES][VIRTQ_MAX_SIZE]; /* by head */
};

static uint64_t take_buffer(struct session *session, uint64_t length)
{
	uint64_t address = session->next_buffer;

	if (!range_fits(address, length, BUFFERS_END))
		address = BUFFERS_START;
	session->next_buffer = align_up(address + length, length < PAGE_BYTES ? 16 : PAGE_BYTES);
	return address;
}

static void collect(struct session *session, uint32_t index)
{
	struct driver *driver = session->fuzz.driver;
	struct driver_queue *queue = &driver->queues[index];
	struct vring_used_elem used;

	while (queue->ring.used->idx != queue->next_used) {
		struct driver_buffer response;

		used = queue->ring.used->ring[queue->next_used % VIRTQ_MAX_SIZE];
		FUZZ_CHECK(used.id < VIRTQ_MAX_SIZE && queue->busy[used.id]);
		response = session->responses[index][used.id];
		FUZZ_CHECK(used.len <= response.length && driver_take(driver, index, &used, 0));
		if (session->target->used)
			session->target->used(&session->fuzz, index, driver_host(driver, response.address), used.len);
	}
}

/* Rings that overlap can feed the device for ever, which is the guest's right. */
static void run(struct session *session)
{
	struct driver *driver = session->fuzz.driver;

	if (session->wild) {
		for (int round = 0; round < WILD_ROUNDS; round++) {
			loop_run_once(&driver->loop, 0);
			driver_drain(driver);
		}
		return;
	}
	do {
		driver_drain(driver);
		driver_run(driver);
	} while (driver->device->in_flight);
	for (uint32_t i = 0; i < driver->device->queue_count; i++)
		collect(session, i);
}

static void activate(struct session *session)
{
	driver_activate(session->fuzz.driver, ~input_number(&session->fuzz.input, 8));
	session->wild = false;
}

/* Appends a stream to a list of buffers, cut at random. Returns their new number. */
static uint32_t cut(struct input *input, struct driver_buffer stream, struct driver_buffer *buffers, uint32_t count)
{
	for (uint32_t pieces = 1 + input_below(input, MAX_PIECES); stream.length; pieces--) {
		uint32_t length = pieces > 1 ? input_below(input, stream.length) : stream.length;

		buffers[count++] = (struct driver_buffer){ stream.address, length, stream.writable };
		stream.address += length;
		stream.length -= length;
	}
	return count;
}

static uint16_t post_indirect(struct session *session, uint32_t queue, const struct driver_buffer *buffers,
			      uint32_t count)
{
	struct driver *driver = session->fuzz.driver;
	struct driver_buffer table = { .length = count * (uint32_t)sizeof(struct vring_desc) };
	struct vring_desc *descriptors;
	uint16_t head;

	table.address = driver_allocate(driver, table.length);
	descriptors = driver_host(driver, table.address);
	for (uint32_t i = 0; i < count; i++) {
		descriptors[i] = (struct vring_desc){ buffers[i].address, buffers[i].length, 0, (uint16_t)(i + 1) };
		descriptors[i].flags |= buffers[i].writable ? VRING_DESC_F_WRITE : 0;
		descriptors[i].flags |= i + 1U < count ? VRING_DESC_F_NEXT : 0;
	}
	head = driver_post(driver, queue, &table, 1);
	driver->queues[queue].ring.desc[head].flags = VRING_DESC_F_INDIRECT;
	return head;
}

static bool has_room(const struct driver_queue *queue, uint32_t descriptors)
{
	for (uint32_t i = 0; i < VIRTQ_MAX_SIZE && descriptors; i++)
		descriptors -= !queue->busy[i];
	return !descriptors;
}

static void post(struct session *session, uint32_t queue, const struct fuzz_request *request)
{
	struct driver *driver = session->fuzz.driver;
	struct input *input = &session->fuzz.input;
	struct driver_buffer readable = { .length = (uint32_t)min_u64(request->readable, MAX_STREAM) };
	struct driver_buffer writable = { .length = (uint32_t)min_u64(request->writable, MAX_STREAM),
					  .writable = true };
	struct driver_buffer buffers[2 * MAX_PIECES] = { 0 };
	uint32_t count;
	uint16_t head;

	readable.address = take_buffer(session, readable.length);
	writable.address = take_buffer(session, writable.length);
	memcpy(driver_host(driver, readable.address), request->bytes, min_u64(readable.length, sizeof(request->bytes)));
	count = cut(input, readable, buffers, 0);
	count = (uint32_t)max_u64(cut(input, writable, buffers, count), 1);
	if (!has_room(&driver->queues[queue], count))
		return;
	if (virtio_has(driver->device, VIRTIO_RING_F_INDIRECT_DESC) && input_one_in(input, 4))
		head = post_indirect(session, queue, buffers, count);
	else
		head = driver_post(driver, queue, buffers, count);
	session->responses[queue][head] = writable;
}

/* Now and then the same request many times over, which is what exhausts budgets and pools. */
static void post_requests(struct session *session)
{
	struct input *input = &session->fuzz.input;
	uint32_t queue = input_below(input, session->fuzz.driver->device->queue_count);
	uint32_t copies = input_one_in(input, 16) ? input_below(input, 100) : 1;
	struct fuzz_request request = { 0 };

	session->target->compose(&session->fuzz, queue, &request);
	while (copies--)
		post(session, queue, &request);
}

static uint64_t any_address(struct session *session)
{
	struct input *input = &session->fuzz.input;
	const struct memory *memory = &session->fuzz.driver->memory;
	const struct memory_region *region = &memory->regions[input_below(input, memory->region_count)];
	uint64_t base = region->start.value + (input_one_in(input, 2) ? region->size : 0);

	return base + input_edge(input);
}

static void spoil_ring(struct session *session)
{
	struct driver *driver = session->fuzz.driver;
	struct input *input = &session->fuzz.input;
	uint32_t queue = input_below(input, driver->device->queue_count);
	struct vring *ring = &driver->queues[queue].ring;
	struct vring_desc *descriptor = &ring->desc[input_below(input, 8)];

	session->wild = true;
	switch (input_below(input, 6)) {
	case 0:
		descriptor->addr = any_address(session);
		break;
	case 1:
		descriptor->len = (uint32_t)input_edge(input);
		break;
	case 2:
		descriptor->flags = (uint16_t)input_below(input, 8);
		break;
	case 3:
		descriptor->next = (uint16_t)input_edge(input);
		break;
	case 4:
		driver_post_head(driver, queue, (uint16_t)input_edge(input));
		break;
	default:
		ring->avail->idx = (uint16_t)input_edge(input);
	}
	driver_write(driver, VIRTIO_MMIO_QUEUE_NOTIFY, queue);
}

static void touch_register(struct session *session)
{
	struct input *input = &session->fuzz.input;
	struct bus_range range = virtio_bus_range(session->fuzz.driver->device, 0);
	uint32_t size = input_one_in(input, 8) ? 1 + input_below(input, 8) : 4;
	uint64_t offset = input_mostly(input, 4 * input_below(input, (VIRTIO_MMIO_CONFIG + VIRTIO_MAX_CONFIG) / 4));

	offset %= range.length - size + 1;
	if (input_one_in(input, 4)) {
		range.read(range.device, offset, size);
	} else {
		session->wild = true;
		range.write(range.device, offset, size, input_edge(input));
	}
}

/* Sets the device up again, with one queue's settings changed at the last moment. */
static void activate_badly(struct session *session)
{
	static const uint32_t settings[] = { VIRTIO_MMIO_QUEUE_NUM, VIRTIO_MMIO_QUEUE_DESC_LOW,
					     VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW,
					     VIRTIO_MMIO_QUEUE_USED_HIGH };
	struct driver *driver = session->fuzz.driver;
	struct input *input = &session->fuzz.input;
	uint32_t setting = settings[input_below(input, ARRAY_SIZE(settings))];

	session->wild = true;
	driver_negotiate(driver, UINT64_MAX);
	driver_write(driver, VIRTIO_MMIO_QUEUE_SEL, input_below(input, driver->device->queue_count));
	driver_write(driver, VIRTIO_MMIO_QUEUE_READY, 0);
	driver_write(driver, setting, (uint32_t)any_address(session));
	driver_write(driver, VIRTIO_MMIO_QUEUE_READY, !input_one_in(input, 8));
	driver_write(driver, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_DRIVER_OK);
}

static void expire_timer(struct session *session)
{
	struct loop *loop = &session->fuzz.driver->loop;
	struct loop_timer *timer = loop->timers;

	if (timer) {
		loop_disarm(loop, timer);
		timer->expired(timer);
	}
}

static struct virtio_device *create(struct session *session)
{
	struct memory *memory = &session->fuzz.driver->memory;

	memory->region_count = memory->ram_region_count;
	return session->target->create(&session->fuzz);
}

/* Returns false if the damage made the new device refuse its state. */
static bool pass_through_snapshot(struct session *session)
{
	struct driver *driver = session->fuzz.driver;
	struct input *input = &session->fuzz.input;
	uint32_t damage = input_one_in(input, 2) ? input_below(input, 4) : 0;
	struct state_writer writer = { 0 };
	struct vmm_error error;
	int result = driver_migrate(driver, create(session), &error);

	/* A share refuses a snapshot while a deleted file is open. */
	FUZZ_CHECK(result == 0 || result == -EBUSY || session->wild);
	if (result == 0 && damage) {
		struct virtio_device *fresh = create(session);

		session->wild = true;
		FUZZ_CHECK(virtio_save(driver->device, &writer, &error) == 0 && !writer.failed);
		while (damage--) {
			uint32_t place = input_below(input, (uint32_t)writer.length);

			writer.bytes[place] = (uint8_t)input_number(input, 1);
		}
		driver_run(driver);
		driver->device->ops->destroy(driver->device);
		driver->device = fresh;
		result = virtio_load(fresh, (struct state_reader){ writer.bytes, writer.length }, &error);
		free(writer.bytes);
	}
	if (result == 0)
		driver_resume(driver);
	return result == 0;
}

static bool rare_step(struct session *session)
{
	struct driver *driver = session->fuzz.driver;

	switch (input_below(&session->fuzz.input, 8)) {
	case 0:
	case 1:
		activate(session);
		break;
	case 2:
		driver_pause(driver);
		driver_resume(driver);
		break;
	case 3:
		return session->snapshots++ >= MAX_SNAPSHOTS || pass_through_snapshot(session);
	case 4:
		activate_badly(session);
		break;
	case 5:
		spoil_ring(session);
		break;
	default:
		touch_register(session);
	}
	return true;
}

/* Returns whether the session can go on. */
static bool step(struct session *session)
{
	switch (input_below(&session->fuzz.input, 16)) {
	case 0 ... 6:
		post_requests(session);
		break;
	case 7 ... 10:
		run(session);
		break;
	case 11 ... 13:
		if (session->target->act)
			session->target->act(&session->fuzz);
		break;
	case 14:
		expire_timer(session);
		break;
	default:
		return rare_step(session);
	}
	return true;
}

int fuzz_device(const struct fuzz_target *target, const uint8_t *data, size_t size)
{
	struct session session = { .fuzz.input = { data, size }, .target = target, .next_buffer = BUFFERS_START };
	int descriptors = count_descriptors();
	struct driver *driver = session.fuzz.driver = driver_create();
	bool alive = true;

	signal(SIGPIPE, SIG_IGN); /* the IO thread has it blocked */
	driver->next_free = BUFFERS_END;
	session.fuzz.variant = (uint8_t)input_number(&session.fuzz.input, 1);
	driver_attach(driver, create(&session));
	activate(&session);
	for (int steps = 0; alive && steps < MAX_STEPS && session.fuzz.input.length; steps++)
		alive = step(&session);
	if (alive)
		run(&session);
	driver_destroy(driver);
	if (target->finish)
		target->finish(&session.fuzz);
	FUZZ_CHECK(count_descriptors() == descriptors);
	return 0;
}

struct vmm_rate_limiter fuzz_rate_limiter(struct input *input)
{
	struct vmm_rate_limiter limiter = { 0 };
	struct vmm_token_bucket *bucket = input_one_in(input, 2) ? &limiter.bandwidth : &limiter.ops;

	if (input_one_in(input, 2)) {
		bucket->size = input_edge(input);
		bucket->one_time_burst = input_edge(input);
		bucket->refill_time = input_edge(input);
	}
	return limiter;
}

int fuzz_image(uint64_t size)
{
	int fd = memfd_create("image", MFD_CLOEXEC);

	FUZZ_CHECK(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
	return fd;
}
