/* The block device on both engines, and through it the queue and the transport. */
#include <fcntl.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_mmio.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/clock.h"
#include "devices/block.h"
#include "support/driver.h"

#define IMAGE_BYTES (4 * MIB)
#define PATIENCE_MS 60000
#define HEADER sizeof(struct virtio_blk_outhdr)

static struct vmm_drive config;
static enum vmm_io_engine engine;
static struct driver *driver;
static int image;

static int make_image(uint64_t size)
{
	int fd = memfd_create("image", 0);

	for (uint64_t sector = 0; sector < size / 512; sector++)
		assert_int_equal(fd_write_at(fd, (uint64_t[64]){ sector + 1 }, 512, sector * 512), 0);
	return fd;
}

static struct virtio_device *make_device(void)
{
	struct virtio_device *device;
	enum vmm_io_engine used;

	assert_int_equal(block_create(&driver->host, &config, &(struct block_backing){ image, -1, IMAGE_BYTES },
				      &device, &used, NULL),
			 0);
	assert_int_equal(used, engine);
	return device;
}

static int set_up(UNUSED void **state)
{
	config = (struct vmm_drive){ .drive_id = "disk_1", .io_engine = engine };
	image = make_image(IMAGE_BYTES);
	driver = driver_create();
	driver_attach(driver, make_device());
	driver_activate(driver, UINT64_MAX);
	return 0;
}

static int tear_down(UNUSED void **state)
{
	driver_destroy(driver);
	return close(image);
}

/* The header, the data and the status, side by side in guest memory. */
struct request {
	uint64_t address;
	uint32_t length;
	bool reads;
	uint8_t *data;
};

static struct request make_request(uint32_t type, uint64_t sector, uint32_t length)
{
	uint64_t address = driver_allocate(driver, HEADER + length + 1);
	struct request request = { address, length, type == VIRTIO_BLK_T_IN || type == VIRTIO_BLK_T_GET_ID,
				   driver_host(driver, address + HEADER) };

	memcpy(driver_host(driver, address), &(struct virtio_blk_outhdr){ type, 0, sector }, HEADER);
	request.data[length] = 0xff;
	return request;
}

/* Cuts the request into descriptors of at most piece bytes. */
static uint16_t post(struct request request, uint32_t piece)
{
	struct driver_buffer buffers[VIRTQ_MAX_SIZE];
	uint32_t readable = (uint32_t)HEADER + (request.reads ? 0 : request.length);
	uint32_t total = (uint32_t)HEADER + request.length + 1;
	unsigned count = 0;

	for (uint32_t at = 0; at < total; at += buffers[count++].length)
		buffers[count] =
			(struct driver_buffer){ request.address + at,
						(uint32_t)min_u64(piece, (at < readable ? readable : total) - at),
						at >= readable };
	return driver_post(driver, 0, buffers, count);
}

static uint8_t await(struct request request)
{
	struct vring_used_elem used;

	assert_true(driver_take(driver, 0, &used, PATIENCE_MS));
	assert_int_equal(used.len, request.reads && !request.data[request.length] ? request.length + 1 : 1);
	return request.data[request.length];
}

static uint8_t run(struct request request)
{
	post(request, UINT32_MAX);
	return await(request);
}

static uint64_t first_word(uint64_t sector)
{
	struct request request = make_request(VIRTIO_BLK_T_IN, sector, 512);

	assert_int_equal(run(request), VIRTIO_BLK_S_OK);
	return *(uint64_t *)request.data;
}

static uint8_t run_range(uint32_t type, uint64_t sector, uint32_t count, uint32_t flags)
{
	struct virtio_blk_discard_write_zeroes range = { sector, count, flags };
	struct request request = make_request(type, 0, sizeof(range));

	memcpy(request.data, &range, sizeof(range));
	return run(request);
}

