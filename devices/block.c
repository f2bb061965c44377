/*
 * Requests go to the disk engine as they come and complete in any order. That is enough for a flush, which only has
 * to cover the writes that the driver has already seen complete (5.2.6.2).
 */
#include "devices/block.h"

#include <linux/virtio_blk.h>
#include <linux/virtio_ids.h>
#include <stdio.h>
#include <string.h>

#include "base/sparse.h"

#define SECTOR_BYTES 512
#define MAX_RANGE_SECTORS (GIB / SECTOR_BYTES) /* of one discard or write-zeroes */
#define TURN_BYTES (4 * MIB)                   /* copied in one turn, if all of it is cached */
#define FLIGHT_BYTES (256 * MIB)               /* no request starts beyond this, which bounds the wait for a pause */

/* With a processor of its own, a guest refills one short batch while we work on the next. */
#define POLLED_BUDGET 16

/* A chain is in flight once at most, so there is always a request to take the next one into. */
#define POOL_BYTES ((VIRTQ_MAX_SIZE + 1) * sizeof(struct block_request))

#define BLOCK_COUNTERS(X)                                                                                              \
	X(read_bytes)                                                                                                  \
	X(read_count)                                                                                                  \
	X(write_bytes)                                                                                                 \
	X(write_count)                                                                                                 \
	X(flush_count)                                                                                                 \
	X(discard_count)                                                                                               \
	X(write_zeroes_count)                                                                                          \
	X(invalid_reqs_count)                                                                                          \
	X(execute_fails)                                                                                               \
	X(update_count)                                                                                                \
	X(rate_limiter_throttled_events)

static const char *const counter_names[] = { BLOCK_COUNTERS(COUNTER_NAME) NULL };

struct block_image {
	struct disk_file file;
	struct disk_file direct_file;
	bool direct;
	uint64_t sectors;
	_Atomic uint32_t in_flight;
};

struct block_request {
	struct disk_request disk;
	struct block *block;
	struct block_image *image;
	struct block_request *next_free;
	uint32_t type;
	uint32_t bytes; /* that it reads, writes, discards or zeroes */
	bool may_retry; /* to zero a range the other way */
	struct iovec status_segment;
	struct iov status;
	struct virtq_chain chain;
};

struct block {
	struct virtio_device virtio;
	struct block_image images[2];
	struct block_image *image; /* the one for new requests */
	enum vmm_io_engine engine;
	bool read_only;
	char id[VIRTIO_BLK_ID_BYTES];
	struct throttle throttle;
	uint64_t bytes_in_flight;
	struct {
		BLOCK_COUNTERS(COUNTER_MEMBER)
	} counters;

	/* The pool's pages are touched only as deep as the queue has ever been. */
	struct block_request *requests;
	struct block_request *free_requests;
	uint32_t requests_touched;
};

static struct block *block_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct block, virtio);
}

static struct block_request *request_take(struct block *block)
{
	struct block_request *request = block->free_requests;

	if (!request)
		return &block->requests[block->requests_touched++];
	block->free_requests = request->next_free;
	return request;
}

static void request_free(struct block *block, struct block_request *request)
{
	request->next_free = block->free_requests;
	block->free_requests = request;
}

static void complete(struct block *block, struct block_request *request, uint8_t status)
{
	bool has_data =
		status == VIRTIO_BLK_S_OK && (request->type == VIRTIO_BLK_T_IN || request->type == VIRTIO_BLK_T_GET_ID);
	uint32_t written = (has_data ? request->bytes : 0) + iov_write(&request->status, &status, sizeof(status));

	virtq_push(&block->virtio.queues[0], request->chain.head, written);
	request_free(block, request);
}

static void count_success(struct block *block, const struct block_request *request)
{
	switch (request->type) {
	case VIRTIO_BLK_T_IN:
		counter_add(&block->counters.read_count, 1);
		counter_add(&block->counters.read_bytes, request->bytes);
		break;
	case VIRTIO_BLK_T_OUT:
		counter_add(&block->counters.write_count, 1);
		counter_add(&block->counters.write_bytes, request->bytes);
		break;
	case VIRTIO_BLK_T_FLUSH:
		counter_add(&block->counters.flush_count, 1);
		break;
	case VIRTIO_BLK_T_DISCARD:
		counter_add(&block->counters.discard_count, 1);
		break;
	default:
		counter_add(&block->counters.write_zeroes_count, 1);
	}
}

