/* The memory balloon (virtio 1.2, 5.5), with statistics, free page hinting and free page reporting. */
#pragma once

#include "devices/virtio/device.h"

/* The configuration space counts pages in 32 bits. */
#define BALLOON_MAX_MIB (UINT32_MAX / (MIB / PAGE_BYTES))

/* The most page numbers in one request; Linux sends 256. */
#define BALLOON_MAX_PAGES 1024

int balloon_create(const struct virtio_host *host, const struct vmm_balloon *config, struct virtio_device **device,
		   struct vmm_error *error);

/* IO thread, all three. The first applies amount_mib and stats_polling_interval_s. */
void balloon_configure(struct virtio_device *device, const struct vmm_balloon *config);
void balloon_hint(struct virtio_device *device, enum vmm_hinting command);
void balloon_status(struct virtio_device *device, struct vmm_balloon_status *status);