static void a_chain_is_a_byte_stream_however_it_is_cut(UNUSED void **state)
{
	static const uint32_t pieces[] = { 5, 7, 16, 17, 513, UINT32_MAX };

	for (size_t i = 0; i < ARRAY_SIZE(pieces); i++) {
		struct request write = make_request(VIRTIO_BLK_T_OUT, 3, 1024);
		struct request read = make_request(VIRTIO_BLK_T_IN, 3, 1024);

		for (size_t j = 0; j < 1024; j++)
			write.data[j] = (uint8_t)(j * 31 + i);
		post(write, pieces[i]);
		assert_int_equal(await(write), VIRTIO_BLK_S_OK);
		post(read, pieces[i]);
		assert_int_equal(await(read), VIRTIO_BLK_S_OK);
		assert_memory_equal(read.data, write.data, 1024);
	}
}

static void bad_requests_fail_alone(UNUSED void **state)
{
	assert_int_equal(run(make_request(VIRTIO_BLK_T_OUT, IMAGE_BYTES / 512 - 1, 1024)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_IN, UINT64_MAX, 512)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_IN, BIT(55), 512)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_IN, 0, 100)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(run(make_request(99, 0, 0)), VIRTIO_BLK_S_UNSUPP);
	assert_int_equal(run_range(VIRTIO_BLK_T_DISCARD, IMAGE_BYTES / 512, 1, 0), VIRTIO_BLK_S_IOERR);
	assert_int_equal(run_range(VIRTIO_BLK_T_DISCARD, 0, 8, 1), VIRTIO_BLK_S_UNSUPP);
	assert_int_equal(lseek(image, 0, SEEK_END), IMAGE_BYTES);
	assert_int_equal(first_word(0), 1);
}

/* Posts writes of one sector each in one batch. Each holds its own place in the list, counted from 1000. */
static void write_sectors(const uint64_t *sectors, size_t count, uint8_t *statuses)
{
	struct request requests[16];
	struct vring_used_elem used;

	for (size_t i = 0; i < count; i++) {
		requests[i] = make_request(VIRTIO_BLK_T_OUT, sectors[i], 512);
		*(uint64_t *)requests[i].data = 1000 + i;
		post(requests[i], 40); /* in so many pieces that ten writes need two calls */
	}
	for (size_t i = 0; i < count; i++)
		assert_true(driver_take(driver, 0, &used, PATIENCE_MS));
	for (size_t i = 0; i < count; i++)
		statuses[i] = requests[i].data[512];
}

static unsigned long write_calls(void)
{
	AUTO_CLOSE int fd = open("/proc/thread-self/io", O_RDONLY);
	char text[256] = "";

	assert_true(read(fd, text, sizeof(text) - 1) > 0);
	return strtoul(strstr(text, "syscw:") + strlen("syscw:"), NULL, 10);
}

static void neighbouring_writes_share_a_call(UNUSED void **state)
{
	static const uint64_t sectors[] = { 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 22, 23, 21 };
	uint8_t statuses[ARRAY_SIZE(sectors)];
	unsigned long before = write_calls();

	write_sectors(sectors, ARRAY_SIZE(sectors), statuses);
	assert_in_range(write_calls() - before, 4, 8); /* kicks and interrupts are writes too */
	for (size_t i = 0; i < ARRAY_SIZE(sectors); i++) {
		assert_int_equal(statuses[i], VIRTIO_BLK_S_OK);
		assert_int_equal(first_word(sectors[i]), 1000 + i);
	}
	assert_int_equal(first_word(9), 10);
	assert_int_equal(first_word(24), 25);
}

/* The limit cuts the shared call short in the middle of the third write, and then fails it from its start. */
static void neighbouring_writes_fail_one_by_one(UNUSED void **state)
{
	static const uint64_t sectors[] = { 10, 11, 12, 13, 20, 21, 1 };
	uint8_t statuses[ARRAY_SIZE(sectors)];
	struct rlimit before;

	signal(SIGXFSZ, SIG_IGN);
	assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 12 * 512 + 100, before.rlim_max }), 0);
	write_sectors(sectors, ARRAY_SIZE(sectors), statuses);
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
	for (size_t i = 0; i < ARRAY_SIZE(sectors); i++)
		assert_int_equal(statuses[i], sectors[i] < 12 ? VIRTIO_BLK_S_OK : VIRTIO_BLK_S_IOERR);
	assert_int_equal(first_word(11), 1001);
	assert_int_equal(first_word(13), 14);
}