/* O_DIRECT refuses buffers that are not aligned, and most filesystems have only one way of zeroing a range. */
static bool change_method(struct block_request *request, int result)
{
	struct disk_request *disk = &request->disk;

	if (result == -EINVAL && disk->file == &request->image->direct_file) {
		disk->file = &request->image->file;
		return true;
	}
	if (result == -EOPNOTSUPP && request->may_retry) {
		disk->operation = disk->operation == DISK_PUNCH_HOLE ? DISK_ZERO_RANGE : DISK_PUNCH_HOLE;
		request->may_retry = false;
		return true;
	}
	return false;
}

static void on_done(struct disk_request *disk, int result)
{
	struct block_request *request = CONTAINER_OF(disk, struct block_request, disk);
	struct block *block = request->block;
	struct block_image *image = request->image;

	if (change_method(request, result)) {
		disk_io_submit(block->virtio.host.disk_io, disk);
		return;
	}
	if (block->bytes_in_flight >= FLIGHT_BYTES)
		virtio_schedule(&block->virtio);
	block->bytes_in_flight -= request->bytes;
	if (result == -EOPNOTSUPP && request->type == VIRTIO_BLK_T_DISCARD) /* it is only a hint (5.2.6.2) */
		result = 0;
	if (result < 0) {
		counter_add(&block->counters.execute_fails, 1);
		virtio_warn(&block->virtio, "a request failed on the host: %s", error_text(-result));
		complete(block, request, result == -EOPNOTSUPP ? VIRTIO_BLK_S_UNSUPP : VIRTIO_BLK_S_IOERR);
	} else {
		count_success(block, request);
		complete(block, request, VIRTIO_BLK_S_OK);
	}
	virtio_io_end(&block->virtio);
	if (!--image->in_flight && image != block->image)
		futex_wake(&image->in_flight);
}

/* The prepare functions fill in request->disk and return VIRTIO_BLK_S_OK, or return why they cannot. */

static uint8_t prepare_transfer(struct block *block, struct block_request *request, uint64_t sector)
{
	bool is_read = request->type == VIRTIO_BLK_T_IN;
	struct iov data = is_read ? request->chain.writable : request->chain.readable;

	if (data.length % SECTOR_BYTES || !range_fits(sector, data.length / SECTOR_BYTES, block->image->sectors))
		return VIRTIO_BLK_S_IOERR;
	if (!is_read && block->read_only)
		return VIRTIO_BLK_S_IOERR;
	request->bytes = (uint32_t)data.length;
	request->disk.operation = is_read ? DISK_READ : DISK_WRITE;
	request->disk.offset = sector * SECTOR_BYTES;
	request->disk.data = data;
	if (block->image->direct)
		request->disk.file = &block->image->direct_file;
	return VIRTIO_BLK_S_OK;
}

static uint8_t prepare_range(struct block *block, struct block_request *request)
{
	bool zeroes = request->type == VIRTIO_BLK_T_WRITE_ZEROES;
	uint32_t allowed_flags = zeroes ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;
	struct virtio_blk_discard_write_zeroes range;

	if (block->read_only || !iov_read(&request->chain.readable, &range, sizeof(range)))
		return VIRTIO_BLK_S_IOERR;
	if (request->chain.readable.length || (range.flags & ~allowed_flags))
		return VIRTIO_BLK_S_UNSUPP;
	if (range.num_sectors > MAX_RANGE_SECTORS ||
	    !range_fits(range.sector, range.num_sectors, block->image->sectors))
		return VIRTIO_BLK_S_IOERR;
	request->may_retry = zeroes;
	request->disk.operation = zeroes && !range.flags ? DISK_ZERO_RANGE : DISK_PUNCH_HOLE;
	request->disk.offset = range.sector * SECTOR_BYTES;
	request->bytes = range.num_sectors * SECTOR_BYTES;
	request->disk.length = request->bytes;
	return VIRTIO_BLK_S_OK;
}

