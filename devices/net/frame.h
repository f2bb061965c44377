/* The frames of the metadata service, to and from plain data: ARP, and TCP over IPv4. */
#pragma once

#include <linux/if_ether.h>
#include <netinet/in.h>

#include "devices/net/tcp.h"

/* The Ethernet header and the longest IPv4 and TCP headers. */
#define FRAME_MAX_HEADERS (ETH_HLEN + 60 + 60)

/* The two ends of an exchange. Addresses and ports are in network order. */
struct frame_route {
	uint8_t guest_mac[ETH_ALEN];
	in_addr_t guest_address;
	in_addr_t own_address;
	in_port_t guest_port;
	in_port_t own_port;
};

enum frame_kind { FRAME_BROKEN, FRAME_UNUSUAL, FRAME_ARP_REQUEST, FRAME_TCP };

/* Whether a frame of that length is ARP or IPv4 for address, or may be. Looks at no more than FRAME_MAX_HEADERS. */
bool frame_is_for(const uint8_t *frame, size_t length, in_addr_t address);

/* Moves past the headers and cuts off any padding. Checksums are not verified: a guest may leave them to its device,
 * and there is no wire that could damage a frame. */
enum frame_kind frame_parse(struct iov *frame, struct frame_route *route, struct tcp_segment *segment);

/* Each fills frame, which has room for ETH_FRAME_LEN bytes, and returns its length. */
size_t frame_build_arp_reply(uint8_t *frame, const struct frame_route *route);
size_t frame_build_tcp(uint8_t *frame, const struct frame_route *route, const struct tcp_segment *segment,
		       struct iovec payload);
