/*
 * The guest gives memory back in three ways: page numbers on the inflate queue, when the host asks for a size; free
 * blocks on the hinting queue, when the host asks for a run; and free blocks on the reporting queue, whenever it likes.
 * All end in memory_discard. Taking memory again needs nothing from us, since a discarded page faults back in as zeros.
 *
 * Discarding is slow, so each queue gets one chain a turn.
 */
#include "devices/balloon.h"

#include <linux/virtio_balloon.h>
#include <string.h>

#include "base/clock.h"

/* Of one chain of free blocks we discard this much, twice what Linux sends. The rest is only advice. */
#define BALLOON_MAX_DISCARD (256 * MIB)
#define BALLOON_MAX_STATS 32
#define BALLOON_NO_COMMAND UINT32_MAX

#define BALLOON_COUNTERS(X)                                                                                            \
	X(inflate_count)                                                                                               \
	X(deflate_count)                                                                                               \
	X(event_fails)                                                                                                 \
	X(stats_updates_count)                                                                                         \
	X(free_page_hint_count)                                                                                        \
	X(free_page_hint_freed)                                                                                        \
	X(free_page_hint_fails)                                                                                        \
	X(free_page_report_count)                                                                                      \
	X(free_page_report_freed)                                                                                      \
	X(free_page_report_fails)

struct balloon {
	struct virtio_device virtio;
	struct {
		BALLOON_COUNTERS(COUNTER_MEMBER)
	} counters;

	struct loop_timer stats_timer;
	uint64_t stats_interval;
	bool stats_read; /* the buffer at the front of the ring has been read */
	bool stats_due;
	uint64_t stats_present;
	uint64_t stats[BALLOON_MAX_STATS];

	uint32_t last_run;
	uint32_t guest_command;
	bool hold; /* do not end the run when the guest has finished */
};

static struct balloon *balloon_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct balloon, virtio);
}

#define CONFIG(member) offsetof(struct virtio_balloon_config, member)
#define CONFIG_BYTES(member) ((BIT(sizeof(uint32_t)) - 1) << CONFIG(member))

static uint32_t config_get(struct balloon *balloon, size_t offset)
{
	uint32_t value;

	virtio_config_read(&balloon->virtio, offset, &value, sizeof(value));
	return value;
}

static void config_set(struct balloon *balloon, size_t offset, uint32_t value)
{
	virtio_config_write(&balloon->virtio, offset, &value, sizeof(value));
}

static bool balloon_discard(struct balloon *balloon, struct gpa address, uint64_t length)
{
	int result = memory_discard(balloon->virtio.host.memory, address, length);

	if (result == -EFAULT)
		virtio_fail(&balloon->virtio, "the driver gave up pages that are not RAM");
	else if (result < 0)
		virtio_warn(&balloon->virtio, "cannot free the guest's pages: %s", error_text(-result));
	return result == 0;
}

/* Neighbours in the list are mostly neighbours in memory, in either direction, and go in one call. */
static void balloon_inflate(struct balloon *balloon, struct virtq_chain *chain)
{
	uint32_t pages[BALLOON_MAX_PAGES];
	size_t length = chain->readable.length;
	size_t count = length / sizeof(pages[0]);

	if (length > sizeof(pages) || length % sizeof(pages[0]) || !iov_read(&chain->readable, pages, length)) {
		virtio_fail(&balloon->virtio, "a list of pages has %zu bytes", length);
		return;
	}
	counter_add(&balloon->counters.inflate_count, 1);
	for (size_t i = 0; i < count;) {
		uint64_t first = pages[i];
		uint64_t end = first + 1;

		for (i++; i < count && (pages[i] == end || pages[i] + UINT64_C(1) == first); i++) {
			if (pages[i] == end)
				end++;
			else
				first--;
		}
		if (!balloon_discard(balloon, GPA(first * PAGE_BYTES), (end - first) * PAGE_BYTES)) {
			counter_add(&balloon->counters.event_fails, 1);
			return;
		}
	}
}

static void balloon_deflate(struct balloon *balloon, UNUSED struct virtq_chain *chain)
{
	counter_add(&balloon->counters.deflate_count, 1);
}

/* Where the guest sees a byte of a chain. */
static struct gpa guest_address(const struct memory *memory, const void *host)
{
	const struct memory_region *region = memory->regions;

	while ((uintptr_t)host - (uintptr_t)region->host >= region->size)
		region++;
	return GPA(region->start.value + ((uintptr_t)host - (uintptr_t)region->host));
}

/* Here the buffers themselves are the free memory. */
static void balloon_discard_blocks(struct balloon *balloon, struct iov *blocks, counter_t *freed, counter_t *fails)
{
	iov_truncate(blocks, BALLOON_MAX_DISCARD);
	for (uint32_t i = 0; i < blocks->count; i++) {
		struct iovec block = blocks->segments[i];

		if (!balloon_discard(balloon, guest_address(balloon->virtio.host.memory, block.iov_base),
				     block.iov_len)) {
			counter_add(fails, 1);
			return;
		}
		counter_add(freed, block.iov_len);
	}
}

