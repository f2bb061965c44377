/* Ethernet frames that carry IP, to and from plain data. Checksums are written but not verified: there is no wire that
 * could damage a frame. */
#pragma once

#include <vmm.h>

#include "sandbox/net/address.h"

#define PACKET_MAX_HEADERS (14 + 40 + 20) /* of those that packet_build makes */

/* Numbers are in the host's order. */
struct packet {
	struct in6_addr source, destination;
	uint8_t protocol;
	/* The rest is set only in a plain packet: one with no IP options, extension headers or fragments, and with a
	 * sound header of TCP, UDP or ICMP. In any other, passt might not find the ports where we would. */
	bool is_plain;
	uint16_t source_port, destination_port;
	uint32_t sequence, acknowledged;
	uint8_t flags;       /* TCP's TH_... */
	const uint8_t *data; /* after the header of TCP or UDP; for ICMP, the whole message */
	size_t length;
};

uint16_t packet_ether_type(const struct vmm_frame *frame);

/* Returns false unless the frame holds a sound header of IPv4 or IPv6. */
bool packet_parse(const struct vmm_frame *frame, struct packet *packet);

static inline bool packet_is(const struct packet *packet, uint8_t protocol)
{
	return packet->is_plain && packet->protocol == protocol;
}

/* Writes the addresses, sequence numbers and flags of a plain packet of TCP or UDP back into its frame. */
void packet_store(const struct packet *packet, struct vmm_frame *frame);

/* Writes all of a frame but its two MAC addresses, and returns its length. */
size_t packet_build(const struct packet *packet, uint8_t *bytes);

/* Makes the frame's reply a UDP datagram with that data, back to the packet's sender. */
void packet_answer(const struct packet *packet, struct vmm_frame *frame, const uint8_t *data, size_t length);

/* Makes the frame's reply a TCP reset, or else the ICMP error "administratively prohibited" from router. Returns false,
 * with no reply, for a packet that must not get one: a reset, an ICMP error, a later fragment or a multicast. */
bool packet_refuse(const struct packet *packet, struct vmm_frame *frame, const struct in6_addr *router);
