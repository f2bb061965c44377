#include "devices/entropy.h"

#include <linux/virtio_ids.h>
#include <sys/random.h>

#define ENTROPY_COUNTERS(X) X(entropy_event_count) X(entropy_bytes) X(host_rng_fails) X(entropy_rate_limiter_throttled)

struct entropy {
	struct virtio_device virtio;
	struct throttle throttle;
	struct {
		ENTROPY_COUNTERS(COUNTER_MEMBER)
	} counters;
};

static struct entropy *entropy_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct entropy, virtio);
}

/* Returns the number of bytes written, which falls short only if the host has no randomness yet. */
static uint32_t entropy_fill(struct entropy *entropy, struct iov *buffer)
{
	uint32_t written = 0;

	while (buffer->length) {
		ssize_t length = getrandom(buffer->segments->iov_base, buffer->segments->iov_len, GRND_NONBLOCK);

		if (length <= 0) {
			counter_add(&entropy->counters.host_rng_fails, 1);
			virtio_warn(&entropy->virtio, "getrandom failed: %s", error_text(error_number()));
			break;
		}
		iov_skip(buffer, (size_t)length);
		written += (uint32_t)length;
	}
	return written;
}

static void entropy_serve(struct virtio_device *device)
{
	struct entropy *entropy = entropy_of(device);
	struct virtq *queue = &device->queues[0];
	struct virtq_chain chain;
	uint64_t total = 0;

	for (uint32_t turn = 0; turn < VIRTIO_BUDGET && total < ENTROPY_MAX_REQUEST; turn++) {
		uint32_t written;

		if (!virtq_pop(queue, &chain))
			return;
		if (chain.readable.length || !chain.writable.length || chain.writable.length > ENTROPY_MAX_REQUEST) {
			virtio_fail(device, "a request has %zu bytes to read and %zu to write", chain.readable.length,
				    chain.writable.length);
			return;
		}
		if (!throttle_allows(&entropy->throttle)) {
			counter_add(&entropy->counters.entropy_rate_limiter_throttled, 1);
			virtq_unpop(queue, chain.head);
			return;
		}
		written = entropy_fill(entropy, &chain.writable);
		virtq_push(queue, chain.head, written);
		throttle_charge(&entropy->throttle, written);
		counter_add(&entropy->counters.entropy_event_count, 1);
		counter_add(&entropy->counters.entropy_bytes, written);
		total += written;
	}
	virtio_schedule(device);
}

static void entropy_destroy(struct virtio_device *device)
{
	struct entropy *entropy = entropy_of(device);

	loop_disarm(device->host.loop, &entropy->throttle.timer);
	virtio_destroy(device);
	free(entropy);
}

static const struct virtio_ops entropy_ops = {
	.id = VIRTIO_ID_RNG,
	.serve = entropy_serve,
	.destroy = entropy_destroy,
};

int entropy_create(const struct virtio_host *host, const struct vmm_entropy *config, struct virtio_device **device,
		   struct vmm_error *error)
{
	static const char *const names[] = { ENTROPY_COUNTERS(COUNTER_NAME) NULL };
	struct entropy *entropy = calloc(1, sizeof(*entropy));
	int result;

	if (!entropy)
		return error_no_memory(error);
	entropy->virtio = (struct virtio_device){
		.ops = &entropy_ops,
		.name = "entropy",
		.queue_count = 1,
		.counters = { "entropy", names, &entropy->counters },
	};
	result = virtio_init(&entropy->virtio, host, error);
	if (result < 0) {
		free(entropy);
		return result;
	}
	throttle_init(&entropy->throttle, host->loop, &config->rate_limiter, &entropy->virtio.serve_task);
	*device = &entropy->virtio;
	return 0;
}

struct throttle *entropy_throttle(struct virtio_device *device)
{
	return &entropy_of(device)->throttle;
}
