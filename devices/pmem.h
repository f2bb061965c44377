/* Persistent memory (virtio 1.2, 5.19): a host file in the guest's address space, and a queue to flush it. */
#pragma once

#include "devices/virtio/device.h"
#include "io/throttle.h"

/* Maps the image, which fd has open as config->read_only asks, and adds it to the host's memory. fd stays the
 * caller's, and must stay open for as long as the device lives. */
int pmem_create(const struct virtio_host *host, const struct vmm_pmem *config, int fd, struct virtio_device **device,
		struct vmm_error *error);

struct throttle *pmem_throttle(struct virtio_device *device);
