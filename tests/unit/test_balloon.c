#include <linux/virtio_balloon.h>
#include <linux/virtio_mmio.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "devices/balloon.h"
#include "support/driver.h"

#define BLOCK (32 * MIB) /* the memory that the guest gives up */
#define BLOCK_PAGES 16
#define PAGE(n) ((uint32_t)(BLOCK / PAGE_BYTES) + (n))

enum { INFLATE, DEFLATE, STATS, HINTS, REPORTS };

static struct driver *driver;
static struct vmm_balloon config;

static struct virtio_device *create(void)
{
	struct virtio_device *device;

	assert_int_equal(balloon_create(&driver->host, &config, &device, NULL), 0);
	return device;
}

static void fill_block(void)
{
	memset(driver_host(driver, BLOCK), 0xaa, BLOCK_PAGES * PAGE_BYTES);
}

static int start(UNUSED void **state)
{
	config = (struct vmm_balloon){ .amount_mib = 3,
				       .stats_polling_interval_s = 1000,
				       .free_page_hinting = true,
				       .free_page_reporting = true };
	driver = driver_create();
	driver_attach(driver, create());
	driver_activate(driver, UINT64_MAX);
	fill_block();
	return 0;
}

static int destroy(UNUSED void **state)
{
	driver_destroy(driver);
	return 0;
}

/* A bit for each page of the block that the host has got back. */
static uint32_t freed_pages(void)
{
	uint8_t resident[BLOCK_PAGES];
	uint32_t freed = 0;

	driver_run(driver);
	assert_int_equal(mincore(driver_host(driver, BLOCK), BLOCK_PAGES * PAGE_BYTES, resident), 0);
	for (uint32_t i = 0; i < BLOCK_PAGES; i++)
		freed |= (~resident[i] & 1U) << i;
	return freed;
}

static bool is_returned(unsigned queue)
{
	struct vring_used_elem used;

	return driver_take(driver, queue, &used, 0);
}

static bool send_bytes(unsigned queue, const void *bytes, uint32_t length)
{
	uint64_t address = driver_allocate(driver, length);
	const struct driver_buffer pieces[] = { { address, 1, false }, { address + 1, length - 1, false } };

	memcpy(driver_host(driver, address), bytes, length);
	driver_post(driver, queue, pieces, ARRAY_SIZE(pieces));
	return is_returned(queue);
}

static void send_command(uint32_t command)
{
	assert_true(send_bytes(HINTS, &command, sizeof(command)));
}

static void send_block(unsigned queue, uint64_t offset, uint32_t length)
{
	driver_post(driver, queue, &(struct driver_buffer){ BLOCK + offset, length, true }, 1);
	assert_true(is_returned(queue));
}

static struct vmm_balloon_status status(void)
{
	struct vmm_balloon_status result;

	driver_run(driver);
	balloon_status(driver->device, &result);
	return result;
}

static void restore(void)
{
	assert_int_equal(driver_migrate(driver, create(), NULL), 0);
	driver_resume(driver);
}

static void inflating_frees_exactly_the_listed_pages(UNUSED void **state)
{
	const uint32_t pages[] = { PAGE(3), PAGE(2), PAGE(1), PAGE(8), PAGE(9), PAGE(7), PAGE(15), PAGE(15) };
	const uint32_t deflated = PAGE(0);

	assert_true(send_bytes(INFLATE, pages, sizeof(pages)));
	assert_true(send_bytes(DEFLATE, &deflated, sizeof(deflated)));
	assert_int_equal(freed_pages(), 0x838e);
	assert_int_equal(*(uint8_t *)driver_host(driver, BLOCK + PAGE_BYTES), 0);
	assert_int_equal(*(uint8_t *)driver_host(driver, BLOCK + PAGE_BYTES - 1), 0xaa);
}

static void bad_lists_need_a_reset(UNUSED void **state)
{
	static const uint32_t pages[BALLOON_MAX_PAGES + 1] = { UINT32_MAX, PAGE(0) };
	const uint32_t lengths[] = { 2 * sizeof(*pages), 3, sizeof(pages) };

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		driver_activate(driver, 0);
		send_bytes(INFLATE, pages, lengths[i]);
		assert_true(driver_needs_reset(driver));
	}
	assert_int_equal(freed_pages(), 0);
}

