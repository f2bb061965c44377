/*
 * The device has a loop and a thread of its own, so however slow the host's filesystem is, no other device waits.
 *
 * Most requests take the host a few microseconds, which is less than waking another thread would. The loop's thread
 * runs those itself. It hands the long kinds to workers, and all kinds for as long as short ones turn out to be slow.
 */
#include "devices/fs/device.h"

#include <linux/virtio_fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

#include "base/clock.h"
#include "devices/fs/confine.h"
#include "devices/fs/request.h"
#include "devices/fs/saved.h"
#include "devices/fs/workers.h"

enum { QUEUE_URGENT, QUEUE_REQUESTS, QUEUE_COUNT };

#define SLOTS 32
#define SLOW_NS NS_PER_MS
#define WARY_REQUESTS 8 /* that go to the workers after a slow one */

#define FS_COUNTERS(X) X(request_count) X(failed_count) X(read_bytes) X(write_bytes)

struct slot {
	struct fs_job job;
	struct virtq *queue;
	uint32_t written;
	bool was_slow; /* though its kind is short */
	struct fs_request request;
	struct virtq_chain chain;
};

struct fs_device {
	struct virtio_device virtio;
	struct fs_server *server;
	struct {
		FS_COUNTERS(COUNTER_MEMBER)
	} counters;

	struct thread_hook user_hook;
	struct thread_hook loop_hook;
	struct fs_workers workers;
	struct loop_watch finished;
	uint32_t wary;

	struct fs_jobs free_slots;
	uint32_t fresh_slots; /* how many have ever been used */
	struct slot slots[SLOTS];
};

static struct fs_device *fs_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct fs_device, virtio);
}

static struct slot *slot_of(struct fs_job *job)
{
	return CONTAINER_OF(job, struct slot, job);
}

static struct slot *take_slot(struct fs_device *fs)
{
	struct fs_job *job = STAILQ_FIRST(&fs->free_slots);

	if (!job)
		return fs->fresh_slots < SLOTS ? &fs->slots[fs->fresh_slots++] : NULL;
	STAILQ_REMOVE_HEAD(&fs->free_slots, link);
	return slot_of(job);
}

static void give_slot(struct fs_device *fs, struct slot *slot)
{
	STAILQ_INSERT_HEAD(&fs->free_slots, &slot->job, link);
}

static void run_job(struct fs_job *job)
{
	struct slot *slot = slot_of(job);
	bool is_long = fs_request_is_long(&slot->request);
	uint64_t start = clock_now();

	slot->written = fs_request_run(&slot->request);
	slot->was_slow = !is_long && clock_now() - start > SLOW_NS;
}

static void complete(struct fs_device *fs, struct slot *slot)
{
	const struct fs_request *request = &slot->request;

	counter_add(&fs->counters.request_count, 1);
	counter_add(&fs->counters.failed_count, request->result < 0);
	counter_add(request->header.opcode == FUSE_READ ? &fs->counters.read_bytes : &fs->counters.write_bytes,
		    request->moved);
	if (request->result == -ENFILE)
		virtio_warn(&fs->virtio, "the guest has more files open than the share can keep track of");
	if (slot->was_slow)
		fs->wary = WARY_REQUESTS;
	virtq_push(slot->queue, slot->chain.head, slot->written);
	give_slot(fs, slot);
}

static bool reap(struct fs_device *fs, bool wait)
{
	struct fs_job *job = fs_workers_reap(&fs->workers, wait);

	if (!job)
		return false;
	complete(fs, slot_of(job));
	virtio_io_end(&fs->virtio);
	return true;
}

static void on_finished(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct fs_device *fs = CONTAINER_OF(watch, struct fs_device, finished);

	while (reap(fs, false))
		virtio_schedule(&fs->virtio);
}

static void fs_drain(struct virtio_device *device)
{
	while (device->in_flight)
		reap(fs_of(device), true);
}

static void start_request(struct fs_device *fs, struct slot *slot)
{
	bool urgent = slot->queue == &fs->virtio.queues[QUEUE_URGENT];

	if (urgent || (!fs->wary && !fs_request_is_long(&slot->request))) {
		run_job(&slot->job);
		complete(fs, slot);
		return;
	}
	if (fs->wary)
		fs->wary--;
	virtio_io_begin(&fs->virtio);
	fs_workers_submit(&fs->workers, &slot->job);
}

/* Returns whether there may be more. */
static bool serve_one(struct fs_device *fs, struct virtq *queue)
{
	struct slot *slot = take_slot(fs);

	if (!slot)
		return false;
	if (!virtq_pop(queue, &slot->chain)) {
		give_slot(fs, slot);
		return false;
	}
	if (!fs_request_parse(&slot->request, fs->server, slot->chain.readable, slot->chain.writable)) {
		virtio_fail(&fs->virtio, "a request lacks its header");
		give_slot(fs, slot);
		return false;
	}
	slot->queue = queue;
	start_request(fs, slot);
	return true;
}

