/*
 * The synchronous engine: ordinary calls on worker threads. There is a thread for each file and a few spare ones. A
 * file's second and further requests only ever take spare ones, so a disk that hangs cannot hold up another.
 */
#include <fcntl.h>
#include <unistd.h>

#include "base/fd.h"
#include "io/disk_engine.h"

#define SPARE_WORKERS 3

struct worker {
	struct thread thread;
	struct workers *pool;
};

struct workers {
	struct disk_engine engine;
	struct worker *workers;
	uint32_t worker_count;
	uint32_t file_count;

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t work_waits;
	pthread_cond_t work_done;
	struct disk_list waiting[DISK_MAX_FILES];
	uint32_t running[DISK_MAX_FILES];
	uint32_t spares_running;
	uint32_t next_slot;
	struct disk_list finished;
	bool stopping;
};

static int64_t attempt(const struct disk_request *request)
{
	int fd = request->file->fd;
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
	return result < 0 ? -error_number() : result;
}

/* Files take turns. */
static struct disk_request *take_request(struct workers *pool)
{
	for (uint32_t i = 0; i < DISK_MAX_FILES; i++) {
		uint32_t slot = (pool->next_slot + i) % DISK_MAX_FILES;

		if (!pool->waiting[slot].first || (pool->running[slot] && pool->spares_running == SPARE_WORKERS))
			continue;
		if (pool->running[slot]++)
			pool->spares_running++;
		pool->next_slot = slot + 1;
		return disk_list_take(&pool->waiting[slot]);
	}
	return NULL;
}

static void finish_request(struct workers *pool, struct disk_request *request)
{
	if (--pool->running[request->file->slot])
		pool->spares_running--;
	if (!pool->finished.first) {
		fd_signal(pool->engine.watch.fd);
		pthread_cond_signal(&pool->work_done);
	}
	disk_list_add(&pool->finished, request);
}

static void worker_main(struct thread *thread)
{
	struct workers *pool = CONTAINER_OF(thread, struct worker, thread)->pool;

	pthread_mutex_lock(&pool->lock);
	while (!pool->stopping) {
		struct disk_request *request = take_request(pool);

		if (!request) {
			pthread_cond_wait(&pool->work_waits, &pool->lock);
			continue;
		}
		pthread_mutex_unlock(&pool->lock);
		request->outcome = attempt(request);
		pthread_mutex_lock(&pool->lock);
		finish_request(pool, request);
	}
	pthread_mutex_unlock(&pool->lock);
}

static bool workers_submit(struct disk_engine *engine)
{
	struct workers *pool = CONTAINER_OF(engine, struct workers, engine);
	struct disk_request *request;
	uint32_t count = 0;

	pthread_mutex_lock(&pool->lock);
	for (; (request = disk_list_take(&engine->queued)); count++)
		disk_list_add(&pool->waiting[request->file->slot], request);
	pthread_mutex_unlock(&pool->lock);
	for (uint32_t i = 0; i < count && i < pool->worker_count; i++)
		pthread_cond_signal(&pool->work_waits);
	return true;
}

static void workers_reap(struct disk_engine *engine, struct disk_list *finished, bool wait)
{
	struct workers *pool = CONTAINER_OF(engine, struct workers, engine);

	pthread_mutex_lock(&pool->lock);
	if (wait && !pool->finished.first)
		pthread_cond_wait(&pool->work_done, &pool->lock);
	*finished = pool->finished;
	pool->finished.first = NULL;
	pthread_mutex_unlock(&pool->lock);
}

static int workers_set_file(struct disk_engine *engine, UNUSED uint32_t slot, int fd)
{
	if (fd >= 0)
		CONTAINER_OF(engine, struct workers, engine)->file_count++;
	return 0;
}

static void workers_destroy(struct disk_engine *engine)
{
	struct workers *pool = CONTAINER_OF(engine, struct workers, engine);

	pthread_mutex_lock(&pool->lock);
	pool->stopping = true;
	pthread_cond_broadcast(&pool->work_waits);
	pthread_mutex_unlock(&pool->lock);
	for (uint32_t i = 0; i < pool->worker_count; i++)
		thread_join(&pool->workers[i].thread);
	fd_close(&engine->watch.fd);
	free(pool->workers);
	free(pool);
}

int disk_workers_create(struct disk_engine **engine)
{
	AUTO_CLOSE int event = fd_event(NULL);
	struct workers *pool;

	if (event < 0)
		return event;
	pool = malloc(sizeof(*pool));
	if (!pool)
		return -ENOMEM;
	*pool = (struct workers){
		.engine = { .watch.fd = fd_take(&event),
			    .submit = workers_submit,
			    .reap = workers_reap,
			    .set_file = workers_set_file,
			    .destroy = workers_destroy },
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.work_waits = PTHREAD_COND_INITIALIZER,
		.work_done = PTHREAD_COND_INITIALIZER,
	};
	*engine = &pool->engine;
	return 0;
}

int disk_workers_start(struct disk_engine *engine, struct thread_hook hook, struct vmm_error *error)
{
	struct workers *pool = CONTAINER_OF(engine, struct workers, engine);
	uint32_t count = pool->file_count + SPARE_WORKERS;
	int result = 0;

	pool->workers = calloc(count, sizeof(*pool->workers));
	if (!pool->workers)
		return error_no_memory(error);
	pool->worker_count = count;
	for (uint32_t i = 0; i < count && !result; i++) {
		pool->workers[i] =
			(struct worker){ { .name = "vmm_disk", .role = VMM_THREAD_WORKER, .run = worker_main }, pool };
		result = thread_spawn(&pool->workers[i].thread, hook, error);
	}
	for (uint32_t i = 0; i < count && !result; i++)
		result = thread_await(&pool->workers[i].thread, error);
	return result;
}
