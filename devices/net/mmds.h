/* The metadata service's end of the network: it answers ARP for one address, and joins each TCP connection to its
 * port 80 with a socket whose other end an HTTP server holds. A VM has one, with a port on each interface that offers
 * it. IO thread only, unless marked otherwise. */
#pragma once

#include "base/counters.h"
#include "devices/net/frame.h"

/* mmds_claims and mmds_input decide on this much of a frame's start, which must be a private copy. */
#define MMDS_HEAD_BYTES FRAME_MAX_HEADERS
#define MMDS_REPLIES 16

/* clang-format off */
#define MMDS_COUNTERS(X) \
	X(connections_created) X(connections_destroyed) X(rx_accepted) X(rx_accepted_err) X(rx_accepted_unusual) \
	X(rx_count) X(tx_bytes) X(tx_count) X(tx_errors) X(tx_frames)
/* clang-format on */

struct mmds;

/* An answer that belongs to no connection: a reset or, without flags, an ARP reply. */
struct mmds_reply {
	struct frame_route route;
	struct tcp_segment segment;
};

/* Starts zeroed, and then claims nothing. */
struct mmds_port {
	struct mmds *mmds;
	struct loop_task *wake;
	bool has_output; /* mmds_output is worth calling */
	uint32_t reply_count;
	struct mmds_reply replies[MMDS_REPLIES];
};

/* Control thread. The service lives until it is released and its last port has left. */
int mmds_create(struct loop *loop, in_addr_t address, struct mmds **created, struct vmm_error *error);
void mmds_release(struct mmds *mmds);

/* Control thread. wake is deferred when the port gets output other than by mmds_input. */
void mmds_join(struct mmds *mmds, struct mmds_port *port, struct loop_task *wake);
void mmds_leave(struct mmds_port *port);

/* Any thread. Does what vmm_mmds_open promises. */
int mmds_open(struct mmds *mmds, struct vmm_error *error);
const struct counters *mmds_counters(const struct mmds *mmds);

/* Whether a frame from the guest must go to mmds_input, and nowhere else. */
bool mmds_claims(const struct mmds_port *port, const uint8_t *frame, size_t length);
void mmds_input(struct mmds_port *port, struct iov *frame);

/* Builds the next frame for the guest in ETH_FRAME_LEN bytes. Returns its length, or 0 if there is none. */
size_t mmds_output(struct mmds_port *port, uint8_t *frame);