static void a_short_read_is_an_error(UNUSED void **state)
{
	assert_int_equal(ftruncate(image, 700), 0);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_IN, 0, 1024)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(first_word(0), 1);
}

/* A memfd cannot zero a range, so this takes the other way too. */
static void ranges_are_zeroed_and_discarded(UNUSED void **state)
{
	assert_int_equal(run_range(VIRTIO_BLK_T_WRITE_ZEROES, 1, 2, 0), VIRTIO_BLK_S_OK);
	assert_int_equal(run_range(VIRTIO_BLK_T_DISCARD, 8, 8, 0), VIRTIO_BLK_S_OK);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_FLUSH, 0, 0)), VIRTIO_BLK_S_OK);
	for (uint64_t sector = 0; sector < 17; sector++)
		assert_int_equal(first_word(sector), sector == 1 || sector == 2 || sector / 8 == 1 ? 0 : sector + 1);
	assert_int_equal(lseek(image, 0, SEEK_HOLE), PAGE_BYTES);
}

static void the_id_is_the_drives(UNUSED void **state)
{
	struct request request = make_request(VIRTIO_BLK_T_GET_ID, 0, VIRTIO_BLK_ID_BYTES);

	assert_int_equal(run(request), VIRTIO_BLK_S_OK);
	assert_string_equal((char *)request.data, "disk_1");
}

static void a_full_queue_of_indirect_requests_completes_each_once(UNUSED void **state)
{
	struct request requests[VIRTQ_MAX_SIZE];
	bool seen[VIRTQ_MAX_SIZE] = { false };
	struct vring_used_elem used;

	for (uint16_t i = 0; i < VIRTQ_MAX_SIZE; i++) {
		uint64_t address = driver_allocate(driver, 2 * sizeof(struct vring_desc));
		struct vring_desc *table = driver_host(driver, address);

		requests[i] = make_request(VIRTIO_BLK_T_IN, i, 512);
		table[0] = (struct vring_desc){ requests[i].address, HEADER, VRING_DESC_F_NEXT, 1 };
		table[1] = (struct vring_desc){ requests[i].address + HEADER, 513, VRING_DESC_F_WRITE, 0 };
		driver->queues[0].ring.desc[i] =
			(struct vring_desc){ address, 2 * sizeof(*table), VRING_DESC_F_INDIRECT, 0 };
		driver_post_head(driver, 0, i);
	}
	for (int i = 0; i < VIRTQ_MAX_SIZE; i++) {
		assert_true(driver_take(driver, 0, &used, PATIENCE_MS));
		assert_false(seen[used.id]);
		seen[used.id] = true;
		assert_int_equal(*(uint64_t *)requests[used.id].data, used.id + 1);
	}
	assert_false(driver_take(driver, 0, &used, 0));
}

static void expect_breakage_and_recovery(const char *reason)
{
	driver_run(driver);
	assert_true(driver_needs_reset(driver));
	assert_true(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG);
	assert_non_null(strstr(driver->last_log, reason));
	driver_activate(driver, UINT64_MAX);
	assert_int_equal(first_word(5), 6);
}

