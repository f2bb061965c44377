#include <linux/virtio_balloon.h>

#include "devices/balloon.h"
#include "tests/fuzz/support/device.h"

/* Pages that the frame does not use. */
#define FIRST_PAGE (DRIVER_RAM_BYTES / PAGE_BYTES - 256)

static struct vmm_balloon config;

static struct virtio_device *create(struct fuzz *fuzz)
{
	struct virtio_device *device;

	config = (struct vmm_balloon){
		.stats_polling_interval_s = !(fuzz->variant & 1),
		.free_page_hinting = !(fuzz->variant & 2),
		.free_page_reporting = !(fuzz->variant & 4),
		.deflate_on_oom = fuzz->variant & 8,
	};
	FUZZ_CHECK(balloon_create(&fuzz->driver->host, &config, &device, NULL) == 0);
	return device;
}

static void compose_pages(struct input *input, struct fuzz_request *request)
{
	uint32_t pages[16];
	uint32_t count = input_below(input, ARRAY_SIZE(pages));

	for (uint32_t i = 0; i < count; i++) {
		pages[i] = (uint32_t)input_mostly(input, FIRST_PAGE + input_below(input, 16));
		/* Giving up the rings themselves is left to the frame, which knows when it has. */
		if (pages[i] < FIRST_PAGE)
			pages[i] = FIRST_PAGE;
	}
	memcpy(request->bytes, pages, count * sizeof(*pages));
	request->readable = (uint32_t)(count * sizeof(*pages));
	if (input_one_in(input, 32))
		request->readable = (uint32_t)input_edge(input) | 1;
}

/* The later queues' numbers depend on the features, so any of them gets any kind of request. */
static void compose(struct fuzz *fuzz, uint32_t queue, struct fuzz_request *request)
{
	struct input *input = &fuzz->input;

	if (queue < 2) {
		compose_pages(input, request);
		return;
	}
	switch (input_below(input, 3)) {
	case 0:
		request->bytes[0] = (uint8_t)input_below(input, 4);
		request->readable = (uint32_t)input_mostly(input, sizeof(uint32_t));
		break;
	case 1:
		request->writable = (uint32_t)input_mostly(input, input_below(input, 8) * PAGE_BYTES);
		break;
	default:
		request->readable = input_below(input, 3 * sizeof(struct virtio_balloon_stat));
		input_fill(input, request->bytes, request->readable);
	}
}

static void act(struct fuzz *fuzz)
{
	struct virtio_device *device = fuzz->driver->device;
	struct vmm_balloon_status status;

	if (input_one_in(&fuzz->input, 2)) {
		config.amount_mib = input_below(&fuzz->input, 64);
		if (config.stats_polling_interval_s)
			config.stats_polling_interval_s = 1 + input_below(&fuzz->input, 4);
		balloon_configure(device, &config);
		balloon_status(device, &status);
		FUZZ_CHECK(status.target_pages == config.amount_mib * MIB / PAGE_BYTES);
	} else {
		balloon_hint(device, input_below(&fuzz->input, VMM_HINTING_STOP + 1));
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	return fuzz_device(&(struct fuzz_target){ .create = create, .compose = compose, .act = act }, data, size);
}
