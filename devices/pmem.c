#include "devices/pmem.h"

#include <linux/virtio_ids.h>
#include <linux/virtio_pmem.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux gives page structures to device memory in units of this size, and refuses a region that ends within one. */
#define PMEM_ALIGNMENT (2 * MIB)

#define PMEM_COUNTERS(X) X(queue_event_count) X(event_fails) X(rate_limiter_throttled_events)

struct pmem {
	struct virtio_device virtio;
	struct throttle throttle;
	struct {
		PMEM_COUNTERS(COUNTER_MEMBER)
	} counters;

	void *mapping;
	uint64_t mapping_size;
	uint64_t image_size;
	uint64_t saved_size; /* image_size, unless a snapshot says otherwise */
	bool read_only;
	int fd;
	bool lost_writes; /* the host has said so once, to a snapshot; the guest has yet to hear it */
	struct virtq_chain chain;
};

static struct pmem *pmem_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct pmem, virtio);
}

static void pmem_complete(struct pmem *pmem, bool success)
{
	struct virtio_pmem_resp response = { .ret = !success };

	counter_add(&pmem->counters.queue_event_count, 1);
	counter_add(&pmem->counters.event_fails, !success);
	if (iov_write(&pmem->chain.writable, &response, sizeof(response)))
		virtq_push(&pmem->virtio.queues[0], pmem->chain.head, sizeof(response));
}

static int pmem_sync(struct virtio_device *device)
{
	struct pmem *pmem = pmem_of(device);

	if (pmem->read_only || !fdatasync(pmem->fd))
		return 0;
	pmem->lost_writes = true;
	return -error_number();
}

/* It blocks the device's own thread. One flush covers the whole image, so there is no gain in running several. */
static void pmem_flush(struct pmem *pmem)
{
	int result = pmem_sync(&pmem->virtio);

	if (result < 0)
		virtio_warn(&pmem->virtio, "cannot flush the image: %s", error_text(-result));
	pmem_complete(pmem, !pmem->lost_writes);
	/* A driver that is giving up its queue will not read the answer. */
	if (!pmem->virtio.pending)
		pmem->lost_writes = false;
}

static void pmem_serve(struct virtio_device *device)
{
	struct pmem *pmem = pmem_of(device);
	struct virtq_chain *chain = &pmem->chain;

	for (uint32_t turn = 0; turn < VIRTIO_BUDGET; turn++) {
		struct virtio_pmem_req request;

		if (!virtq_pop(&device->queues[0], chain))
			return;
		if (!iov_read(&chain->readable, &request, sizeof(request)) ||
		    chain->writable.length < sizeof(struct virtio_pmem_resp)) {
			virtio_fail(device, "a request lacks its type or room for the response");
			return;
		}
		if (!throttle_allows(&pmem->throttle)) {
			counter_add(&pmem->counters.rate_limiter_throttled_events, 1);
			virtq_unpop(&device->queues[0], chain->head);
			return;
		}
		/* We cannot see how much is dirty, so a flush costs the whole image. */
		throttle_charge(&pmem->throttle, pmem->image_size);
		if (request.type == VIRTIO_PMEM_REQ_TYPE_FLUSH && !pmem->read_only) {
			pmem_flush(pmem);
			break; /* so that the driver need not wait for the next one too */
		}
		pmem_complete(pmem, request.type == VIRTIO_PMEM_REQ_TYPE_FLUSH);
	}
	virtio_schedule(device);
}

static void pmem_free(struct pmem *pmem)
{
	if (pmem->mapping)
		munmap(pmem->mapping, pmem->mapping_size);
	free(pmem);
}

static void pmem_destroy(struct virtio_device *device)
{
	struct pmem *pmem = pmem_of(device);

	loop_disarm(device->host.loop, &pmem->throttle.timer);
	virtio_destroy(device);
	pmem_free(pmem);
}

static const char *pmem_validate(const void *object)
{
	const struct pmem *pmem = object;

	return pmem->saved_size == pmem->image_size ? NULL : "the image's size has changed since the snapshot";
}

static const struct state_field state_fields[] = {
	{ STATE_BYTES("image_size", struct pmem, saved_size) },
	{ STATE_BOOL("lost_writes", struct pmem, lost_writes), STATE_OPTIONAL },
	{ 0 },
};
static const struct state_table pmem_state = { state_fields, pmem_validate };

static const struct virtio_ops pmem_ops = {
	.id = VIRTIO_ID_PMEM,
	.state = &pmem_state,
	.serve = pmem_serve,
	.sync = pmem_sync,
	.destroy = pmem_destroy,
};

/* The image, and then anonymous memory up to the alignment. */
static int pmem_map(struct pmem *pmem, const char *path, int fd, struct vmm_error *error)
{
	int protection = pmem->read_only ? PROT_READ : PROT_READ | PROT_WRITE;
	int result = fd_size(fd, &pmem->image_size);
	void *mapping;

	if (result < 0)
		return error_set(error, -result, "cannot find the size of \"%s\": %s", path, error_text(-result));
	if (!pmem->image_size)
		return error_set(error, EINVAL, "\"%s\" is empty, and persistent memory cannot be", path);
	pmem->saved_size = pmem->image_size;
	pmem->mapping_size = align_up(pmem->image_size, PMEM_ALIGNMENT);

	mapping = mmap(NULL, pmem->mapping_size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (mapping == MAP_FAILED)
		return error_errno(error, "cannot map \"%s\"", path);
	pmem->mapping = mapping;
	if (mmap(mapping, pmem->image_size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED ||
	    madvise(mapping, pmem->mapping_size, MADV_DONTFORK) < 0)
		return error_errno(error, "cannot map \"%s\"", path);
	return 0;
}

int pmem_create(const struct virtio_host *host, const struct vmm_pmem *config, int fd, struct virtio_device **device,
		struct vmm_error *error)
{
	static const char *const names[] = { PMEM_COUNTERS(COUNTER_NAME) NULL };
	struct pmem *pmem = calloc(1, sizeof(*pmem));
	struct virtio_pmem_config space;
	int result;

	if (!pmem)
		return error_no_memory(error);
	pmem->read_only = config->read_only;
	pmem->fd = fd;
	pmem->virtio = (struct virtio_device){
		.ops = &pmem_ops,
		.queue_count = 1,
		.blocks = !config->read_only,
		.counters = { "pmem", names, &pmem->counters },
	};
	snprintf(pmem->virtio.name, sizeof(pmem->virtio.name), "pmem %s", config->id);

	result = pmem_map(pmem, config->path_on_host, fd, error);
	if (!result)
		result = virtio_init(&pmem->virtio, host, error);
	if (result < 0) {
		pmem_free(pmem);
		return result;
	}

	space.start = memory_add_region(host->memory, pmem->mapping, pmem->mapping_size, pmem->read_only)->start.value;
	space.size = pmem->mapping_size;
	virtio_config_write(&pmem->virtio, 0, &space, sizeof(space));
	throttle_init(&pmem->throttle, pmem->virtio.host.loop, &config->rate_limiter, &pmem->virtio.serve_task);
	*device = &pmem->virtio;
	return 0;
}

struct throttle *pmem_throttle(struct virtio_device *device)
{
	return &pmem_of(device)->throttle;
}