static void a_broken_ring_needs_a_reset(UNUSED void **state)
{
	static const struct {
		struct vring_desc descriptor;
		const char *reason;
	} cases[] = {
		{ { MIB, 1, VRING_DESC_F_NEXT, 0 }, "cyclic" },
		{ { MIB, 1, VRING_DESC_F_NEXT, VIRTQ_MAX_SIZE }, "out of range" },
		{ { DRIVER_RAM_BYTES - 1, 2, 0, 0 }, "outside memory" },
		{ { MIB, 17, VRING_DESC_F_INDIRECT, 0 }, "odd length" },
		{ { MIB, 16, VRING_DESC_F_INDIRECT | VRING_DESC_F_NEXT, 0 }, "not allowed" },
		{ { 0, DRIVER_RAM_BYTES, VRING_DESC_F_NEXT, 0 }, "4 GiB" },
		{ { MIB, 16, 0, 0 }, "status" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		driver->queues[0].ring.desc[0] = cases[i].descriptor;
		driver_post_head(driver, 0, 0);
		expect_breakage_and_recovery(cases[i].reason);
	}
	driver_post_head(driver, 0, post(make_request(VIRTIO_BLK_T_IN, 0, 512), 512));
	expect_breakage_and_recovery("twice");
	driver->queues[0].ring.avail->idx += VIRTQ_MAX_SIZE + 1;
	driver_write(driver, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
	expect_breakage_and_recovery("too far ahead");
}

static void a_live_queue_cannot_be_changed(UNUSED void **state)
{
	driver_write(driver, VIRTIO_MMIO_QUEUE_NUM, 2);
	driver_write(driver, VIRTIO_MMIO_QUEUE_USED_LOW, 0);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_QUEUE_READY), 1);
	for (uint64_t sector = 0; sector < 5; sector++)
		assert_int_equal(first_word(sector), sector + 1);
	for (int i = 0; i < 1000; i++)
		driver_write(driver, VIRTIO_MMIO_QUEUE_NUM, 2);
	assert_in_range(driver->log_lines, 1, 20);
}

static void a_reset_waits_for_requests_in_flight(UNUSED void **state)
{
	struct request request = make_request(VIRTIO_BLK_T_IN, 0, IMAGE_BYTES);

	post(request, MIB);
	loop_run_once(&driver->loop, 0);
	driver_reset(driver);
	assert_int_equal(request.data[request.length], VIRTIO_BLK_S_OK);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_QUEUE_READY), 0);
}

static void a_stopped_queue_is_left_alone(UNUSED void **state)
{
	struct request before = make_request(VIRTIO_BLK_T_IN, 0, IMAGE_BYTES);
	struct request after = make_request(VIRTIO_BLK_T_IN, 0, 512);
	struct vring_used *used = driver->queues[0].ring.used;

	post(before, MIB);
	loop_run_once(&driver->loop, 0);
	driver_write(driver, VIRTIO_MMIO_QUEUE_READY, 0);
	while (driver_read(driver, VIRTIO_MMIO_QUEUE_READY))
		loop_run_once(&driver->loop, -1);
	assert_int_equal(await(before), VIRTIO_BLK_S_OK);

	post(after, 512);
	memset(used, 0x55, PAGE_BYTES);
	driver_write(driver, VIRTIO_MMIO_QUEUE_READY, 1);
	driver_write(driver, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
	assert_int_equal(driver_migrate(driver, make_device(), NULL), 0);
	driver_resume(driver);
	driver_run(driver);
	assert_int_equal(after.data[512], 0xff);
	for (size_t i = 0; i < PAGE_BYTES; i++)
		assert_int_equal(((uint8_t *)used)[i], 0x55);
	driver_activate(driver, UINT64_MAX);
	assert_int_equal(first_word(0), 1);
}

static void the_geometry_and_the_lack_of_discard_are_shown(UNUSED void **state)
{
	const uint64_t features = BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_TOPOLOGY) | BIT(VIRTIO_BLK_F_DISCARD);
	struct virtio_blk_config space;

	assert_int_equal(driver->device->offered & features, BIT(VIRTIO_BLK_F_DISCARD));
	config.blk_size = 4096;
	config.topology = (struct vmm_topology){ 1, 2, 3, 4 };
	config.discard = VMM_DISCARD_OFF;
	assert_int_equal(block_check_config(&config, NULL), 0);
	driver_destroy(driver);
	driver = driver_create();
	driver_attach(driver, make_device());
	driver_activate(driver, UINT64_MAX);

	assert_int_equal(driver->device->features & features, features & ~BIT(VIRTIO_BLK_F_DISCARD));
	virtio_config_read(driver->device, 0, &space, offsetof(struct virtio_blk_config, wce));
	assert_int_equal(space.blk_size, 4096);
	assert_memory_equal(&space.physical_block_exp, "\1\2\3\0\4\0\0\0", 8);
	assert_int_equal(run_range(VIRTIO_BLK_T_DISCARD, 0, 8, 0), VIRTIO_BLK_S_UNSUPP);
	assert_int_equal(first_word(0), 1);
	config.blk_size = 1000;
	assert_int_equal(block_check_config(&config, NULL), -EINVAL);
}

