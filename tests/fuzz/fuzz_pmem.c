#include <linux/virtio_pmem.h>

#include "devices/pmem.h"
#include "tests/fuzz/support/device.h"

static int image = -1;

static struct virtio_device *create(struct fuzz *fuzz)
{
	const struct vmm_pmem config = { .id = "a", .path_on_host = "image", .read_only = fuzz->variant & 1 };
	struct virtio_device *device;

	if (image < 0)
		image = fuzz_image(1 + fuzz->variant * 10000U);
	FUZZ_CHECK(pmem_create(&fuzz->driver->host, &config, image, &device, NULL) == 0);
	return device;
}

static void compose(struct fuzz *fuzz, UNUSED uint32_t queue, struct fuzz_request *request)
{
	request->bytes[0] = (uint8_t)input_mostly(&fuzz->input, VIRTIO_PMEM_REQ_TYPE_FLUSH);
	request->readable = (uint32_t)input_mostly(&fuzz->input, sizeof(struct virtio_pmem_req));
	request->writable = (uint32_t)input_mostly(&fuzz->input, sizeof(struct virtio_pmem_resp));
}

static void change_limiter(struct fuzz *fuzz)
{
	struct vmm_rate_limiter limiter = fuzz_rate_limiter(&fuzz->input);

	throttle_configure(pmem_throttle(fuzz->driver->device), &limiter);
}

static void finish(UNUSED struct fuzz *fuzz)
{
	fd_close(&image);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { create, compose, .act = change_limiter, .finish = finish };

	return fuzz_device(&target, data, size);
}
