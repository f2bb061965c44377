/* What carries an interface's frames on the host. A packet is a struct virtio_net_hdr_v1 and then an Ethernet frame.
 * Nothing here blocks, and -EPIPE means that the other side is gone for good. */
#pragma once

#include <linux/if_ether.h>
#include <linux/virtio_net.h>

#include "base/error.h"
#include "base/iov.h"

#define NET_HEADER_BYTES sizeof(struct virtio_net_hdr_v1)
#define NET_MAX_FRAME (ETH_HLEN + 4 + 64 * KIB) /* with a VLAN tag, before segmentation */
#define NET_MAX_PACKET (NET_HEADER_BYTES + NET_MAX_FRAME)
#define NET_MAX_SEGMENTS 1024 /* IOV_MAX */

struct net_backend;

struct net_backend_ops {
	uint64_t offloads; /* the VIRTIO_NET_F_... that it can honour */

	/* Reads one packet into room, which holds NET_MAX_PACKET bytes. Returns its length or a negative errno. */
	ssize_t (*receive)(struct net_backend *backend, const struct iov *room);

	/* Takes one packet. After -EAGAIN, offer it again when fd is writable. -EPERM: the filter dropped it. */
	int (*send)(struct net_backend *backend, struct iov *packet);

	/* Ends a batch of sends, and may report that one of them failed after all. After -EAGAIN, call it again when fd
	 * is writable. */
	int (*flush)(struct net_backend *backend);

	/* Optional. From now on, produces only packets that a driver with these features understands. */
	int (*set_features)(struct net_backend *backend, uint64_t features);

	/* Optional. Releases what it holds beside its own block of memory. */
	void (*close)(struct net_backend *backend);
};

/* fd is borrowed. */
struct net_backend {
	const struct net_backend_ops *ops;
	int fd;
};

/* Each returns a new non-blocking descriptor that is fit for the matching create. */
int net_tap_open(const char *name, struct vmm_error *error);
int net_tap_adopt(int fd, struct vmm_error *error);
int net_stream_adopt(int fd, struct vmm_error *error);

/* Each works on config->fd, and returns NULL if there is no memory. */
struct net_backend *net_tap_create(const struct vmm_net *config);
struct net_backend *net_stream_create(const struct vmm_net *config);

/* Accepts NULL. */
void net_backend_destroy(struct net_backend *backend);

/* For the two adopters: a duplicate of fd, after which both are non-blocking. */
int net_backend_adopt(int fd, struct vmm_error *error);

/* Refuses a name that no tap can have. */
int net_tap_check_name(const char *name, struct vmm_error *error);