static void a_request_posted_before_a_snapshot_completes_after_it(UNUSED void **state)
{
	struct request request = make_request(VIRTIO_BLK_T_IN, 9, 512);

	assert_int_equal(first_word(0), 1);
	post(request, 512);
	assert_int_equal(driver_migrate(driver, make_device(), NULL), 0);
	driver_run(driver);
	assert_int_equal(request.data[512], 0xff);
	driver_resume(driver);
	assert_int_equal(await(request), VIRTIO_BLK_S_OK);
	assert_int_equal(*(uint64_t *)request.data, 10);
}

static void a_new_image_is_announced(UNUSED void **state)
{
	AUTO_CLOSE int other = make_image(1024);

	assert_int_equal(block_change(driver->device, &(struct block_backing){ other, -1, 1024 }, NULL), 0);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_CONFIG), 2);
	assert_int_equal(run(make_request(VIRTIO_BLK_T_IN, 2, 512)), VIRTIO_BLK_S_IOERR);
	assert_int_equal(first_word(1), 2);
}

static eventfd_t take_edges(void)
{
	eventfd_t count = 0;

	eventfd_read(driver->device->irq.fd, &count);
	return count;
}

static void complete_a_read_with_an_interrupt(void)
{
	struct driver_queue *queue = driver->queues;

	vring_used_event(&queue->ring) = queue->next_used;
	assert_int_equal(first_word(0), 1);
	assert_true(take_edges() > 0);
}

