/*
 * A virtio device's life on the IO thread: activation, serving, reset and pause.
 *
 * Whenever a device has touched its queues, the finish task follows. It shows the driver the results, and then either
 * keeps polling the queues with kicks turned off, or turns them on and lets the thread sleep. A kick costs the guest an
 * exit and us a wake-up, so polling pays when the next request is near. Its window adapts: it doubles when a kick comes
 * that the longest window would have caught, and halves when one comes later than that. There is no polling while the
 * disk has a request: the kernel's thread that works on it may need this processor.
 */
#include "devices/virtio/device.h"

#include <linux/virtio_mmio.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"

#define POLL_MIN_NS (8 * NS_PER_US)
#define POLL_MAX_NS (64 * NS_PER_US)

#define TRANSPORT_FEATURES (BIT(VIRTIO_F_VERSION_1) | BIT(VIRTIO_RING_F_INDIRECT_DESC) | BIT(VIRTIO_RING_F_EVENT_IDX))

void virtio_schedule(struct virtio_device *device)
{
	loop_defer(device->host.loop, &device->serve_task);
}

static void publish(struct virtio_device *device)
{
	bool wanted = false;

	for (uint32_t i = 0; i < device->queue_count; i++)
		wanted |= virtq_publish(&device->queues[i]);
	/* A driver that has yet to ask for the last interrupt's cause will find these results too. */
	if (wanted && (device->unread_causes & VIRTIO_MMIO_INT_VRING))
		device->edge_withheld = true;
	else if (wanted)
		virtio_interrupt(device, VIRTIO_MMIO_INT_VRING);
}

/* An edge that met a masked line is lost, so a withheld one is raised after all before the device sleeps. */
static void release_edge(struct virtio_device *device)
{
	if (device->edge_withheld && device->unread_causes)
		irq_raise(device->irq);
	device->edge_withheld = false;
}

static void set_kicks(struct virtio_device *device, bool wanted)
{
	for (uint32_t i = 0; i < device->queue_count; i++)
		virtq_set_kicks(&device->queues[i], wanted);
	device->asleep = wanted;
}

static bool has_news(struct virtio_device *device)
{
	bool news = false;

	for (uint32_t i = 0; i < device->queue_count; i++)
		news |= virtq_has_news(&device->queues[i]);
	return news;
}

static void serve(struct virtio_device *device)
{
	if (!virtio_may_serve(device))
		return;
	if (device->asleep)
		set_kicks(device, false);
	device->serving = true;
	device->ops->serve(device);
	device->serving = false;
	publish(device);
	virtio_finish_soon(device);
}

static void on_serve(struct loop_task *task)
{
	serve(CONTAINER_OF(task, struct virtio_device, serve_task));
}

static bool is_polled(const struct virtio_device *device)
{
	return device->ops->polled && device->host.polling;
}

static bool keeps_polling(struct virtio_device *device)
{
	uint64_t now;

	if (!is_polled(device))
		return false;
	now = clock_now();
	if (device->worked)
		device->last_work = now;
	device->worked = false;
	return !device->in_flight && now - device->last_work < device->poll_ns;
}

static void adapt_polling(struct virtio_device *device)
{
	if (clock_now() - device->last_work < POLL_MAX_NS)
		device->poll_ns = min_u64(max_u64(2 * device->poll_ns, POLL_MIN_NS), POLL_MAX_NS);
	else
		device->poll_ns = device->poll_ns > POLL_MIN_NS ? device->poll_ns / 2 : 0;
}

static void on_finish(struct loop_task *task)
{
	struct virtio_device *device = CONTAINER_OF(task, struct virtio_device, finish_task);
	bool polls;

	publish(device);
	if (!virtio_may_serve(device))
		return;
	polls = keeps_polling(device);
	if (polls && device->asleep)
		set_kicks(device, false);
	if (has_news(device)) {
		serve(device);
	} else if (polls) {
		loop_defer(device->host.loop, task);
	} else if (!device->serve_task.queued) {
		release_edge(device);
		set_kicks(device, true);
		if (has_news(device))
			serve(device);
	}
}

void virtio_fail(struct virtio_device *device, const char *format, ...)
{
	char problem[160];
	va_list arguments;

	if (device->broken)
		return;
	va_start(arguments, format);
	vsnprintf(problem, sizeof(problem), format, arguments);
	va_end(arguments);
	virtio_warn(device, "%s; the device needs a reset", problem);
	counter_add(&device->transport_counters.driver_errors, 1);
	device->broken = true;

	pthread_mutex_lock(&device->lock);
	device->registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
	pthread_mutex_unlock(&device->lock);
	virtio_interrupt(device, VIRTIO_MMIO_INT_CONFIG); /* 2.1.2 */
}

static void clear_queue(struct virtio_device *device, uint32_t index)
{
	device->queues[index] = (struct virtq){ .device = device, .memory = device->host.memory };
}

static void clear_queues(struct virtio_device *device)
{
	for (uint32_t i = 0; i < VIRTIO_MAX_QUEUES; i++)
		clear_queue(device, i);
}

/* From the hand-over until the reset, only this thread changes what it reads of the registers. So it needs no lock. */
const char *virtio_activate(struct virtio_device *device, bool restored)
{
	const struct virtio_registers *registers = &device->registers;

	for (uint32_t i = 0; i < device->queue_count; i++) {
		const char *problem;

		if (!registers->queues[i].ready)
			continue;
		problem = virtq_activate(&device->queues[i], &registers->queues[i], registers->driver_features,
					 restored ? registers->queue_index[i] : 0);
		if (problem) {
			clear_queues(device);
			return problem;
		}
	}
	device->features = registers->driver_features;
	device->active = true;
	if (device->ops->activate)
		device->ops->activate(device, restored);
	return NULL;
}

