#include "devices/entropy.h"
#include "tests/fuzz/support/device.h"

static struct virtio_device *create(struct fuzz *fuzz)
{
	struct virtio_device *device;

	FUZZ_CHECK(entropy_create(&fuzz->driver->host, &(struct vmm_entropy){ 0 }, &device, NULL) == 0);
	return device;
}

static void compose(struct fuzz *fuzz, UNUSED uint32_t queue, struct fuzz_request *request)
{
	request->readable = (uint32_t)input_mostly(&fuzz->input, 0);
	request->writable = (uint32_t)input_mostly(&fuzz->input, 64);
}

static void change_limiter(struct fuzz *fuzz)
{
	struct vmm_rate_limiter limiter = fuzz_rate_limiter(&fuzz->input);

	throttle_configure(entropy_throttle(fuzz->driver->device), &limiter);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	return fuzz_device(&(struct fuzz_target){ .create = create, .compose = compose, .act = change_limiter }, data,
			   size);
}
