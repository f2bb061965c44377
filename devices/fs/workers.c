#include "devices/fs/workers.h"

#include "base/fd.h"

static struct fs_job *take_first(struct fs_jobs *jobs)
{
	struct fs_job *job = STAILQ_FIRST(jobs);

	if (job)
		STAILQ_REMOVE_HEAD(jobs, link);
	return job;
}

static void finish(struct fs_workers *pool, struct fs_job *job)
{
	pthread_mutex_lock(&pool->lock);
	STAILQ_INSERT_TAIL(&pool->finished, job, link);
	pthread_mutex_unlock(&pool->lock);
	pthread_cond_signal(&pool->job_done);
	fd_signal(pool->event);
}

static struct fs_job *next_job(struct fs_workers *pool)
{
	struct fs_job *job;

	pthread_mutex_lock(&pool->lock);
	while (STAILQ_EMPTY(&pool->waiting) && !pool->stopping)
		pthread_cond_wait(&pool->job_waits, &pool->lock);
	job = take_first(&pool->waiting);
	pthread_mutex_unlock(&pool->lock);
	return job;
}

static void worker_main(struct thread *thread)
{
	struct fs_workers *pool = CONTAINER_OF(thread, struct fs_worker, thread)->pool;
	struct fs_job *job;

	while ((job = next_job(pool))) {
		pool->run(job);
		finish(pool, job);
	}
}

int fs_workers_start(struct fs_workers *pool, void (*run)(struct fs_job *job), int event, struct thread_hook hook,
		     struct vmm_error *error)
{
	int result = 0;

	*pool = (struct fs_workers){
		.run = run,
		.event = event,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.job_waits = PTHREAD_COND_INITIALIZER,
		.job_done = PTHREAD_COND_INITIALIZER,
	};
	STAILQ_INIT(&pool->waiting);
	STAILQ_INIT(&pool->finished);
	for (size_t i = 0; i < FS_WORKERS && !result; i++) {
		pool->workers[i].pool = pool;
		pool->workers[i].thread =
			(struct thread){ .name = FS_THREAD_NAME, .role = VMM_THREAD_SHARE, .run = worker_main };
		result = thread_spawn(&pool->workers[i].thread, hook, error);
	}
	return result;
}

int fs_workers_await(struct fs_workers *pool)
{
	int result = 0;

	for (size_t i = 0; i < FS_WORKERS && !result; i++)
		result = thread_await(&pool->workers[i].thread, NULL);
	return result;
}

void fs_workers_stop(struct fs_workers *pool)
{
	if (!pool->run)
		return;
	pthread_mutex_lock(&pool->lock);
	pool->stopping = true;
	pthread_mutex_unlock(&pool->lock);
	pthread_cond_broadcast(&pool->job_waits);
	for (size_t i = 0; i < FS_WORKERS; i++)
		thread_join(&pool->workers[i].thread);
}

void fs_workers_submit(struct fs_workers *pool, struct fs_job *job)
{
	pthread_mutex_lock(&pool->lock);
	STAILQ_INSERT_TAIL(&pool->waiting, job, link);
	pthread_mutex_unlock(&pool->lock);
	pthread_cond_signal(&pool->job_waits);
}

struct fs_job *fs_workers_reap(struct fs_workers *pool, bool wait)
{
	struct fs_job *job;

	pthread_mutex_lock(&pool->lock);
	while (wait && STAILQ_EMPTY(&pool->finished))
		pthread_cond_wait(&pool->job_done, &pool->lock);
	job = take_first(&pool->finished);
	pthread_mutex_unlock(&pool->lock);
	return job;
}