static void the_size_travels_through_the_configuration(UNUSED void **state)
{
	const uint64_t target = VIRTIO_MMIO_CONFIG + offsetof(struct virtio_balloon_config, num_pages);

	assert_int_equal(driver_read(driver, target), 3 * 256);
	config.amount_mib = 5;
	balloon_configure(driver->device, &config);
	assert_true(driver_read(driver, VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG);
	driver_write(driver, target, 1);
	driver_write(driver, VIRTIO_MMIO_CONFIG + offsetof(struct virtio_balloon_config, actual), 77);
	restore();
	assert_int_equal(status().target_pages, 5 * 256);
	assert_int_equal(status().actual_pages, 77);
	driver_reset(driver);
	assert_int_equal(status().target_pages, 5 * 256);
	assert_int_equal(status().actual_pages, 0);
}

static void statistics_are_asked_for_by_returning_the_buffer(UNUSED void **state)
{
	struct virtio_balloon_stat stats[] = { { VIRTIO_BALLOON_S_MEMFREE, 11 }, { 15, 22 }, { 60000, 33 } };

	assert_false(send_bytes(STATS, stats, sizeof(stats)));
	assert_int_equal(status().stats_present, BIT(VIRTIO_BALLOON_S_MEMFREE) | BIT(15));
	restore();
	assert_false(is_returned(STATS));

	config.stats_polling_interval_s = 999;
	balloon_configure(driver->device, &config);
	assert_true(driver_take(driver, STATS, &(struct vring_used_elem){ 0 }, 60000));
	stats[0].val = 44;
	assert_false(send_bytes(STATS, stats, sizeof(stats[0])));
	assert_int_equal(status().stats[VIRTIO_BALLOON_S_MEMFREE], 44);
	assert_int_equal(status().stats[15], 22);
}

static void reports_free_whole_pages_on_a_queue_that_moves_down(UNUSED void **state)
{
	send_block(REPORTS, PAGE_BYTES + 1, 3 * PAGE_BYTES);
	assert_int_equal(freed_pages(), 0xc);
	driver_activate(driver, BIT(VIRTIO_BALLOON_F_REPORTING));
	send_block(DEFLATE + 1, 8 * PAGE_BYTES, PAGE_BYTES);
	assert_int_equal(freed_pages(), 0x10c);
}

static void reported_pages_keep_a_poison_that_is_not_zero(UNUSED void **state)
{
	const uint64_t run = VIRTIO_MMIO_CONFIG + offsetof(struct virtio_balloon_config, free_page_hint_cmd_id);
	const uint64_t poison = VIRTIO_MMIO_CONFIG + offsetof(struct virtio_balloon_config, poison_val);

	assert_true(virtio_has(driver->device, VIRTIO_BALLOON_F_PAGE_POISON));
	driver_write(driver, poison, 0xaaaaaaaa);
	send_block(REPORTS, 0, PAGE_BYTES);
	assert_int_equal(freed_pages(), 0);
	driver_write(driver, poison, 0);
	send_block(REPORTS, 0, PAGE_BYTES);
	assert_int_equal(freed_pages(), 1);

	/* The word before it stays the host's. */
	driver_write(driver, run, 77);
	assert_int_equal(driver_read(driver, run), VIRTIO_BALLOON_CMD_ID_STOP);
}

static void only_hints_of_the_current_run_count(UNUSED void **state)
{
	uint32_t run;

	assert_int_equal(status().hinting_guest_cmd, UINT32_MAX);
	send_block(HINTS, 0, PAGE_BYTES);
	balloon_hint(driver->device, VMM_HINTING_START);
	run = status().hinting_host_cmd;
	assert_true(run > VIRTIO_BALLOON_CMD_ID_DONE);
	send_command(run);
	send_block(HINTS, PAGE_BYTES, PAGE_BYTES);

	/* The rest of the first run arrives after a second has begun, and must not end that one. */
	balloon_hint(driver->device, VMM_HINTING_START);
	send_block(HINTS, 2 * PAGE_BYTES, PAGE_BYTES);
	send_command(VIRTIO_BALLOON_CMD_ID_STOP);
	assert_int_equal(status().hinting_host_cmd, run + 1);
	send_command(run + 1);
	restore();
	send_block(HINTS, 3 * PAGE_BYTES, PAGE_BYTES);
	send_command(VIRTIO_BALLOON_CMD_ID_STOP);
	assert_int_equal(status().hinting_host_cmd, VIRTIO_BALLOON_CMD_ID_DONE);
	assert_int_equal(freed_pages(), 0xa);
}

static void a_held_run_ends_when_the_host_says(UNUSED void **state)
{
	uint32_t run;

	balloon_hint(driver->device, VMM_HINTING_START_HOLD);
	run = status().hinting_host_cmd;
	send_command(run);
	send_command(VIRTIO_BALLOON_CMD_ID_STOP);
	assert_int_equal(status().hinting_host_cmd, run);
	send_command(run);
	balloon_hint(driver->device, VMM_HINTING_STOP);
	send_block(HINTS, 0, PAGE_BYTES);
	assert_int_equal(status().hinting_host_cmd, VIRTIO_BALLOON_CMD_ID_DONE);
	assert_int_equal(freed_pages(), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(inflating_frees_exactly_the_listed_pages),
		TEST(bad_lists_need_a_reset),
		TEST(the_size_travels_through_the_configuration),
		TEST(statistics_are_asked_for_by_returning_the_buffer),
		TEST(reports_free_whole_pages_on_a_queue_that_moves_down),
		TEST(reported_pages_keep_a_poison_that_is_not_zero),
		TEST(only_hints_of_the_current_run_count),
		TEST(a_held_run_ends_when_the_host_says),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
