/*
 * Flushes share calls of fdatasync, of which one runs at a time. A flush that comes
 *
 *	while none runs				starts one, with all others that come in the same turn;
 *	during one, and no write has completed	is covered by that one;
 *	during one, after a further write	waits for the next;
 *	when nothing has been written		succeeds at once.
 *
 * Linux reports a lost write to one fdatasync only, whichever write it was. So if the guest may still count on a write
 * that the failed call was not asked to cover, its next flush fails as well. And a write that was in flight
 * meanwhile fails itself, since the lost pages may have been its own.
 */
#include <fcntl.h>
#include <unistd.h>

#include "base/clock.h"
#include "io/disk_internal.h"

/* Beside a sync that takes longer than this, or has more to write, the hand-over to the ring costs next to nothing. */
#define QUICK_NS NS_PER_MS
#define QUICK_BYTES MIB

static void complete_all(struct disk_flusher *flusher, struct disk_list *list, int result)
{
	struct disk_list requests = disk_list_take_all(list);
	struct disk_request *request;
	int answer = !result && flusher->lost ? -EIO : result;

	flusher->lost = result < 0 && flusher->dirty;
	flusher->dirty |= result < 0;
	while ((request = disk_list_take(&requests)))
		request->done(request, answer);
}

static void on_synced(struct disk_request *sync, int result)
{
	struct disk *disk = CONTAINER_OF(sync, struct disk, flusher.sync);
	struct disk_flusher *flusher = &disk->flusher;

	flusher->running = false;
	flusher->failed_syncs += result < 0;
	flusher->took_ns = clock_now() - flusher->began;
	complete_all(flusher, &flusher->covered, result);
	if (flusher->waiting.first)
		loop_defer(disk->loop, &flusher->task);
}

/* Whether the sync will be short, and the guest is unlikely to want anything else meanwhile. */
static bool is_quick(const struct disk *disk)
{
	const struct disk_flusher *flusher = &disk->flusher;

	if (flusher->has_readers || disk->in_ring)
		return false;
	return flusher->took_ns < QUICK_NS && flusher->unsynced_bytes <= QUICK_BYTES;
}

static void start_sync(struct disk *disk)
{
	struct disk_flusher *flusher = &disk->flusher;
	bool quick = is_quick(disk);

	flusher->covered = disk_list_take_all(&flusher->waiting);
	flusher->running = true;
	flusher->dirty = false;
	flusher->has_readers = false;
	flusher->unsynced_bytes = 0;
	flusher->began = clock_now();
	if (quick)
		disk_call(disk, &flusher->sync);
	else
		disk_enqueue(disk, &flusher->sync);
}

void disk_flusher_run(struct disk *disk)
{
	struct disk_flusher *flusher = &disk->flusher;

	if (flusher->running || !flusher->waiting.first)
		return;
	if (flusher->dirty)
		start_sync(disk);
	else
		complete_all(flusher, &flusher->waiting, 0);
}

static void on_task(struct loop_task *task)
{
	disk_flusher_run(CONTAINER_OF(task, struct disk, flusher.task));
}

void disk_flusher_add(struct disk *disk, struct disk_request *request)
{
	struct disk_flusher *flusher = &disk->flusher;

	if (flusher->running && !flusher->dirty) {
		disk_list_add(&flusher->covered, request);
		return;
	}
	disk_list_add(&flusher->waiting, request);
	loop_defer(disk->loop, &flusher->task);
}

/* Whoever had the image before may have left any amount of it unwritten. */
void disk_flusher_new_image(struct disk *disk)
{
	disk->flusher.dirty = true;
	disk->flusher.took_ns = UINT64_MAX;
}

void disk_flusher_init(struct disk *disk)
{
	disk->flusher.task.run = on_task;
	disk->flusher.sync = (struct disk_request){ .operation = DISK_FLUSH, .done = on_synced };
	disk_flusher_new_image(disk);
}

int disk_sync(struct disk *disk, bool write_back)
{
	int fd = disk->image.fd;
	int result = write_back ? fdatasync(fd) : sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE);

	if (!result)
		return 0;
	disk->flusher.lost = true;
	return -error_number();
}
