/*
 * A virtio driver on the host, for testing devices without KVM. It reaches a device as a guest would, through the
 * registers and the rings, and runs the event loop on the calling thread. It aborts when it is misused.
 */
#pragma once

#include "devices/virtio/device.h"

#define DRIVER_RAM_BYTES (64 * MIB)

struct driver_buffer {
	uint64_t address;
	uint32_t length;
	bool writable;
};

struct driver_queue {
	struct vring ring;
	struct virtq_settings settings;
	uint16_t next_available;
	uint16_t next_used;
	bool busy[VIRTQ_MAX_SIZE];
};

struct driver {
	struct memory memory;
	struct loop loop;
	struct log log;
	atomic_bool stop_waiting;
	struct virtio_host host; /* to create the device with */

	struct virtio_device *device;
	struct driver_queue queues[VIRTIO_MAX_QUEUES];
	uint64_t next_free;
	unsigned log_lines;
	char last_log[640];
};

struct driver *driver_create(void);

/* Takes the device over. */
void driver_attach(struct driver *driver, struct virtio_device *device);
void driver_destroy(struct driver *driver);

uint32_t driver_read(struct driver *driver, uint64_t offset);
void driver_write(struct driver *driver, uint64_t offset, uint32_t value);

/* Resets the device, accepts those of the features that it offers, and sets up every queue at full size.
 * driver_activate goes on to DRIVER_OK and runs the loop. */
void driver_negotiate(struct driver *driver, uint64_t features);
void driver_activate(struct driver *driver, uint64_t features);

/* Writes 0 to the status and runs the loop until that has taken effect. */
void driver_reset(struct driver *driver);

/* Zeroed guest memory that is never freed, and the host's view of it. */
uint64_t driver_allocate(struct driver *driver, size_t length);
void *driver_host(struct driver *driver, uint64_t address);

/* Posts a chain and returns its head. Kicks if the device has asked for that. */
uint16_t driver_post(struct driver *driver, unsigned queue, const struct driver_buffer *buffers, unsigned count);

/* Posts a head whose descriptors the caller has written. */
void driver_post_head(struct driver *driver, unsigned queue, uint16_t head);

/* Runs the loop until it has nothing to do right now. */
void driver_run(struct driver *driver);

/* Takes the next used element, running the loop for up to timeout_ms to get one. */
bool driver_take(struct driver *driver, unsigned queue, struct vring_used_elem *used, int timeout_ms);

bool driver_needs_reset(struct driver *driver);

/* Waits for the requests in flight. */
void driver_drain(struct driver *driver);

/* What the machine does for a pause and a resume. */
void driver_pause(struct driver *driver);
void driver_resume(struct driver *driver);

/* Pauses, saves the device and loads that into fresh, which takes its place, paused. The old one is destroyed. */
int driver_migrate(struct driver *driver, struct virtio_device *fresh, struct vmm_error *error);
