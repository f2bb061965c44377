#include <linux/virtio_pmem.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "devices/pmem.h"
#include "support/driver.h"

#define IMAGE_BYTES (2 * MIB + 100)
#define NO_ANSWER UINT32_MAX

static struct driver *driver;
static struct vmm_pmem config;
static int image;

static struct virtio_device *create(void)
{
	struct virtio_device *device;

	assert_int_equal(pmem_create(&driver->host, &config, image, &device, NULL), 0);
	return device;
}

static int prepare(UNUSED void **state)
{
	config = (struct vmm_pmem){ .id = "a", .path_on_host = "a.img" };
	image = memfd_create("image", MFD_CLOEXEC);
	assert_int_equal(fd_write_at(image, "end", 3, IMAGE_BYTES - 3), 0);
	driver = driver_create();
	return 0;
}

static int destroy(UNUSED void **state)
{
	driver_destroy(driver);
	close(image);
	return 0;
}

static struct virtio_pmem_config start(void)
{
	struct virtio_pmem_config space;

	driver_attach(driver, create());
	driver_activate(driver, 0);
	virtio_config_read(driver->device, 0, &space, sizeof(space));
	return space;
}

/* Returns where the answer will be. */
static const uint32_t *post(uint32_t type, uint32_t answer_length)
{
	uint64_t address = driver_allocate(driver, 8);
	uint32_t *words = driver_host(driver, address);
	const struct driver_buffer pieces[] = { { address, 4, false }, { address + 4, answer_length, true } };

	words[0] = type;
	words[1] = NO_ANSWER;
	driver_post(driver, 0, pieces, ARRAY_SIZE(pieces));
	return &words[1];
}

static void await(void)
{
	struct vring_used_elem used;

	assert_true(driver_take(driver, 0, &used, 60000));
	assert_int_equal(used.len, sizeof(struct virtio_pmem_resp));
}

static void the_image_is_shared_and_padded_with_zeros(UNUSED void **state)
{
	struct virtio_pmem_config space = start();
	char bytes[4];

	assert_int_equal(space.start % (2 * MIB), 0);
	assert_int_equal(space.size, 4 * MIB);
	assert_true(memory_read(&driver->memory, GPA(space.start + IMAGE_BYTES - 3), bytes, 4));
	assert_memory_equal(bytes, "end", 4);
	assert_true(memory_write(&driver->memory, GPA(space.start + space.size - 4), "pad", 4));
	assert_true(memory_write(&driver->memory, GPA(space.start), "new", 4));
	assert_int_equal(fd_read_at(image, bytes, 4, 0), 0);
	assert_string_equal(bytes, "new");
	assert_int_equal(lseek(image, 0, SEEK_END), IMAGE_BYTES);
}

static void no_device_can_write_to_a_read_only_image(UNUSED void **state)
{
	const uint32_t *answer;

	config.read_only = true;
	assert_false(memory_write(&driver->memory, GPA(start().start), "x", 1));
	answer = post(VIRTIO_PMEM_REQ_TYPE_FLUSH, 4);
	await();
	assert_int_equal(*answer, 0);
}

static void requests_are_answered_in_turn(UNUSED void **state)
{
	const uint32_t *answers[3];

	start();
	for (uint32_t i = 0; i < ARRAY_SIZE(answers); i++)
		answers[i] = post(i == 1 ? 99 : VIRTIO_PMEM_REQ_TYPE_FLUSH, 4);
	for (uint32_t i = 0; i < ARRAY_SIZE(answers); i++) {
		await();
		assert_int_equal(*answers[i], i == 1);
	}
	post(VIRTIO_PMEM_REQ_TYPE_FLUSH, 3);
	driver_run(driver);
	assert_true(driver_needs_reset(driver));
}

static void a_flush_costs_the_whole_image(UNUSED void **state)
{
	const uint32_t *second;

	config.rate_limiter.bandwidth = (struct vmm_token_bucket){ .size = IMAGE_BYTES / 2, .refill_time = 1000000 };
	start();
	post(VIRTIO_PMEM_REQ_TYPE_FLUSH, 4);
	second = post(VIRTIO_PMEM_REQ_TYPE_FLUSH, 4);
	await();
	driver_run(driver);
	assert_int_equal(*second, NO_ANSWER);
	throttle_configure(pmem_throttle(driver->device), &(struct vmm_rate_limiter){ 0 });
	await();
	assert_int_equal(*second, 0);
}

static void an_image_that_changed_size_or_is_empty_is_refused(UNUSED void **state)
{
	struct virtio_device *device;
	struct vmm_error error;

	start();
	assert_int_equal(driver_migrate(driver, create(), &error), 0);
	assert_int_equal(ftruncate(image, IMAGE_BYTES + 1), 0);
	assert_int_equal(driver_migrate(driver, create(), &error), -EBADMSG);
	assert_non_null(strstr(error.message, "size has changed"));
	assert_int_equal(ftruncate(image, 0), 0);
	assert_int_equal(pmem_create(&driver->host, &config, image, &device, &error), -EINVAL);
	assert_non_null(strstr(error.message, "\"a.img\" is empty"));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, prepare, destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(the_image_is_shared_and_padded_with_zeros),
		TEST(no_device_can_write_to_a_read_only_image),
		TEST(requests_are_answered_in_turn),
		TEST(a_flush_costs_the_whole_image),
		TEST(an_image_that_changed_size_or_is_empty_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
