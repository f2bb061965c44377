#include "io/loop.h"

#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/fd.h"

int loop_watch(struct loop *loop, struct loop_watch *watch, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.ptr = watch };
	int operation = EPOLL_CTL_MOD;

	if (events == watch->events)
		return 0;
	if (!watch->events)
		operation = EPOLL_CTL_ADD;
	if (!events) {
		operation = EPOLL_CTL_DEL;
		watch->events = 0;
		for (int i = 0; i < loop->batch_count; i++)
			if (loop->batch[i].data.ptr == watch)
				loop->batch[i].data.ptr = NULL;
	}
	if (epoll_ctl(loop->epoll, operation, watch->fd, &event) < 0)
		return -error_number();
	watch->events = events;
	return 0;
}

void loop_close(struct loop *loop, struct loop_watch *watch)
{
	loop_watch(loop, watch, 0);
	fd_close(&watch->fd);
}

void loop_defer(struct loop *loop, struct loop_task *task)
{
	if (task->queued)
		return;
	task->queued = true;
	task->next = NULL;
	*loop->tasks_end = task;
	loop->tasks_end = &task->next;
}

static void run_tasks(struct loop *loop)
{
	struct loop_task *next = loop->tasks;

	loop->tasks = NULL;
	loop->tasks_end = &loop->tasks;
	while (next) {
		struct loop_task *task = next;

		next = task->next;
		task->queued = false;
		task->run(task);
	}
}

void loop_disarm(struct loop *loop, struct loop_timer *timer)
{
	struct loop_timer **link = &loop->timers;

	if (!timer->deadline)
		return;
	while (*link != timer)
		link = &(*link)->next;
	*link = timer->next;
	timer->deadline = 0;
}

void loop_arm(struct loop *loop, struct loop_timer *timer, uint64_t deadline)
{
	struct loop_timer **link = &loop->timers;

	loop_disarm(loop, timer);
	timer->deadline = max_u64(deadline, 1);
	while (*link && (*link)->deadline <= timer->deadline)
		link = &(*link)->next;
	timer->next = *link;
	*link = timer;
}

/* A clock that is set too early is left alone: one needless wake-up is cheaper than a call for each change. */
static void set_clock(struct loop *loop)
{
	struct itimerspec setting = { 0 };

	if (!loop->timers || (loop->clock_deadline && loop->clock_deadline <= loop->timers->deadline))
		return;
	loop->clock_deadline = loop->timers->deadline;
	setting.it_value = clock_timespec(loop->clock_deadline);
	timerfd_settime(loop->clock.fd, TFD_TIMER_ABSTIME, &setting, NULL);
}

static void on_clock(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct loop *loop = CONTAINER_OF(watch, struct loop, clock);
	uint64_t now = clock_now();

	loop->clock_deadline = 0;
	while (loop->timers && loop->timers->deadline <= now) {
		struct loop_timer *timer = loop->timers;

		loop_disarm(loop, timer);
		timer->expired(timer);
	}
}

void loop_post(struct loop *loop, struct loop_task *task)
{
	pthread_mutex_lock(&loop->post_lock);
	if (!task->queued) {
		task->queued = true;
		task->next = loop->posted;
		loop->posted = task;
	}
	pthread_mutex_unlock(&loop->post_lock);
	fd_signal(loop->doorbell.fd);
}

static struct loop_task *take_posted(struct loop *loop)
{
	struct loop_task *task;

	pthread_mutex_lock(&loop->post_lock);
	task = loop->posted;
	if (task) {
		loop->posted = task->next;
		task->queued = false;
	}
	pthread_mutex_unlock(&loop->post_lock);
	return task;
}

/* For loop_call, ending the wait is all that it has to do. */
static void on_doorbell(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct loop *loop = CONTAINER_OF(watch, struct loop, doorbell);
	struct loop_task *task;

	while ((task = take_posted(loop)))
		task->run(task);
}

void loop_run_once(struct loop *loop, int timeout_ms)
{
	set_clock(loop);
	loop->batch_count = epoll_wait(loop->epoll, loop->batch, LOOP_BATCH, loop->tasks ? 0 : timeout_ms);
	for (int i = 0; i < loop->batch_count; i++) {
		struct loop_watch *watch = loop->batch[i].data.ptr;

		if (watch)
			watch->ready(watch, loop->batch[i].events);
	}
	loop->batch_count = 0;
	run_tasks(loop);
}

int loop_init(struct loop *loop, struct vmm_error *error)
{
	*loop = (struct loop){
		.tasks_end = &loop->tasks,
		.call_lock = PTHREAD_MUTEX_INITIALIZER,
		.post_lock = PTHREAD_MUTEX_INITIALIZER,
		.clock = { .ready = on_clock, .fd = -1 },
		.doorbell = { .ready = on_doorbell, .fd = -1 },
	};
	loop->epoll = epoll_create1(EPOLL_CLOEXEC);
	if (loop->epoll >= 0)
		loop->clock.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
	if (loop->clock.fd >= 0)
		loop->doorbell.fd = fd_event(NULL);

	/* Edge-triggered, so that neither has to be read. */
	if (loop->doorbell.fd < 0 || loop_watch(loop, &loop->clock, EPOLLIN | EPOLLET) < 0 ||
	    loop_watch(loop, &loop->doorbell, EPOLLIN | EPOLLET) < 0) {
		loop_destroy(loop);
		return error_errno(error, "cannot create the event loop");
	}
	return 0;
}

void loop_destroy(struct loop *loop)
{
	fd_close(&loop->doorbell.fd);
	fd_close(&loop->clock.fd);
	fd_close(&loop->epoll);
}

static void loop_main(struct thread *thread)
{
	struct loop *loop = CONTAINER_OF(thread, struct loop, thread);

	while (!loop->stopping) {
		if (loop->calling) {
			loop->call(loop->call_argument);
			loop->calling = 0;
			futex_wake(&loop->calling);
		} else if (loop->paused) {
			futex_wait(&loop->calling, 0, 0);
		} else {
			loop_run_once(loop, -1);
		}
	}
}

int loop_prepare(struct loop *loop, struct thread_hook hook, struct vmm_error *error)
{
	if (loop->may_block)
		loop->thread = (struct thread){ .name = "vmm_disk", .role = VMM_THREAD_WORKER, .run = loop_main };
	else
		loop->thread = (struct thread){ .name = "vmm_io", .role = VMM_THREAD_IO, .run = loop_main };
	return thread_prepare(&loop->thread, hook, error);
}

int loop_start(struct loop *loop, struct vmm_error *error)
{
	thread_release(&loop->thread);
	return thread_await(&loop->thread, error);
}

void loop_call(struct loop *loop, void (*function)(void *argument), void *argument)
{
	if (!thread_runs(&loop->thread)) {
		function(argument);
		return;
	}
	pthread_mutex_lock(&loop->call_lock);
	loop->call = function;
	loop->call_argument = argument;
	loop->calling = 1;
	futex_wake(&loop->calling);
	fd_signal(loop->doorbell.fd);
	while (loop->calling)
		futex_wait(&loop->calling, 1, 0);
	pthread_mutex_unlock(&loop->call_lock);
}

void loop_set_paused(struct loop *loop, bool paused)
{
	loop->paused = paused;
}

static void stop(void *argument)
{
	struct loop *loop = argument;

	loop->stopping = true;
}

void loop_stop(struct loop *loop)
{
	loop_call(loop, stop, loop);
	thread_join(&loop->thread);
	while (loop->timers)
		loop_disarm(loop, loop->timers);
}
