/* Which way each request goes, and the calls that the loop's thread makes itself. */
#include <fcntl.h>
#include <unistd.h>

#include "io/disk_internal.h"

#define MERGED_SEGMENTS 128 /* beyond this, sharing a call saves next to nothing */

void disk_enqueue(struct disk *disk, struct disk_request *request)
{
	disk_list_add(&disk->queued, request);
	loop_defer(disk->loop, &disk->run_task);
}

void disk_submit(struct disk *disk, struct disk_request *request)
{
	request->was_cancelled = false;
	request->failed_syncs = disk->flusher.failed_syncs;
	request->direct = request->data.length && disk->image.direct_fd >= 0;
	disk->flusher.has_readers |= request->operation == DISK_READ;
	if (request->operation == DISK_FLUSH)
		disk_flusher_add(disk, request);
	else
		disk_enqueue(disk, request);
}

/* O_DIRECT refuses buffers that are not aligned, and most filesystems have only one way of zeroing a range. */
static bool change_method(struct disk_request *request, int64_t outcome)
{
	if (outcome == -EINVAL && request->direct) {
		request->direct = false;
		return true;
	}
	if (outcome == -EOPNOTSUPP && request->either_way) {
		request->operation = request->operation == DISK_PUNCH_HOLE ? DISK_ZERO_RANGE : DISK_PUNCH_HOLE;
		request->either_way = false;
		return true;
	}
	return false;
}

static void finish(struct disk *disk, struct disk_request *request, int result)
{
	bool writes = request->operation != DISK_READ && request->operation != DISK_FLUSH;

	disk->flusher.dirty |= writes;
	if (writes && !result && request->failed_syncs != disk->flusher.failed_syncs)
		result = -EIO;
	if (writes && request->durable && !result)
		disk_flusher_add(disk, request);
	else
		request->done(request, result);
}

void disk_conclude(struct disk *disk, struct disk_request *request, int64_t outcome)
{
	if (outcome > 0) {
		iov_skip(&request->data, (size_t)outcome);
		request->offset += (uint64_t)outcome;
		if (request->operation == DISK_WRITE)
			disk->flusher.unsynced_bytes += (uint64_t)outcome;
	}
	if (outcome == -EINTR || (outcome > 0 && request->data.length) || change_method(request, outcome))
		disk_enqueue(disk, request);
	else if (outcome < 0)
		finish(disk, request, (int)outcome);
	else
		finish(disk, request, request->data.length ? -ENODATA : 0);
}

void disk_call(struct disk *disk, struct disk_request *request)
{
	int fd = request->direct ? disk->image.direct_fd : disk->image.fd;
	off_t offset = (off_t)request->offset;
	int64_t result;

	if (request->operation == DISK_READ)
		result = preadv(fd, request->data.segments, (int)request->data.count, offset);
	else if (request->operation == DISK_WRITE)
		result = pwritev(fd, request->data.segments, (int)request->data.count, offset);
	else if (request->operation == DISK_FLUSH)
		result = fdatasync(fd);
	else
		result = fallocate(fd, disk_fallocate_mode(request), offset, (off_t)request->length);
	disk_conclude(disk, request, result < 0 ? -error_number() : result);
}

/* How reads run in parallel without a ring. Serves this one if it is cached. Otherwise it returns false, and the host
 * fetches the data while we go on to the next. */
static bool read_if_cached(struct disk *disk, struct disk_request *request)
{
	const struct iov *data = &request->data;
	off_t offset = (off_t)request->offset;

	if (request->operation != DISK_READ || request->direct)
		return false;
	if (!disk->cannot_peek) {
		ssize_t result = preadv2(disk->image.fd, data->segments, (int)data->count, offset, RWF_NOWAIT);

		/* Linux 5.10 may give 0 in place of EAGAIN. */
		if (result > 0) {
			disk_conclude(disk, request, result);
			return true;
		}
		disk->cannot_peek = result < 0 && errno == EOPNOTSUPP;
	}
	posix_fadvise(disk->image.fd, offset, (off_t)data->length, POSIX_FADV_WILLNEED);
	return false;
}

static bool is_cached_write(const struct disk_request *request)
{
	return request->operation == DISK_WRITE && !request->direct && request->data.length <= DISK_INLINE_BYTES;
}

