/* A shared directory or file, as a virtio-fs device (virtio 1.2, 5.11). */
#pragma once

#include "devices/fs/server.h"
#include "devices/virtio/device.h"

/* fd is from fs_open_share. It stays the caller's, and must stay open for as long as the device lives. The device uses
 * at most max_descriptors for the guest's open files, and FS_SPARE_DESCRIPTORS for all else. */
#define FS_SPARE_DESCRIPTORS 32
int fs_device_create(const struct virtio_host *host, const struct vmm_share *config, int fd, uint32_t max_descriptors,
		     struct virtio_device **device, struct vmm_error *error);

struct fs_server *fs_device_server(struct virtio_device *device);