static void finish_reset(struct virtio_device *device)
{
	device->active = false;
	if (device->ops->reset)
		device->ops->reset(device);
	clear_queues(device);
	device->features = 0;
	device->broken = false;

	pthread_mutex_lock(&device->lock);
	virtio_clear_registers(device);
	device->pending = 0;
	pthread_mutex_unlock(&device->lock);
	futex_wake(&device->pending);
}

/* The driver may free a ring once it has read QueueReady as 0 (4.2.2.1). The other queues go on. */
static void stop_queues(struct virtio_device *device, uint32_t pending)
{
	publish(device);
	pthread_mutex_lock(&device->lock);
	for (uint32_t i = 0; i < device->queue_count; i++) {
		if (!(pending & VIRTIO_PENDING_STOP(i)))
			continue;
		clear_queue(device, i);
		device->registers.queues[i].ready = 0;
		device->pending &= ~VIRTIO_PENDING_STOP(i);
	}
	pthread_mutex_unlock(&device->lock);
	futex_wake(&device->pending);
}

static void handle_pending(struct virtio_device *device)
{
	uint32_t pending = device->pending;

	if ((pending & VIRTIO_PENDING_ACTIVATE) && !(pending & VIRTIO_PENDING_RESET)) {
		const char *problem = virtio_activate(device, false);

		device->pending &= ~VIRTIO_PENDING_ACTIVATE;
		if (problem)
			virtio_fail(device, "%s", problem);
	}
	device->releasing = (pending & VIRTIO_PENDING_RELEASE) && device->in_flight;
	if (device->releasing)
		return;
	if (pending & VIRTIO_PENDING_RESET)
		finish_reset(device);
	else if (pending & VIRTIO_PENDING_RELEASE)
		stop_queues(device, pending);
}

static void on_kick(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct virtio_device *device = CONTAINER_OF(watch, struct virtio_device, kick);

	counter_add(&device->transport_counters.kicks, 1);
	handle_pending(device);
	if (is_polled(device) && device->asleep)
		adapt_polling(device);
	serve(device);
}

void virtio_io_begin(struct virtio_device *device)
{
	device->in_flight++;
}

/* The reset goes round the loop, so that it never happens underneath the device's own code. */
void virtio_io_end(struct virtio_device *device)
{
	if (!--device->in_flight && device->releasing)
		fd_signal(device->kick.fd);
}

void virtio_config_write(struct virtio_device *device, size_t offset, const void *bytes, size_t length)
{
	pthread_mutex_lock(&device->lock);
	if (memcmp(device->registers.config + offset, bytes, length) != 0) {
		memcpy(device->registers.config + offset, bytes, length);
		device->registers.config_generation++;
		if (device->handed_over)
			virtio_interrupt(device, VIRTIO_MMIO_INT_CONFIG);
	}
	pthread_mutex_unlock(&device->lock);
}

void virtio_config_read(struct virtio_device *device, size_t offset, void *bytes, size_t length)
{
	pthread_mutex_lock(&device->lock);
	memcpy(bytes, device->registers.config + offset, length);
	pthread_mutex_unlock(&device->lock);
}

static int make_own_loop(struct virtio_device *device, struct vmm_error *error)
{
	struct loop *loop = malloc(sizeof(*loop));
	int result = loop ? loop_init(loop, error) : error_no_memory(error);

	if (result < 0) {
		free(loop);
		return result;
	}
	loop->may_block = true;
	device->own_loop = loop;
	device->host.loop = loop;
	return loop_prepare(loop, *device->host.hook, error);
}

static int make_events(struct virtio_device *device, struct vmm_error *error)
{
	device->irq.fd = fd_event(NULL);
	if (device->irq.fd >= 0)
		device->kick.fd = fd_event(NULL);
	if (device->kick.fd < 0 || loop_watch(device->host.loop, &device->kick, EPOLLIN | EPOLLET) < 0)
		return error_errno(error, "cannot create the device's events");
	return 0;
}

int virtio_init(struct virtio_device *device, const struct virtio_host *host, struct vmm_error *error)
{
	int result = 0;

	device->host = *host;
	device->offered |= TRANSPORT_FEATURES;
	device->serve_task.run = on_serve;
	device->finish_task.run = on_finish;
	device->kick = (struct loop_watch){ .ready = on_kick, .fd = -1 };
	device->irq.fd = -1;
	device->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	clear_queues(device);

	if (device->blocks && host->hook)
		result = make_own_loop(device, error);
	if (!result)
		result = make_events(device, error);
	if (result < 0)
		virtio_destroy(device);
	return result;
}

void virtio_destroy(struct virtio_device *device)
{
	loop_close(device->host.loop, &device->kick);
	fd_close(&device->irq.fd);
	if (!device->own_loop)
		return;
	loop_stop(device->own_loop);
	loop_destroy(device->own_loop);
	free(device->own_loop);
}

void virtio_pause(struct virtio_device *device)
{
	device->paused = true;
}

void virtio_settle(struct virtio_device *device)
{
	if (device->ops->drain)
		device->ops->drain(device);
	handle_pending(device);
	publish(device);
}

/* A kick or an interrupt may have been on its way when a snapshot was taken, so both are assumed. */
void virtio_resume(struct virtio_device *device)
{
	device->paused = false;
	for (uint32_t i = 0; i < device->queue_count; i++)
		virtq_mark_dirty(&device->queues[i], &device->registers.queues[i]);
	if (device->unread_causes || device->registers.interrupt_status)
		irq_raise(device->irq);
	virtio_schedule(device);
}