/* Moves the writes that continue the first one, each from where the last has ended, to a list of their own. */
static struct disk_list take_neighbours(struct disk_request *first, struct disk_list *calls)
{
	struct disk_list run = { 0 };
	uint64_t end = first->offset + first->data.length;
	uint32_t segments = first->data.count;

	disk_list_add(&run, first);
	while (calls->first && is_cached_write(calls->first) && calls->first->offset == end) {
		end += calls->first->data.length;
		segments += calls->first->data.count;
		if (segments > MERGED_SEGMENTS)
			break;
		disk_list_add(&run, disk_list_take(calls));
	}
	return run;
}

/* One call serves them all. A write that it does not reach is tried alone, so that each gets its own answer. */
static void write_together(struct disk *disk, struct disk_list run, uint64_t offset)
{
	struct iovec segments[MERGED_SEGMENTS];
	struct disk_request *request;
	uint32_t count = 0;
	ssize_t left;

	for (request = run.first; request; request = request->next)
		count += iov_clone(&request->data, segments + count).count;
	left = pwritev(disk->image.fd, segments, (int)count, (off_t)offset);
	while ((request = disk_list_take(&run))) {
		ssize_t share = left > 0 ? (ssize_t)min_u64((uint64_t)left, request->data.length) : 0;

		left -= share;
		if (share)
			disk_conclude(disk, request, share);
		else
			disk_call(disk, request);
	}
}

static void make_calls(struct disk *disk, struct disk_list calls)
{
	struct disk_request *request;

	while ((request = disk_list_take(&calls))) {
		struct disk_list run =
			is_cached_write(request) ? take_neighbours(request, &calls) : (struct disk_list){ 0 };

		if (run.first == run.last)
			disk_call(disk, request);
		else
			write_together(disk, run, request->offset);
	}
}

void disk_run(struct disk *disk)
{
	struct disk_list requests = disk_list_take_all(&disk->queued);
	bool several = requests.first != requests.last;
	struct disk_list calls = { 0 };
	struct disk_request *request;

	while ((request = disk_list_take(&requests))) {
		if (disk->has_ring && !is_cached_write(request)) {
			if (!disk_ring_add(disk, request))
				disk_enqueue(disk, request);
		} else if (!several || !read_if_cached(disk, request)) {
			disk_list_add(&calls, request);
		}
	}
	if (disk->in_ring && !disk_ring_submit(disk))
		loop_defer(disk->loop, &disk->run_task);
	make_calls(disk, calls);
	if (disk->in_ring)
		disk_ring_reap(disk, false);
}

void disk_drain(struct disk *disk)
{
	while (disk->queued.first || disk->in_ring || disk->flusher.waiting.first) {
		disk_flusher_run(disk);
		disk_run(disk);
		if (disk->in_ring)
			disk_ring_reap(disk, true);
	}
}

static void on_run(struct loop_task *task)
{
	disk_run(CONTAINER_OF(task, struct disk, run_task));
}

static void on_ring(struct loop_watch *watch, UNUSED uint32_t events)
{
	disk_ring_reap(CONTAINER_OF(watch, struct disk, ring_watch), false);
}

void disk_init(struct disk *disk, struct disk_image image, bool wants_ring)
{
	*disk = (struct disk){ .image = image, .run_task.run = on_run };
	disk_flusher_init(disk);
	disk->has_ring = wants_ring && !disk_ring_create(disk);
}

int disk_attach(struct disk *disk, struct loop *loop, struct vmm_error *error)
{
	int result = 0;

	disk->loop = loop;
	disk->ring_watch = (struct loop_watch){ .ready = on_ring, .fd = disk->ring.ring_fd };
	if (disk->has_ring)
		result = loop_watch(loop, &disk->ring_watch, EPOLLIN);
	return result < 0 ? error_set(error, -result, "cannot set up disk IO: %s", error_text(-result)) : 0;
}

int disk_change(struct disk *disk, struct disk_image image, struct vmm_error *error)
{
	int result = disk->has_ring ? disk_ring_set_image(disk, image) : 0;

	if (result < 0) {
		disk_ring_set_image(disk, disk->image);
		return error_set(error, -result, "cannot set up disk IO: %s", error_text(-result));
	}
	disk->image = image;
	disk->cannot_peek = false;
	disk_flusher_new_image(disk);
	return 0;
}

void disk_destroy(struct disk *disk)
{
	if (disk->has_ring)
		io_uring_queue_exit(&disk->ring);
}