/* A driver that fills its free pages expects to find them so again, and a discarded page is zeros
 * (virtio 1.2, 5.5.6.7). */
static void balloon_take_report(struct balloon *balloon, struct virtq_chain *chain)
{
	counter_add(&balloon->counters.free_page_report_count, 1);
	if (virtio_has(&balloon->virtio, VIRTIO_BALLOON_F_PAGE_POISON) && config_get(balloon, CONFIG(poison_val)))
		return;
	balloon_discard_blocks(balloon, &chain->writable, &balloon->counters.free_page_report_freed,
			       &balloon->counters.free_page_report_fails);
}

/* The guest brackets its blocks with the run's id and a stop. It may be using the blocks of any other run again. */
static void balloon_take_hint(struct balloon *balloon, struct virtq_chain *chain)
{
	uint32_t run = config_get(balloon, CONFIG(free_page_hint_cmd_id));
	uint32_t previous = balloon->guest_command;

	if (chain->readable.length &&
	    !iov_read(&chain->readable, &balloon->guest_command, sizeof(balloon->guest_command))) {
		virtio_fail(&balloon->virtio, "a hinting command is too short");
		return;
	}
	if (run <= VIRTIO_BALLOON_CMD_ID_DONE)
		return;
	if (balloon->guest_command == run && chain->writable.length) {
		counter_add(&balloon->counters.free_page_hint_count, 1);
		balloon_discard_blocks(balloon, &chain->writable, &balloon->counters.free_page_hint_freed,
				       &balloon->counters.free_page_hint_fails);
	}
	if (previous == run && balloon->guest_command == VIRTIO_BALLOON_CMD_ID_STOP && !balloon->hold)
		config_set(balloon, CONFIG(free_page_hint_cmd_id), VIRTIO_BALLOON_CMD_ID_DONE);
}

static void balloon_read_stats(struct balloon *balloon, struct iov *buffer)
{
	struct virtio_balloon_stat stat;

	iov_truncate(buffer, PAGE_BYTES);
	while (iov_read(buffer, &stat, sizeof(stat))) {
		if (stat.tag < BALLOON_MAX_STATS) {
			balloon->stats[stat.tag] = stat.val;
			balloon->stats_present |= BIT(stat.tag);
		}
	}
	balloon->stats_read = true;
	counter_add(&balloon->counters.stats_updates_count, 1);
	loop_arm(balloon->virtio.host.loop, &balloon->stats_timer, clock_now() + balloon->stats_interval);
}

/* Giving the driver's one buffer back is how we ask for fresh figures. Until then it stays on the ring. */
static void balloon_serve_stats(struct balloon *balloon, struct virtq *queue)
{
	struct virtq_chain chain;

	while ((!balloon->stats_read || balloon->stats_due) && virtq_pop(queue, &chain)) {
		if (balloon->stats_read) {
			virtq_push(queue, chain.head, 0);
			balloon->stats_read = false;
			balloon->stats_due = false;
		} else {
			balloon_read_stats(balloon, &chain.readable);
			virtq_unpop(queue, chain.head);
		}
	}
}

static void balloon_stats_expired(struct loop_timer *timer)
{
	struct balloon *balloon = CONTAINER_OF(timer, struct balloon, stats_timer);

	balloon->stats_due = true;
	virtio_schedule(&balloon->virtio);
}

static void balloon_serve_queue(struct balloon *balloon, struct virtq *queue,
				void (*take)(struct balloon *balloon, struct virtq_chain *chain))
{
	struct virtq_chain chain;

	if (!virtq_pop(queue, &chain))
		return;
	take(balloon, &chain);
	virtq_push(queue, chain.head, 0);
	virtio_schedule(&balloon->virtio);
}

/* Drivers number the queues without gaps, by the features that they accepted. */
static void balloon_serve(struct virtio_device *device)
{
	struct balloon *balloon = balloon_of(device);
	struct virtq *queue = device->queues;

	balloon_serve_queue(balloon, queue++, balloon_inflate);
	balloon_serve_queue(balloon, queue++, balloon_deflate);
	if (virtio_has(device, VIRTIO_BALLOON_F_STATS_VQ))
		balloon_serve_stats(balloon, queue++);
	if (virtio_has(device, VIRTIO_BALLOON_F_FREE_PAGE_HINT))
		balloon_serve_queue(balloon, queue++, balloon_take_hint);
	if (virtio_has(device, VIRTIO_BALLOON_F_REPORTING))
		balloon_serve_queue(balloon, queue, balloon_take_report);
}

static void balloon_reset(struct virtio_device *device)
{
	struct balloon *balloon = balloon_of(device);

	loop_disarm(device->host.loop, &balloon->stats_timer);
	balloon->stats_read = false;
	balloon->stats_due = false;
	balloon->guest_command = BALLOON_NO_COMMAND;
	config_set(balloon, CONFIG(actual), 0);
	config_set(balloon, CONFIG(poison_val), 0);
	config_set(balloon, CONFIG(free_page_hint_cmd_id), VIRTIO_BALLOON_CMD_ID_STOP);
}