static uint8_t prepare(struct block *block, struct block_request *request, uint64_t sector)
{
	request->disk = (struct disk_request){ .operation = DISK_FLUSH, .file = &block->image->file, .done = on_done };
	switch (request->type) {
	case VIRTIO_BLK_T_IN:
	case VIRTIO_BLK_T_OUT:
		return prepare_transfer(block, request, sector);
	case VIRTIO_BLK_T_DISCARD:
	case VIRTIO_BLK_T_WRITE_ZEROES:
		return prepare_range(block, request);
	case VIRTIO_BLK_T_FLUSH:
		return VIRTIO_BLK_S_OK;
	case VIRTIO_BLK_T_GET_ID:
		request->bytes = sizeof(block->id);
		return iov_write(&request->chain.writable, block->id, sizeof(block->id)) ? VIRTIO_BLK_S_OK
											 : VIRTIO_BLK_S_IOERR;
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

static bool needs_disk(const struct block_request *request)
{
	return request->type == VIRTIO_BLK_T_FLUSH || request->disk.data.length || request->disk.length;
}

static void start_request(struct block *block, struct block_request *request)
{
	struct virtio_blk_outhdr header = { 0 };
	uint8_t status = VIRTIO_BLK_S_IOERR;

	if (!request->chain.writable.length) {
		virtio_fail(&block->virtio, "a request has no room for its status");
		request_free(block, request);
		return;
	}
	request->status = iov_split_last(&request->chain.writable, &request->status_segment);
	request->bytes = 0;
	request->may_retry = false;
	if (iov_read(&request->chain.readable, &header, sizeof(header))) {
		request->type = header.type;
		status = prepare(block, request, header.sector);
	}
	throttle_charge(&block->throttle, request->type == VIRTIO_BLK_T_DISCARD ? 0 : request->bytes);

	if (status != VIRTIO_BLK_S_OK)
		counter_add(&block->counters.invalid_reqs_count, 1);
	if (status != VIRTIO_BLK_S_OK || !needs_disk(request)) {
		complete(block, request, status);
		return;
	}
	request->block = block;
	request->image = block->image;
	block->image->in_flight++;
	block->bytes_in_flight += request->bytes;
	virtio_io_begin(&block->virtio);
	disk_io_submit(block->virtio.host.disk_io, &request->disk);
}

/* Returns false when there is nothing to do until the driver, the limiter or a completion says so. */
static bool start_next(struct block *block)
{
	struct virtq *queue = &block->virtio.queues[0];
	struct block_request *request = request_take(block);

	if (block->bytes_in_flight < FLIGHT_BYTES && virtq_pop(queue, &request->chain)) {
		if (throttle_allows(&block->throttle)) {
			start_request(block, request);
			return true;
		}
		counter_add(&block->counters.rate_limiter_throttled_events, 1);
		virtq_unpop(queue, request->chain.head);
	}
	request_free(block, request);
	return false;
}

static void block_serve(struct virtio_device *device)
{
	struct block *block = block_of(device);
	uint64_t enough = block->bytes_in_flight + TURN_BYTES;
	uint32_t budget = device->host.polling ? POLLED_BUDGET : VIRTIO_BUDGET;

	for (uint32_t count = 1; start_next(block); count++) {
		if (count == budget || block->bytes_in_flight >= enough) {
			virtio_schedule(device);
			break;
		}
	}
	disk_io_flush(device->host.disk_io);
}

static int image_add(struct block *block, struct block_image *image, const struct block_backing *backing,
		     struct vmm_error *error)
{
	struct disk_io *io = block->virtio.host.disk_io;
	int result = disk_io_add(io, backing->fd, block->engine, &image->file, error);

	if (result < 0)
		return result;
	block->engine = image->file.engine;
	image->sectors = backing->size / SECTOR_BYTES;
	image->direct = backing->direct_fd >= 0;
	if (image->direct)
		result = disk_io_add(io, backing->direct_fd, block->engine, &image->direct_file, error);
	if (result < 0)
		disk_io_remove(io, &image->file);
	return result;
}

void block_announce_size(struct virtio_device *device)
{
	const uint64_t *sectors = &block_of(device)->image->sectors;

	virtio_config_write(device, offsetof(struct virtio_blk_config, capacity), sectors, sizeof(*sectors));
}

static struct block_image *other_image(struct block *block)
{
	return &block->images[block->image == block->images];
}

static void switch_image(void *argument)
{
	struct block *block = argument;

	block->image = other_image(block);
	counter_add(&block->counters.update_count, 1);
	block_announce_size(&block->virtio);
}

int block_change(struct virtio_device *device, const struct block_backing *backing, struct vmm_error *error)
{
	struct block *block = block_of(device);
	struct block_image *old = block->image;
	uint32_t in_flight;
	int result = image_add(block, other_image(block), backing, error);

	if (result < 0)
		return result;
	loop_call(device->host.loop, switch_image, block);
	while ((in_flight = old->in_flight))
		futex_wait(&old->in_flight, in_flight, 0);
	disk_io_remove(device->host.disk_io, &old->file);
	if (old->direct)
		disk_io_remove(device->host.disk_io, &old->direct_file);
	return 0;
}

struct throttle *block_throttle(struct virtio_device *device)
{
	return &block_of(device)->throttle;
}

static void block_destroy(struct virtio_device *device)
{
	virtio_destroy(device);
	sparse_unmap(block_of(device)->requests, POOL_BYTES);
	free(block_of(device));
}

static const struct virtio_ops block_ops = {
	.id = VIRTIO_ID_BLOCK,
	.polled = true,
	.serve = block_serve,
	.destroy = block_destroy,
};

static uint64_t features_for(const struct vmm_drive *config)
{
	uint64_t features = BIT(VIRTIO_BLK_F_SEG_MAX);

	if (config->cache_type == VMM_CACHE_WRITEBACK)
		features |= BIT(VIRTIO_BLK_F_FLUSH);
	if (config->is_read_only)
		return features | BIT(VIRTIO_BLK_F_RO);
	return features | BIT(VIRTIO_BLK_F_DISCARD) | BIT(VIRTIO_BLK_F_WRITE_ZEROES);
}

static void describe(struct block *block)
{
	const struct virtio_blk_config space = {
		.capacity = block->image->sectors,
		.seg_max = VIRTQ_MAX_SIZE - 2, /* the header and the status take the others */
		.max_discard_sectors = MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment = PAGE_BYTES / SECTOR_BYTES,
		.max_write_zeroes_sectors = MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = 1,
	};

	virtio_config_write(&block->virtio, 0, &space, min_u64(sizeof(space), VIRTIO_MAX_CONFIG));
}

int block_create(const struct virtio_host *host, const struct vmm_drive *config, const struct block_backing *backing,
		 struct virtio_device **device, enum vmm_io_engine *engine, struct vmm_error *error)
{
	struct block *block = calloc(1, sizeof(*block));
	int result;

	if (!block)
		return error_no_memory(error);
	block->virtio.ops = &block_ops;
	block->virtio.offered = features_for(config);
	block->virtio.queue_count = 1;
	block->virtio.counters = (struct counters){ "block", counter_names, &block->counters };
	snprintf(block->virtio.name, sizeof(block->virtio.name), "drive %s", config->drive_id);
	memcpy(block->id, config->drive_id, strnlen(config->drive_id, sizeof(block->id)));
	block->image = block->images;
	block->engine = config->io_engine;
	block->read_only = config->is_read_only;
	throttle_init(&block->throttle, host->loop, &config->rate_limiter, &block->virtio.serve_task);

	result = virtio_init(&block->virtio, host, error);
	if (result < 0) {
		free(block);
		return result;
	}
	block->requests = sparse_map(POOL_BYTES);
	result = block->requests ? image_add(block, block->image, backing, error) : error_no_memory(error);
	if (result < 0) {
		block_destroy(&block->virtio);
		return result;
	}
	describe(block);
	*device = &block->virtio;
	*engine = block->engine;
	return 0;
}
