#include <inttypes.h>
#include <linux/virtio_ids.h>
#include <stdio.h>

#include "base/sparse.h"
#include "devices/block/internal.h"

/* A chain is in flight once at most, so there is always a request to take the next one into. */
#define POOL_BYTES ((VIRTQ_MAX_SIZE + 1) * sizeof(struct block_request))

#define MAX_BLOCK_BYTES (64 * KIB) /* the most that Linux takes */

static const char *const counter_names[] = { BLOCK_COUNTERS(COUNTER_NAME) NULL };

void block_note_failure(struct block *block, int result)
{
	const struct vmm_options *options = block->virtio.host.options;

	if (options && options->drive_failed)
		options->drive_failed(options->context, block->id, -result);
}

static int sync_image(struct block *block, bool write_back)
{
	int result = disk_sync(&block->disk, write_back);

	if (result < 0)
		block_note_failure(block, result);
	return result;
}

/* An ephemeral image is copied into a snapshot from the host's cache, so it only has to be whole. */
static int block_sync(struct virtio_device *device)
{
	struct block *block = block_of(device);

	return block->read_only ? 0 : sync_image(block, !block->ephemeral);
}

static void block_drain(struct virtio_device *device)
{
	disk_drain(&block_of(device)->disk);
}

void block_announce_size(struct virtio_device *device)
{
	const uint64_t *sectors = &block_of(device)->sectors;

	virtio_config_write(device, offsetof(struct virtio_blk_config, capacity), sectors, sizeof(*sectors));
}

struct change {
	struct block *block;
	uint64_t sectors;
	bool done;
};

static void begin_change(void *argument)
{
	struct block *block = argument;

	block->changing = true;
	block->idle = !block->virtio.in_flight;
}

static void end_change(void *argument)
{
	const struct change *change = argument;
	struct block *block = change->block;

	block->changing = false;
	virtio_schedule(&block->virtio);
	if (!change->done)
		return;
	block->sectors = change->sectors;
	counter_add(&block->counters.update_count, 1);
	block_announce_size(&block->virtio);
}

int block_change(struct virtio_device *device, const struct block_backing *backing, struct vmm_error *error)
{
	struct block *block = block_of(device);
	struct change change = { .block = block, .sectors = backing->size / SECTOR_BYTES };
	int result;

	loop_call(device->host.loop, begin_change, block);
	while (!block->idle)
		futex_wait(&block->idle, 0, 0);

	/* The guest's next flush goes to the new image, and stands for what it wrote to the old one too. */
	result = block_offers(block, VIRTIO_BLK_F_FLUSH) ? block_sync(device) : 0;
	if (result < 0)
		log_error(device->host.log, "%s: cannot flush its former image: %s", device->name, error_text(-result));

	result = disk_change(&block->disk, (struct disk_image){ backing->fd, backing->direct_fd }, error);
	change.done = !result;
	loop_call(device->host.loop, end_change, &change);
	return result;
}

struct throttle *block_throttle(struct virtio_device *device)
{
	return &block_of(device)->throttle;
}

void block_watch_writes(struct virtio_device *device, uint64_t *chunks, uint32_t chunk_bytes)
{
	block_of(device)->written_chunks = chunks;
	block_of(device)->chunk_bytes = chunk_bytes;
}

int block_check_writes(struct virtio_device *device)
{
	return sync_image(block_of(device), false);
}

static void block_free(struct block *block)
{
	disk_destroy(&block->disk);
	sparse_unmap(block->requests, POOL_BYTES);
	free(block);
}

static void block_destroy(struct virtio_device *device)
{
	virtio_destroy(device);
	block_free(block_of(device));
}

static const struct state_field state_fields[] = {
	{ STATE_BOOL("lost_writes", struct block, disk.flusher.lost), STATE_OPTIONAL },
	{ 0 },
};
static const struct state_table block_state = { state_fields, NULL };

static const struct virtio_ops block_ops = {
	.id = VIRTIO_ID_BLOCK,
	.state = &block_state,
	.state_is_optional = true,
	.polled = true,
	.serve = block_serve,
	.drain = block_drain,
	.sync = block_sync,
	.destroy = block_destroy,
};