static void balloon_destroy(struct virtio_device *device)
{
	struct balloon *balloon = balloon_of(device);

	loop_disarm(device->host.loop, &balloon->stats_timer);
	virtio_destroy(device);
	free(balloon);
}

static const struct state_field balloon_fields[] = {
	{ STATE_BYTES("stats_present", struct balloon, stats_present) },
	{ STATE_BYTES("stats", struct balloon, stats) },
	{ STATE_BYTES("last_run", struct balloon, last_run) },
	{ STATE_BYTES("guest_command", struct balloon, guest_command) },
	{ STATE_BOOL("hold", struct balloon, hold) },
	{ 0 },
};

static const struct state_table balloon_state = { .fields = balloon_fields };

static const struct virtio_ops balloon_ops = {
	.id = VIRTIO_ID_BALLOON,
	.state = &balloon_state,
	.serve = balloon_serve,
	.reset = balloon_reset,
	.destroy = balloon_destroy,
};

static void balloon_offer(struct virtio_device *device, bool wanted, uint32_t feature, uint32_t queues)
{
	if (wanted) {
		device->offered |= BIT(feature);
		device->queue_count += queues;
	}
}

int balloon_create(const struct virtio_host *host, const struct vmm_balloon *config, struct virtio_device **device,
		   struct vmm_error *error)
{
	static const char *const names[] = { BALLOON_COUNTERS(COUNTER_NAME) NULL };
	struct balloon *balloon = calloc(1, sizeof(*balloon));
	int result;

	if (!balloon)
		return error_no_memory(error);
	balloon->stats_timer.expired = balloon_stats_expired;
	balloon->guest_command = BALLOON_NO_COMMAND;
	balloon->virtio = (struct virtio_device){
		.ops = &balloon_ops,
		.name = "balloon",
		.queue_count = 2,
		.config_writable = CONFIG_BYTES(actual) | CONFIG_BYTES(poison_val),
		.counters = { "balloon", names, &balloon->counters },
	};
	balloon_offer(&balloon->virtio, config->deflate_on_oom, VIRTIO_BALLOON_F_DEFLATE_ON_OOM, 0);
	balloon_offer(&balloon->virtio, config->stats_polling_interval_s, VIRTIO_BALLOON_F_STATS_VQ, 1);
	balloon_offer(&balloon->virtio, config->free_page_hinting, VIRTIO_BALLOON_F_FREE_PAGE_HINT, 1);
	balloon_offer(&balloon->virtio, config->free_page_reporting, VIRTIO_BALLOON_F_REPORTING, 1);
	/* Without it, Linux reports nothing if it clears or poisons its free pages. */
	balloon_offer(&balloon->virtio, config->free_page_reporting, VIRTIO_BALLOON_F_PAGE_POISON, 0);
	result = virtio_init(&balloon->virtio, host, error);
	if (result < 0) {
		free(balloon);
		return result;
	}
	balloon_configure(&balloon->virtio, config);
	*device = &balloon->virtio;
	return 0;
}

void balloon_configure(struct virtio_device *device, const struct vmm_balloon *config)
{
	struct balloon *balloon = balloon_of(device);
	uint64_t interval = config->stats_polling_interval_s * NS_PER_S;

	config_set(balloon, CONFIG(num_pages), (uint32_t)(config->amount_mib * MIB / PAGE_BYTES));
	/* A new interval starts with fresh figures. */
	if (interval != balloon->stats_interval && balloon->stats_read)
		loop_arm(device->host.loop, &balloon->stats_timer, clock_now());
	balloon->stats_interval = interval;
}

void balloon_hint(struct virtio_device *device, enum vmm_hinting command)
{
	struct balloon *balloon = balloon_of(device);

	if (command == VMM_HINTING_STOP) {
		config_set(balloon, CONFIG(free_page_hint_cmd_id), VIRTIO_BALLOON_CMD_ID_DONE);
		return;
	}
	do
		balloon->last_run++;
	while (balloon->last_run <= VIRTIO_BALLOON_CMD_ID_DONE || balloon->last_run == BALLOON_NO_COMMAND);
	balloon->hold = command == VMM_HINTING_START_HOLD;
	config_set(balloon, CONFIG(free_page_hint_cmd_id), balloon->last_run);
}

void balloon_status(struct virtio_device *device, struct vmm_balloon_status *status)
{
	struct balloon *balloon = balloon_of(device);

	status->target_pages = config_get(balloon, CONFIG(num_pages));
	status->actual_pages = config_get(balloon, CONFIG(actual));
	status->hinting_host_cmd = config_get(balloon, CONFIG(free_page_hint_cmd_id));
	status->hinting_guest_cmd = balloon->guest_command;
	status->stats_present = balloon->stats_present;
	_Static_assert(sizeof(status->stats) == sizeof(balloon->stats), "one figure for each tag");
	memcpy(status->stats, balloon->stats, sizeof(status->stats));
}