static void a_late_acknowledgement_loses_no_interrupt(UNUSED void **state)
{
	complete_a_read_with_an_interrupt();
	complete_a_read_with_an_interrupt();
	for (int round = 0; round < 2; round++)
		assert_int_equal(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
	complete_a_read_with_an_interrupt();
	driver_write(driver, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
	driver_write(driver, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
	assert_int_equal(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

static void an_unanswered_interrupt_is_repeated_only_when_polling_ends(UNUSED void **state)
{
	driver_activate(driver, 0);
	driver->device->host.polling = true;
	driver->device->poll_ns = UINT64_MAX;
	virtio_schedule(driver->device);
	loop_run_once(&driver->loop, 0);
	take_edges();

	for (int i = 1; i <= 3; i++) {
		post(make_request(VIRTIO_BLK_T_GET_ID, 0, VIRTIO_BLK_ID_BYTES), UINT32_MAX);
		loop_run_once(&driver->loop, 0);
		assert_int_equal(driver->queues[0].ring.used->idx, i);
	}
	assert_int_equal(take_edges(), 1);
	driver->device->poll_ns = 0;
	driver_run(driver);
	assert_int_equal(take_edges(), 1);
}

static void a_throttled_request_waits_until_the_limit_is_lifted(UNUSED void **state)
{
	struct request request = make_request(VIRTIO_BLK_T_IN, 0, 512);

	throttle_configure(block_throttle(driver->device), &(struct vmm_rate_limiter){ .ops = { 1, 0, 3600000 } });
	assert_int_equal(first_word(0), 1);
	post(request, 512);
	driver_run(driver);
	assert_int_equal(request.data[512], 0xff);
	throttle_configure(block_throttle(driver->device), &(struct vmm_rate_limiter){ 0 });
	assert_int_equal(await(request), VIRTIO_BLK_S_OK);
}

static int set_up_on_one_processor(void **state)
{
	cpu_set_t all, one;

	CPU_ZERO(&one);
	CPU_SET((size_t)sched_getcpu(), &one);
	assert_int_equal(sched_getaffinity(0, sizeof(all), &all), 0);
	assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
	set_up(state);
	return sched_setaffinity(0, sizeof(all), &all);
}

/* Has that many writes served in one turn. Returns with which further request the device then wants a kick. */
static uint16_t next_kick_after(unsigned count)
{
	struct driver_queue *queue = &driver->queues[0];
	struct vring_used_elem used;

	for (unsigned i = 0; i < count; i++)
		post(make_request(VIRTIO_BLK_T_OUT, i, 512), 1024);
	/* However slow this test is, its batch comes before the last one's wait is over. */
	if (driver->loop.timers)
		loop_arm(&driver->loop, driver->loop.timers, clock_now() + 60 * NS_PER_S);
	loop_run_once(&driver->loop, 0);
	assert_int_equal(queue->ring.used->idx, queue->next_available);
	while (count--)
		assert_true(driver_take(driver, 0, &used, 0));
	return (uint16_t)(vring_avail_event(&queue->ring) - queue->next_available + 1);
}

static void expect_lone_write_to_complete(void)
{
	struct request request = make_request(VIRTIO_BLK_T_OUT, 0, 512);

	post(request, 1024);
	assert_int_equal(await(request), VIRTIO_BLK_S_OK);
	driver_run(driver);
}

static void on_one_processor_a_deep_queue_kicks_once_for_a_batch(UNUSED void **state)
{
	assert_int_equal(next_kick_after(3), 1);
	assert_int_equal(next_kick_after(8), 8);
	assert_int_equal(next_kick_after(32), 16);

	expect_lone_write_to_complete();
	assert_int_equal(next_kick_after(8), 1);
	assert_int_equal(next_kick_after(8), 8);

	expect_lone_write_to_complete();
	for (int i = 0; i < 3; i++)
		assert_int_equal(next_kick_after(8), 1);
	assert_int_equal(next_kick_after(8), 8);
}

static void a_request_that_came_without_a_kick_outlives_a_snapshot(UNUSED void **state)
{
	struct request request = make_request(VIRTIO_BLK_T_OUT, 0, 512);

	assert_int_equal(next_kick_after(8), 8);
	driver_pause(driver);
	post(request, 1024);
	assert_int_equal(driver_migrate(driver, make_device(), NULL), 0);
	driver_resume(driver);
	assert_int_equal(await(request), VIRTIO_BLK_S_OK);
	assert_int_equal(next_kick_after(1), 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_chain_is_a_byte_stream_however_it_is_cut, set_up, tear_down),
		cmocka_unit_test_setup_teardown(bad_requests_fail_alone, set_up, tear_down),
		cmocka_unit_test_setup_teardown(neighbouring_writes_share_a_call, set_up, tear_down),
		cmocka_unit_test_setup_teardown(neighbouring_writes_fail_one_by_one, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_short_read_is_an_error, set_up, tear_down),
		cmocka_unit_test_setup_teardown(ranges_are_zeroed_and_discarded, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_id_is_the_drives, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_full_queue_of_indirect_requests_completes_each_once, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(a_broken_ring_needs_a_reset, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_live_queue_cannot_be_changed, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_reset_waits_for_requests_in_flight, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_request_posted_before_a_snapshot_completes_after_it, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(a_stopped_queue_is_left_alone, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_geometry_and_the_lack_of_discard_are_shown, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_new_image_is_announced, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_late_acknowledgement_loses_no_interrupt, set_up, tear_down),
		cmocka_unit_test_setup_teardown(an_unanswered_interrupt_is_repeated_only_when_polling_ends, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(a_throttled_request_waits_until_the_limit_is_lifted, set_up, tear_down),
		cmocka_unit_test_setup_teardown(on_one_processor_a_deep_queue_kicks_once_for_a_batch,
						set_up_on_one_processor, tear_down),
		cmocka_unit_test_setup_teardown(a_request_that_came_without_a_kick_outlives_a_snapshot,
						set_up_on_one_processor, tear_down),
	};
	int failures = 0;

	for (engine = VMM_IO_ASYNC; engine <= VMM_IO_SYNC; engine++)
		failures += cmocka_run_group_tests(tests, NULL, NULL);
	return failures;
}
