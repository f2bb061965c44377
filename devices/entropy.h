/* The entropy device (virtio 1.2, 5.4): the host's getrandom, behind a rate limiter. */
#pragma once

#include "devices/virtio/device.h"
#include "io/throttle.h"

/* Drivers ask for a few dozen bytes. One that asks for more than this at once is taken to be broken. */
#define ENTROPY_MAX_REQUEST (64 * KIB)

int entropy_create(const struct virtio_host *host, const struct vmm_entropy *config, struct virtio_device **device,
		   struct vmm_error *error);

struct throttle *entropy_throttle(struct virtio_device *device);
