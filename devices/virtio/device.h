/*
 * A virtio device and its MMIO transport (virtio 1.2, 4.2).
 *
 * A device embeds struct virtio_device and fills in struct virtio_ops. All of its code runs on the IO thread, or on
 * the control thread before that starts or after it ends; the control thread reaches a running one by loop_call. vCPUs
 * only ever touch the transport's registers, including its copy of the configuration space.
 *
 * A device that blocks has a loop and a thread of its own, which for that device take the IO thread's place.
 */
#pragma once

#include <linux/virtio_config.h>

#include "base/counters.h"
#include "base/log.h"
#include "bus/bus.h"
#include "bus/irq.h"
#include "devices/virtio/queue.h"
#include "io/loop.h"
#include "state/state.h"

#define VIRTIO_MAX_QUEUES 5
#define VIRTIO_MAX_CONFIG 64
#define VIRTIO_MMIO_BYTES (4 * KIB)

/* How many chains a device takes from a queue in one turn. With more to do, it calls virtio_schedule. */
#define VIRTIO_BUDGET 64

struct virtio_ops {
	uint32_t id;                     /* VIRTIO_ID_... */
	const struct state_table *state; /* relative to the struct virtio_device, so embed that first; may be NULL */
	bool state_is_optional;          /* snapshots of an earlier release have none */
	bool polled;                     /* latency matters: spin briefly on its busy queues */

	/* Looks at every queue and does what can be done. Called after a kick, activation, a resume and
	 * virtio_schedule, and only while the device is active. It may be called for nothing. */
	void (*serve)(struct virtio_device *device);

	/* Optional. The driver is ready, and device->features holds what it accepted. With restored, the state has just
	 * been loaded from a snapshot and the VM is paused: leave guest memory alone until serve. */
	void (*activate)(struct virtio_device *device, bool restored);

	/* Optional. Back to the state before activation. No request is in flight. */
	void (*reset)(struct virtio_device *device);

	/* Optional. For a pause: blocks until no request is in flight. */
	void (*drain)(struct virtio_device *device);

	/* Optional. Control thread, while paused. Makes what the guest has written last as long as a snapshot does.
	 * Returns 0 or a negative errno, and keeps a failure in the device's state until the guest has seen it. */
	int (*sync)(struct virtio_device *device);

	/* Optional. Control thread, while paused. In place of state, for what no table of fields can hold. */
	int (*save)(struct virtio_device *device, struct state_writer *writer, struct vmm_error *error);
	int (*load)(struct virtio_device *device, struct state_reader reader, struct vmm_error *error);

	/* Frees the device, after virtio_destroy. The IO thread has ended. */
	void (*destroy)(struct virtio_device *device);
};

#define VIRTIO_COUNTERS(X) X(driver_errors) X(kicks) X(interrupts)

/* What a machine lends to its devices. */
struct virtio_host {
	struct memory *memory;
	struct loop *loop;
	const struct thread_hook *hook;    /* for threads of their own; NULL in a test that runs the loop itself */
	const struct vmm_options *options; /* may be NULL */
	const struct log *log;
	const atomic_bool *stop_waiting; /* a vCPU that waits for a reset gives up when this is set */
	bool polling;
};

/* The registers, as they are saved. */
struct virtio_registers {
	uint32_t status;
	uint32_t device_features_select;
	uint32_t driver_features_select;
	uint32_t queue_select;
	uint32_t config_generation;
	uint64_t driver_features;
	struct virtq_settings queues[VIRTIO_MAX_QUEUES];
	uint16_t queue_index[VIRTIO_MAX_QUEUES]; /* only for a snapshot */
	uint32_t interrupt_status; /* read and not yet acknowledged; in a snapshot, the unread causes too */
	uint8_t config[VIRTIO_MAX_CONFIG];
};

struct virtio_device {
	/* Set by the device before virtio_init. */
	const struct virtio_ops *ops;
	char name[80];    /* for the log: "drive rootfs" */
	uint64_t offered; /* its own feature bits; the transport adds those of the ring */
	uint32_t queue_count;
	bool blocks;              /* virtio_init is to point host.loop at a loop of its own */
	uint64_t config_writable; /* a bit for each byte of the configuration that the driver may write */
	struct counters counters;

	/* For the device to use. */
	struct virtio_host host;
	struct virtq queues[VIRTIO_MAX_QUEUES];
	uint64_t features;
	bool active;
	struct loop_task serve_task; /* to give to a throttle */
	struct log_limit log_limit;