int block_check_config(const struct vmm_drive *config, struct vmm_error *error)
{
	const struct vmm_topology *topology = &config->topology;
	uint64_t size = config->blk_size;

	if (size && (size < SECTOR_BYTES || size > MAX_BLOCK_BYTES || (size & (size - 1))))
		return error_field(error, "blk_size", EINVAL, "%" PRIu64 " is not a power of two from 512 to 65536",
				   size);
	if (topology->physical_block_exp > UINT8_MAX || topology->alignment_offset > UINT8_MAX ||
	    topology->min_io_size > UINT16_MAX)
		return error_field(error, "topology", EINVAL,
				   "physical_block_exp and alignment_offset are at most 255, and min_io_size 65535");
	if ((uint32_t)config->discard > VMM_DISCARD_OFF)
		return error_field(error, "discard", EINVAL, "unknown value");
	return 0;
}

static uint64_t features_for(const struct vmm_drive *config)
{
	const struct vmm_topology *topology = &config->topology;
	uint64_t features = BIT(VIRTIO_BLK_F_SEG_MAX);

	if (config->blk_size)
		features |= BIT(VIRTIO_BLK_F_BLK_SIZE);
	if (topology->physical_block_exp || topology->alignment_offset || topology->min_io_size ||
	    topology->opt_io_size)
		features |= BIT(VIRTIO_BLK_F_TOPOLOGY);
	if (config->cache_type == VMM_CACHE_WRITEBACK)
		features |= BIT(VIRTIO_BLK_F_FLUSH);
	if (config->is_read_only)
		return features | BIT(VIRTIO_BLK_F_RO);
	if (config->discard != VMM_DISCARD_OFF)
		features |= BIT(VIRTIO_BLK_F_DISCARD);
	return features | BIT(VIRTIO_BLK_F_WRITE_ZEROES);
}

static void describe(struct block *block, const struct vmm_drive *config)
{
	const struct virtio_blk_config space = {
		.capacity = block->sectors,
		.seg_max = VIRTQ_MAX_SIZE - 2, /* the header and the status take the others */
		.blk_size = (uint32_t)config->blk_size,
		.physical_block_exp = (uint8_t)config->topology.physical_block_exp,
		.alignment_offset = (uint8_t)config->topology.alignment_offset,
		.min_io_size = (uint16_t)config->topology.min_io_size,
		.opt_io_size = config->topology.opt_io_size,
		.max_discard_sectors = MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment = (uint32_t)(max_u64(PAGE_BYTES, config->blk_size) / SECTOR_BYTES),
		.max_write_zeroes_sectors = MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = config->discard != VMM_DISCARD_OFF,
	};

	virtio_config_write(&block->virtio, 0, &space, min_u64(sizeof(space), VIRTIO_MAX_CONFIG));
}

static struct block *block_new(const struct vmm_drive *config, const struct block_backing *backing)
{
	struct block *block = calloc(1, sizeof(*block));

	if (block)
		block->requests = sparse_map(POOL_BYTES);
	if (!block || !block->requests) {
		free(block);
		return NULL;
	}
	disk_init(&block->disk, (struct disk_image){ backing->fd, backing->direct_fd },
		  config->io_engine == VMM_IO_ASYNC);
	block->virtio.ops = &block_ops;
	block->virtio.blocks = !config->is_read_only || !block->disk.has_ring;
	block->disk.may_block = block->virtio.blocks;
	block->virtio.offered = features_for(config);
	block->virtio.queue_count = 1;
	block->virtio.counters = (struct counters){ "block", counter_names, &block->counters };
	snprintf(block->virtio.name, sizeof(block->virtio.name), "drive %s", config->drive_id);
	snprintf(block->id, sizeof(block->id), "%s", config->drive_id);
	block->sectors = backing->size / SECTOR_BYTES;
	block->read_only = config->is_read_only;
	block->ephemeral = config->ephemeral;
	return block;
}

int block_create(const struct virtio_host *host, const struct vmm_drive *config, const struct block_backing *backing,
		 struct virtio_device **device, enum vmm_io_engine *engine, struct vmm_error *error)
{
	struct block *block = block_new(config, backing);
	int result;

	if (!block)
		return error_no_memory(error);
	result = virtio_init(&block->virtio, host, error);
	if (result < 0) {
		block_free(block);
		return result;
	}
	result = disk_attach(&block->disk, block->virtio.host.loop, error);
	if (result < 0) {
		block_destroy(&block->virtio);
		return result;
	}
	throttle_init(&block->throttle, block->virtio.host.loop, &config->rate_limiter, &block->virtio.serve_task);
	if (!host->polling && !threads_run_in_parallel())
		gather_init(&block->gather, &block->virtio.queues[0]);
	describe(block, config);
	*device = &block->virtio;
	*engine = block->disk.has_ring ? VMM_IO_ASYNC : VMM_IO_SYNC;
	return 0;
}
