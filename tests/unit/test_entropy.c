#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "devices/entropy.h"
#include "support/driver.h"

static struct driver *driver;

static int start(UNUSED void **state)
{
	struct virtio_device *device;

	driver = driver_create();
	assert_int_equal(entropy_create(&driver->host, &(struct vmm_entropy){ 0 }, &device, NULL), 0);
	driver_attach(driver, device);
	driver_activate(driver, 0);
	return 0;
}

static int destroy(UNUSED void **state)
{
	driver_destroy(driver);
	return 0;
}

static void request(uint32_t length, bool writable)
{
	driver_post(driver, 0, &(struct driver_buffer){ driver_allocate(driver, length), length, writable }, 1);
}

static uint32_t count_answers(void)
{
	struct vring_used_elem used;
	uint32_t count = 0;

	while (driver_take(driver, 0, &used, 0))
		count++;
	return count;
}

static void every_segment_is_filled_and_nothing_else(UNUSED void **state)
{
	static const uint8_t zeros[32];
	uint64_t address = driver_allocate(driver, 4 * sizeof(zeros));
	const uint8_t *bytes = driver_host(driver, address);
	const struct driver_buffer pieces[] = { { address, 32, true }, { address + 64, 32, true } };
	struct vring_used_elem used;

	driver_post(driver, 0, pieces, ARRAY_SIZE(pieces));
	assert_true(driver_take(driver, 0, &used, 0));
	assert_int_equal(used.len, 64);
	assert_memory_not_equal(bytes, zeros, 32);
	assert_memory_not_equal(bytes + 64, zeros, 32);
	assert_memory_not_equal(bytes, bytes + 64, 32);
	assert_memory_equal(bytes + 32, zeros, 32);
	assert_memory_equal(bytes + 96, zeros, 32);
}

static void a_turn_is_short_and_the_rest_follows(UNUSED void **state)
{
	for (int i = 0; i < 100; i++)
		request(ENTROPY_MAX_REQUEST, true);
	loop_run_once(&driver->loop, 0);
	assert_in_range(driver->queues[0].ring.used->idx, 1, 4);
	assert_int_equal(count_answers(), 100);
}

static void bad_requests_need_a_reset(UNUSED void **state)
{
	const struct driver_buffer bad[] = { { 0, ENTROPY_MAX_REQUEST + 1, true }, { 0, 0, true }, { 0, 8, false } };

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		driver_activate(driver, 0);
		request(bad[i].length, bad[i].writable);
		assert_int_equal(count_answers(), 0);
		assert_true(driver_needs_reset(driver));
	}
}

static void a_request_larger_than_the_bucket_passes_and_the_next_waits(UNUSED void **state)
{
	struct vmm_rate_limiter limiter = { .bandwidth = { .size = 10, .refill_time = 100000 } };

	throttle_configure(entropy_throttle(driver->device), &limiter);
	for (int i = 0; i < 3; i++)
		request(1000, true);
	assert_int_equal(count_answers(), 1);
	throttle_configure(entropy_throttle(driver->device), &(struct vmm_rate_limiter){ 0 });
	assert_int_equal(count_answers(), 2);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(every_segment_is_filled_and_nothing_else),
		TEST(a_turn_is_short_and_the_rest_follows),
		TEST(bad_requests_need_a_reset),
		TEST(a_request_larger_than_the_bucket_passes_and_the_next_waits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