	/* The transport's own. */
	struct loop *own_loop; /* or NULL. The machine starts, pauses and stops it. */
	struct irq irq;
	struct loop_watch kick;
	struct loop_task finish_task;
	uint64_t poll_ns;
	uint64_t last_work;
	bool serving;
	bool worked;
	bool asleep;
	bool edge_withheld;
	uint32_t in_flight;
	bool releasing; /* the driver wants a queue or the whole device back, and requests are still in flight */
	bool broken;
	bool paused;
	struct {
		VIRTIO_COUNTERS(COUNTER_MEMBER)
	} transport_counters;

	pthread_mutex_t lock; /* guards the next three */
	struct virtio_registers registers;
	bool handed_over; /* the IO thread has the queues, or is about to */
	bool probed;
	_Atomic uint32_t unread_causes; /* of interrupts */
	_Atomic uint32_t pending;       /* what a vCPU has asked of the IO thread */
};

/* ---- For devices ---- */

/* After a failure there is nothing to destroy. */
int virtio_init(struct virtio_device *device, const struct virtio_host *host, struct vmm_error *error);
void virtio_destroy(struct virtio_device *device);

static inline bool virtio_has(const struct virtio_device *device, uint32_t feature)
{
	return device->features & BIT(feature);
}

/* Has serve called soon. */
void virtio_schedule(struct virtio_device *device);

/* The driver broke a rule: logs why, asks it for a reset, and takes no more chains until then. Chains that the device
 * holds may simply be dropped. */
void virtio_fail(struct virtio_device *device, const char *format, ...) PRINTF(2, 3);

/* Logs a backend's trouble under the device's name, at a bounded rate. */
#define virtio_warn(device, format, ...)                                                                               \
	log_limited((device)->host.log, &(device)->log_limit, "%s: " format, (device)->name, ##__VA_ARGS__)

/* Bracket a request that keeps its chain beyond the current handler. A reset waits for it, and so does a queue that
 * is stopped. */
void virtio_io_begin(struct virtio_device *device);
void virtio_io_end(struct virtio_device *device);

/* The configuration space, which snapshots keep. Writing tells an active driver, if anything changed. */
void virtio_config_write(struct virtio_device *device, size_t offset, const void *bytes, size_t length);
void virtio_config_read(struct virtio_device *device, size_t offset, void *bytes, size_t length);

/* ---- For the machine ---- */

struct bus_range virtio_bus_range(struct virtio_device *device, uint64_t base);

/* Any thread. Whether the guest has ever touched a register. */
bool virtio_was_probed(struct virtio_device *device);

/* IO thread. Pausing stops the taking of chains. virtio_settle waits for the requests in flight and finishes what is
 * half done, so that the rings and the registers tell the whole state. */
void virtio_pause(struct virtio_device *device);
void virtio_settle(struct virtio_device *device);
void virtio_resume(struct virtio_device *device);

/* While paused. Sync first: see virtio_ops. */
int virtio_sync(struct virtio_device *device);
int virtio_save(struct virtio_device *device, struct state_writer *writer, struct vmm_error *error);

/* On a new device, before the IO thread starts. Activates it by the same checks as a driver would meet. */
int virtio_load(struct virtio_device *device, struct state_reader reader, struct vmm_error *error);

/* ---- Within the transport ---- */

/* Bits of pending. */
#define VIRTIO_PENDING_ACTIVATE 1U
#define VIRTIO_PENDING_RESET 2U
#define VIRTIO_PENDING_STOP(queue) (4U << (queue))
#define VIRTIO_PENDING_RELEASE (~VIRTIO_PENDING_ACTIVATE) /* a reset, or any stop */

static inline bool virtio_may_serve(const struct virtio_device *device)
{
	return device->active && !device->broken && !device->releasing && !device->paused;
}

/* After serve, the finish task comes behind the tasks that the device has deferred, so that it sees their results. */
static inline void virtio_finish_soon(struct virtio_device *device)
{
	if (!device->serving)
		loop_defer(device->host.loop, &device->finish_task);
}

/* Makes the queues live as the registers describe them. Returns NULL, or what is wrong with them. */
const char *virtio_activate(struct virtio_device *device, bool restored);

/* Any thread. bits are VIRTIO_MMIO_INT_... */
void virtio_interrupt(struct virtio_device *device, uint32_t bits);

/* With the lock held. Puts the registers, but for the configuration space, back as they were at first. */
void virtio_clear_registers(struct virtio_device *device);