static void fs_serve(struct virtio_device *device)
{
	for (uint32_t queue = 0; queue < QUEUE_COUNT; queue++) {
		uint32_t budget = VIRTIO_BUDGET;

		while (budget && serve_one(fs_of(device), &device->queues[queue]))
			budget--;
		if (!budget)
			virtio_schedule(device);
	}
}

static void fs_reset(struct virtio_device *device)
{
	fs_server_reset(fs_of(device)->server);
}

static int fs_save(struct virtio_device *device, struct state_writer *writer, struct vmm_error *error)
{
	return fs_server_save(fs_of(device)->server, writer, error);
}

static int fs_load(struct virtio_device *device, struct state_reader reader, struct vmm_error *error)
{
	return fs_server_load(fs_of(device)->server, reader, error);
}

static void fs_free(struct fs_device *fs)
{
	fs_workers_stop(&fs->workers);
	fd_close(&fs->finished.fd);
	fs_server_destroy(fs->server);
	free(fs);
}

static void fs_destroy(struct virtio_device *device)
{
	struct fs_device *fs = fs_of(device);

	loop_watch(device->host.loop, &fs->finished, 0);
	virtio_destroy(device);
	fs_free(fs);
}

static const struct virtio_ops fs_ops = {
	.id = VIRTIO_ID_FS,
	.polled = true,
	.serve = fs_serve,
	.reset = fs_reset,
	.drain = fs_drain,
	.save = fs_save,
	.load = fs_load,
	.destroy = fs_destroy,
};

static int confine_worker(void *context, enum vmm_thread role)
{
	const struct fs_device *fs = context;
	int result = fs_confine(fs->server);

	return result < 0 || !fs->user_hook.start ? result : fs->user_hook.start(fs->user_hook.context, role);
}

/* The machine waits for the loop's thread before the guest starts, and so for the workers too. */
static int confine_loop(void *context, UNUSED enum vmm_thread role)
{
	struct fs_device *fs = context;
	struct thread *thread = &fs->virtio.own_loop->thread;
	int result;

	/* The transport has made it as a drive's. */
	memcpy(thread->name, FS_THREAD_NAME, sizeof(FS_THREAD_NAME));
	prctl(PR_SET_NAME, thread->name);
	result = confine_worker(fs, VMM_THREAD_SHARE);
	return result < 0 ? result : fs_workers_await(&fs->workers);
}

static int start_threads(struct fs_device *fs, struct virtio_host host, struct vmm_error *error)
{
	int result;

	fs->finished.fd = fd_event(error);
	if (fs->finished.fd < 0)
		return fs->finished.fd;
	if (host.hook) {
		fs->user_hook = *host.hook;
		fs->loop_hook = (struct thread_hook){ confine_loop, fs };
		host.hook = &fs->loop_hook;
	}
	result = fs_workers_start(&fs->workers, run_job, fs->finished.fd, (struct thread_hook){ confine_worker, fs },
				  error);
	if (!result)
		result = virtio_init(&fs->virtio, &host, error);
	if (result < 0)
		return result;
	result = loop_watch(fs->virtio.host.loop, &fs->finished, EPOLLIN | EPOLLET);
	if (result < 0) {
		virtio_destroy(&fs->virtio);
		return error_set(error, -result, "cannot watch the share's workers: %s", error_text(-result));
	}
	return 0;
}

int fs_device_create(const struct virtio_host *host, const struct vmm_share *config, int fd, uint32_t max_descriptors,
		     struct virtio_device **device, struct vmm_error *error)
{
	static const char *const names[] = { FS_COUNTERS(COUNTER_NAME) NULL };
	struct virtio_fs_config space = { .num_request_queues = 1 };
	struct fs_device *fs = calloc(1, sizeof(*fs));
	int result;

	if (!fs)
		return error_no_memory(error);
	fs->virtio = (struct virtio_device){
		.ops = &fs_ops,
		.queue_count = QUEUE_COUNT,
		.blocks = true,
		.counters = { "share", names, &fs->counters },
	};
	snprintf(fs->virtio.name, sizeof(fs->virtio.name), "share %s", config->id);
	fs->finished = (struct loop_watch){ .ready = on_finished, .fd = -1 };
	STAILQ_INIT(&fs->free_slots);

	result = fs_server_create(config, fd, max_descriptors, &fs->server, error);
	if (!result)
		result = start_threads(fs, *host, error);
	if (result < 0) {
		fs_free(fs);
		return result;
	}
	memcpy(space.tag, config->id, strnlen(config->id, sizeof(space.tag)));
	virtio_config_write(&fs->virtio, 0, &space, sizeof(space));
	*device = &fs->virtio;
	return 0;
}

struct fs_server *fs_device_server(struct virtio_device *device)
{
	return fs_of(device)->server;
}
