/* A guest's side of the vsock device, packet by packet, with the device's listener in a folder of its own. */
#pragma once

#include <linux/virtio_vsock.h>

#include "devices/vsock/vsock.h"
#include "driver.h"

#define GUEST_CID 7
#define GUEST_BUFFER (256 * 1024U)
#define GUEST_RX_PAYLOAD 4000

enum { VSOCK_RX, VSOCK_TX, VSOCK_EVENTS };

struct vsock_guest {
	struct driver *driver;
	char folder[32];
	char path[48];
	int listener;
	uint64_t rx_buffers[VIRTQ_MAX_SIZE]; /* by head */
	uint64_t tx_buffer;
	uint8_t payload[GUEST_RX_PAYLOAD]; /* of the packet received last */
};

/* One connection, as the guest and the host's program see it. */
struct link {
	int fd; /* non-blocking */
	uint32_t host_port;
	uint32_t guest_port;
	uint32_t buffer;   /* the guest's buf_alloc */
	uint32_t consumed; /* its fwd_cnt */
};

/* The device is not yet active. */
struct vsock_guest *vsock_guest_create(void);
void vsock_guest_destroy(struct vsock_guest *guest);

/* Activates the device and posts that many receive buffers, each of which is posted again when it has been used. */
void vsock_guest_start(struct vsock_guest *guest, uint32_t buffers);
void vsock_guest_post(struct vsock_guest *guest, uint32_t buffers);

/* Moves the device through a snapshot and resumes it. */
void vsock_guest_restore(struct vsock_guest *guest);

struct virtio_vsock_hdr link_header(const struct link *link, uint16_t operation);
void vsock_guest_send(struct vsock_guest *guest, struct virtio_vsock_hdr header, const void *payload);
bool vsock_guest_receive(struct vsock_guest *guest, struct virtio_vsock_hdr *header);

void link_send(struct vsock_guest *guest, const struct link *link, uint16_t operation, uint32_t flags);
void link_write(struct vsock_guest *guest, const struct link *link, const void *data, uint32_t length);

/* The next packet must be that one. */
struct virtio_vsock_hdr link_expect(struct vsock_guest *guest, const struct link *link, uint16_t operation);

/* Connects to the device's listener and writes that. */
int vsock_guest_dial(struct vsock_guest *guest, const char *text);

/* The next packet must be a request, which the guest accepts. */
struct link link_accept(struct vsock_guest *guest, int fd);

/* A connection from the host to that port, with the handshake done. */
struct link link_open(struct vsock_guest *guest, uint32_t port);
