#include "io/disk.h"

#include "io/disk_engine.h"

struct disk_io {
	struct loop *loop;
	struct disk_engine *engines[2]; /* by enum vmm_io_engine */
	struct loop_task flush_task;
	uint64_t slots_taken;
	bool started;
};

void disk_io_submit(struct disk_io *io, struct disk_request *request)
{
	struct disk_engine *engine = io->engines[request->file->engine];

	engine->in_flight++;
	disk_list_add(&engine->queued, request);
	loop_defer(io->loop, &io->flush_task);
}

/* Completes a request after an attempt, or makes another for what is left of it. */
static void conclude(struct disk_io *io, struct disk_request *request)
{
	bool transfers = request->operation == DISK_READ || request->operation == DISK_WRITE;
	int64_t outcome = request->outcome;

	if (transfers && outcome > 0) {
		iov_skip(&request->data, (size_t)outcome);
		request->offset += (uint64_t)outcome;
	}
	if (outcome == -EINTR || (transfers && outcome > 0 && request->data.length))
		disk_io_submit(io, request);
	else if (transfers && !outcome && request->data.length)
		request->done(request, -ENODATA);
	else
		request->done(request, outcome < 0 ? (int)outcome : 0);
}

static void run_engine(struct disk_engine *engine, bool wait)
{
	struct disk_list finished = { 0 };
	struct disk_request *request;

	if (!engine->submit(engine))
		loop_defer(engine->io->loop, &engine->io->flush_task);
	engine->reap(engine, &finished, wait);
	while ((request = disk_list_take(&finished))) {
		engine->in_flight--;
		conclude(engine->io, request);
	}
}

void disk_io_flush(struct disk_io *io)
{
	for (size_t i = 0; i < ARRAY_SIZE(io->engines); i++)
		if (io->engines[i] && io->engines[i]->in_flight)
			run_engine(io->engines[i], false);
}

void disk_io_drain(struct disk_io *io)
{
	for (size_t i = 0; i < ARRAY_SIZE(io->engines); i++)
		while (io->engines[i] && io->engines[i]->in_flight)
			run_engine(io->engines[i], true);
}

static void on_flush(struct loop_task *task)
{
	disk_io_flush(CONTAINER_OF(task, struct disk_io, flush_task));
}

static void on_finished(struct loop_watch *watch, UNUSED uint32_t events)
{
	run_engine(CONTAINER_OF(watch, struct disk_engine, watch), false);
}

int disk_io_create(struct loop *loop, struct disk_io **io, struct vmm_error *error)
{
	*io = malloc(sizeof(**io));
	if (!*io)
		return error_no_memory(error);
	**io = (struct disk_io){ .loop = loop, .flush_task.run = on_flush };
	return 0;
}

static int need_engine(struct disk_io *io, enum vmm_io_engine kind)
{
	struct disk_engine *engine;
	int result;

	if (io->engines[kind])
		return 0;
	if (io->started)
		return -ENODEV;
	result = kind == VMM_IO_ASYNC ? disk_uring_create(&engine) : disk_workers_create(&engine);
	if (result < 0)
		return result;
	engine->io = io;
	engine->watch.ready = on_finished;
	result = loop_watch(io->loop, &engine->watch, kind == VMM_IO_ASYNC ? EPOLLIN : EPOLLIN | EPOLLET);
	if (result < 0)
		engine->destroy(engine);
	else
		io->engines[kind] = engine;
	return result;
}

int disk_io_add(struct disk_io *io, int fd, enum vmm_io_engine engine, struct disk_file *file, struct vmm_error *error)
{
	uint32_t slot = (uint32_t)__builtin_ctzll(~io->slots_taken);
	int result;

	if (engine == VMM_IO_ASYNC && need_engine(io, engine) < 0)
		engine = VMM_IO_SYNC;
	result = slot < DISK_MAX_FILES ? need_engine(io, engine) : -EMFILE;
	if (!result)
		result = io->engines[engine]->set_file(io->engines[engine], slot, fd);
	if (result < 0)
		return error_set(error, -result, "cannot set up disk IO: %s", error_text(-result));
	io->slots_taken |= BIT(slot);
	*file = (struct disk_file){ fd, engine, slot };
	return 0;
}

void disk_io_remove(struct disk_io *io, const struct disk_file *file)
{
	io->engines[file->engine]->set_file(io->engines[file->engine], file->slot, -1);
	io->slots_taken &= ~BIT(file->slot);
}

int disk_io_start(struct disk_io *io, struct thread_hook hook, struct vmm_error *error)
{
	io->started = true;
	return io->engines[VMM_IO_SYNC] ? disk_workers_start(io->engines[VMM_IO_SYNC], hook, error) : 0;
}

void disk_io_destroy(struct disk_io *io)
{
	for (size_t i = 0; io && i < ARRAY_SIZE(io->engines); i++)
		if (io->engines[i])
			io->engines[i]->destroy(io->engines[i]);
	free(io);
}
