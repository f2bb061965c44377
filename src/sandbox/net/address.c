#include "sandbox/net/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#define MAPPED_BITS (8 * ADDRESS_IPV4_OFFSET)

/* clang-format off */
#define V4(a, b, c, d, bits) { { .s6_addr = { [10] = 0xff, 0xff, a, b, c, d } }, MAPPED_BITS + (bits) }
#define V6(bits, ...) { { .s6_addr = { __VA_ARGS__ } }, bits }
/* clang-format on */

/* The first match decides (RFC 6890). What matches none is special too. */
static const struct {
	struct address_range range;
	enum address_scope scope;
} blocks[] = {
	{ V4(0, 0, 0, 0, 8), ADDRESS_SPECIAL },
	{ V4(127, 0, 0, 0, 8), ADDRESS_SPECIAL },
	{ V4(169, 254, 0, 0, 16), ADDRESS_SPECIAL },
	{ V4(192, 0, 0, 0, 24), ADDRESS_SPECIAL }, /* holds the guest's own subnet */
	{ V4(224, 0, 0, 0, 3), ADDRESS_SPECIAL },
	{ V4(10, 0, 0, 0, 8), ADDRESS_PRIVATE },
	{ V4(100, 64, 0, 0, 10), ADDRESS_PRIVATE },
	{ V4(168, 63, 129, 16, 32), ADDRESS_PRIVATE }, /* Azure's services for its own machines */
	{ V4(172, 16, 0, 0, 12), ADDRESS_PRIVATE },
	{ V4(192, 168, 0, 0, 16), ADDRESS_PRIVATE },
	{ V4(198, 18, 0, 0, 15), ADDRESS_PRIVATE },
	{ V4(0, 0, 0, 0, 0), ADDRESS_PUBLIC },
	{ V6(127, 0), ADDRESS_SPECIAL },
	{ V6(32, 0x20, 0x01, 0, 0), ADDRESS_SPECIAL }, /* Teredo and 6to4 lead to an IPv4 address */
	{ V6(16, 0x20, 0x02), ADDRESS_SPECIAL },
	{ V6(64, 0xfd, 0x76, 0x6d, 0x6d), ADDRESS_SPECIAL }, /* the guest's own subnet */
	{ V6(7, 0xfe), ADDRESS_SPECIAL },
	{ V6(3, 0x20), ADDRESS_PUBLIC },
	{ V6(7, 0xfc), ADDRESS_PRIVATE },
};

struct in6_addr address_from_ipv4(const void *bytes)
{
	struct in6_addr address = { .s6_addr = { [10] = 0xff, 0xff } };

	memcpy(&address.s6_addr[ADDRESS_IPV4_OFFSET], bytes, sizeof(struct in_addr));
	return address;
}

struct address_range address_range_of(int family, const void *bytes, uint8_t bits)
{
	struct address_range range = { .bits = (uint8_t)min_u64(bits, 128) };

	if (family == AF_INET)
		return (struct address_range){ address_from_ipv4(bytes), (uint8_t)(MAPPED_BITS + min_u64(bits, 32)) };
	memcpy(&range.start, bytes, sizeof(range.start));
	return range;
}

bool address_in(const struct address_range *range, const struct in6_addr *address)
{
	size_t bytes = range->bits / 8;
	int rest = range->bits % 8;

	if (address_is_ipv4(&range->start) != address_is_ipv4(address) || memcmp(&range->start, address, bytes) != 0)
		return false;
	return !rest || !((range->start.s6_addr[bytes] ^ address->s6_addr[bytes]) >> (8 - rest));
}

struct in6_addr address_behind_nat64(const struct in6_addr *address)
{
	static const struct address_range nat64 = V6(MAPPED_BITS, 0, 0x64, 0xff, 0x9b);

	return address_in(&nat64, address) ? address_from_ipv4(&address->s6_addr[ADDRESS_IPV4_OFFSET]) : *address;
}

enum address_scope address_scope(const struct in6_addr *address)
{
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		if (address_in(&blocks[i].range, address))
			return blocks[i].scope;
	return ADDRESS_SPECIAL;
}

bool address_range_within(const struct address_range *range, enum address_scope scope)
{
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		if (blocks[i].range.bits <= range->bits && address_in(&blocks[i].range, &range->start))
			return blocks[i].scope == scope;
	return false;
}

bool address_is_loopback(const struct in6_addr *address)
{
	static const struct address_range loopback = V4(127, 0, 0, 0, 8);

	return address_in(&loopback, address) || IN6_IS_ADDR_LOOPBACK(address);
}

bool address_is_unicast(const struct in6_addr *address)
{
	static const struct address_range others[] = {
		V4(0, 0, 0, 0, 8),
		V4(224, 0, 0, 0, 3),
		V6(128, 0),
		V6(8, 0xff),
	};

	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		if (address_in(&others[i], address))
			return false;
	return true;
}

bool address_parse(const char *text, struct in6_addr *address)
{
	struct in_addr ipv4;

	if (inet_pton(AF_INET, text, &ipv4) != 1)
		return inet_pton(AF_INET6, text, address) == 1 && !address_is_ipv4(address);
	*address = address_from_ipv4(&ipv4);
	return true;
}

const char *address_format(const struct in6_addr *address, uint16_t port, char text[ADDRESS_TEXT_BYTES])
{
	bool is_ipv4 = address_is_ipv4(address);
	char plain[INET6_ADDRSTRLEN];

	inet_ntop(is_ipv4 ? AF_INET : AF_INET6, &address->s6_addr[is_ipv4 ? ADDRESS_IPV4_OFFSET : 0], plain,
		  sizeof(plain));
	if (port)
		snprintf(text, ADDRESS_TEXT_BYTES, is_ipv4 ? "%s:%u" : "[%s]:%u", plain, port);
	else
		snprintf(text, ADDRESS_TEXT_BYTES, "%s", plain);
	return text;
}
