/* The virtio network device (virtio 1.2, 5.1). It has no state of its own to save: a frame that is on its way at a
 * snapshot is lost, as it might be on any network. */
#pragma once

#include "devices/net/backend.h"
#include "devices/net/mmds.h"
#include "devices/virtio/device.h"
#include "io/throttle.h"

enum { NET_RX_QUEUE, NET_TX_QUEUE, NET_QUEUES };

/* clang-format off */
#define NET_COUNTERS(X) \
	X(activate_fails) X(event_fails) X(no_rx_avail_buffer) X(rx_bytes_count) X(rx_count) X(rx_fails) \
	X(rx_packets_count) X(rx_rate_limiter_throttled) X(rx_tap_event_count) X(tap_read_fails) \
	X(tap_write_fails) X(tx_bytes_count) X(tx_count) X(tx_fails) X(tx_filtered_frames) X(tx_malformed_frames) \
	X(tx_packets_count) X(tx_rate_limiter_throttled) X(tx_spoofed_mac_count)
/* clang-format on */

struct net_counters {
	NET_COUNTERS(COUNTER_MEMBER)
};

struct net {
	struct virtio_device virtio;
	struct net_counters counters;
	struct throttle rx_throttle;
	struct throttle tx_throttle;
	uint8_t mac[ETH_ALEN];

	struct net_backend *backend;
	struct loop_watch watch;
	bool readable;  /* the backend may have a packet; it is not watched for more until it has run dry */
	bool congested; /* the backend takes nothing until it is writable */
	bool gone;

	struct mmds_port mmds;

	uint32_t large_expected; /* for how many more packets room for the largest is gathered */
	size_t held;             /* the length of the packet in spill that waits for buffers, or 0 */
	uint8_t spill[NET_MAX_PACKET];
};

/* Accepts six pairs of hexadecimal digits with colons between them. */
bool net_parse_mac(const char *text, uint8_t mac[ETH_ALEN]);

/* config has been checked, and its fd is open whatever the backend. mmds is the service to offer here, or NULL. The
 * device is freed through its ops. */
int net_create(const struct vmm_net *config, struct mmds *mmds, const struct virtio_host *host, struct net **created,
	       struct vmm_error *error);

/* How much one direction may do in a turn. */
struct net_turn {
	const counter_t *bytes;
	uint64_t byte_limit;
	uint32_t frames_left;
};

/* Within the device. A turn counts the frames for which it is asked, and the growth of the counter of their bytes. When
 * it is over, the next one has been scheduled. */
struct net_turn net_turn_begin(const struct net *net, const counter_t *bytes);
bool net_turn_goes_on(struct net *net, struct net_turn *turn);

/* One turn's work in each direction, and the end of the backend. */
void net_receive(struct net *net);
void net_transmit(struct net *net);
void net_lose_backend(struct net *net);
