/* IP addresses of both versions as one type, and what kind of place each leads to. IPv4 is held as ::ffff:a.b.c.d. */
#pragma once

#include <netinet/in.h>

#include "base/util.h"

#define ADDRESS_IPV4_OFFSET 12
#define ADDRESS_TEXT_BYTES sizeof("[ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255]:65535")

struct address_range {
	struct in6_addr start;
	uint8_t bits;
};

enum address_scope {
	ADDRESS_SPECIAL, /* loopback, link-local, multicast, reserved and the like */
	ADDRESS_PRIVATE,
	ADDRESS_PUBLIC,
};

static inline bool address_equal(const struct in6_addr *one, const struct in6_addr *other)
{
	return IN6_ARE_ADDR_EQUAL(one, other);
}

static inline bool address_is_ipv4(const struct in6_addr *address)
{
	return IN6_IS_ADDR_V4MAPPED(address);
}

/* Takes four bytes in network order. */
struct in6_addr address_from_ipv4(const void *bytes);

/* bits counts within the family's own address. */
struct address_range address_range_of(int family, const void *bytes, uint8_t bits);

/* A range of IPv6 holds no IPv4 address. */
bool address_in(const struct address_range *range, const struct in6_addr *address);

/* Where a NAT64 gateway would send it (RFC 6052). Any other address stands for itself. */
struct in6_addr address_behind_nat64(const struct in6_addr *address);

enum address_scope address_scope(const struct in6_addr *address);

/* Whether the whole range lies in one of the blocks that make up that scope. */
bool address_range_within(const struct address_range *range, enum address_scope scope);

bool address_is_loopback(const struct in6_addr *address);

/* Whether it can name a single machine. */
bool address_is_unicast(const struct in6_addr *address);

bool address_parse(const char *text, struct in6_addr *address);

/* With the port unless that is 0. Returns text. */
const char *address_format(const struct in6_addr *address, uint16_t port, char text[ADDRESS_TEXT_BYTES]);
