#include <linux/virtio_blk.h>

#include "devices/block.h"
#include "tests/fuzz/support/device.h"

#define SECTOR_BYTES 512
#define SECTORS 256

enum { READ_ONLY = 1, UNSAFE = 2, NO_RING = 4, DIRECT = 8 };

static struct block_backing backing = { .fd = -1, .size = SECTORS * SECTOR_BYTES };

static struct virtio_device *create(struct fuzz *fuzz)
{
	const struct vmm_drive config = {
		.drive_id = "a",
		.is_read_only = fuzz->variant & READ_ONLY,
		.cache_type = fuzz->variant & UNSAFE ? VMM_CACHE_UNSAFE : VMM_CACHE_WRITEBACK,
		.io_engine = fuzz->variant & NO_RING ? VMM_IO_SYNC : VMM_IO_ASYNC,
	};
	struct virtio_device *device;
	enum vmm_io_engine engine;

	if (backing.fd < 0)
		backing.fd = fuzz_image(backing.size);
	backing.direct_fd = fuzz->variant & DIRECT ? backing.fd : -1;
	FUZZ_CHECK(block_create(&fuzz->driver->host, &config, &backing, &device, &engine, NULL) == 0);
	return device;
}

static void compose(struct fuzz *fuzz, UNUSED uint32_t queue, struct fuzz_request *request)
{
	static const uint32_t types[] = { VIRTIO_BLK_T_IN,     VIRTIO_BLK_T_OUT,     VIRTIO_BLK_T_FLUSH,
					  VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES };
	struct input *input = &fuzz->input;
	uint32_t type = types[input_below(input, ARRAY_SIZE(types))];
	uint32_t readable = 0, writable = 0;
	struct {
		struct virtio_blk_outhdr header;
		struct virtio_blk_discard_write_zeroes range;
	} start = { 0 };

	start.header.type = (uint32_t)input_mostly(input, type);
	start.header.sector = start.range.sector = input_mostly(input, input_below(input, SECTORS));
	start.range.num_sectors = (uint32_t)input_mostly(input, input_below(input, 32));
	start.range.flags = (uint32_t)input_mostly(input, input_below(input, 2));
	memcpy(request->bytes, &start, sizeof(start));

	if (type == VIRTIO_BLK_T_IN)
		writable = start.range.num_sectors * SECTOR_BYTES;
	else if (type == VIRTIO_BLK_T_OUT)
		readable = start.range.num_sectors * SECTOR_BYTES;
	else if (type == VIRTIO_BLK_T_GET_ID)
		writable = VIRTIO_BLK_ID_BYTES;
	else if (type != VIRTIO_BLK_T_FLUSH)
		readable = sizeof(start.range);
	request->readable = (uint32_t)input_mostly(input, sizeof(start.header) + readable);
	request->writable = (uint32_t)input_mostly(input, writable + UINT64_C(1));
}

static void act(struct fuzz *fuzz)
{
	struct virtio_device *device = fuzz->driver->device;
	struct vmm_rate_limiter limiter = fuzz_rate_limiter(&fuzz->input);

	throttle_configure(block_throttle(device), &limiter);
	if (input_one_in(&fuzz->input, 8)) {
		/* There is no IO thread to finish the old image's requests meanwhile. */
		driver_drain(fuzz->driver);
		FUZZ_CHECK(block_change(device, &backing, NULL) == 0);
	}
}

/* No request may reach past the end of the image. */
static void finish(UNUSED struct fuzz *fuzz)
{
	uint64_t size;

	FUZZ_CHECK(fd_size(backing.fd, &size) == 0 && size == backing.size);
	fd_close(&backing.fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { create, compose, .act = act, .finish = finish };

	return fuzz_device(&target, data, size);
}
