/* The socket device (virtio 1.2, 5.10), whose host side is Unix stream sockets. */
#pragma once

#include "devices/virtio/device.h"

#define VSOCK_MAX_CONNECTIONS 1024

/* The credit of each connection: the most that we keep for a host socket that is not being read. */
#define VSOCK_WINDOW (128 * 1024U)

/* listener is a non-blocking socket that listens on config->uds_path and stays the caller's, or -1 if there is no
 * path. */
int vsock_create(const struct virtio_host *host, const struct vmm_vsock *config, int listener,
		 struct virtio_device **device, struct vmm_error *error);

/* IO thread. Makes a non-blocking stream socket the host's end of a connection, with no handshake. It takes fd over,
 * and closes it on failure. Returns 0, -EAGAIN if there are too many connections, or another negative errno. */
int vsock_adopt(struct virtio_device *device, enum vmm_vsock_direction direction, uint32_t port, int fd);
