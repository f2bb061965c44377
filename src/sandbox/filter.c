/*
 * passt turns the guest's packets into calls on the host's sockets, whatever their destination, so the guest could
 * reach every service that trusts the host itself. A frame therefore passes only if it is:
 *
 * - ARP or neighbour discovery, which passt answers itself;
 * - a DNS query to the address that passt forwards;
 * - an acknowledging TCP segment from a published port, with which passt opens no connection;
 * - or addressed to a unicast address that is neither special nor the host's, nor private unless that was asked for.
 *
 * The exceptions hold only for a packet with no options, extension headers or fragments, in which passt cannot find
 * the ports anywhere but where we did.
 *
 * When the guest sends UDP from a port, passt before mid-2024 binds that port on all of the host's addresses and hands
 * over whatever arrives there, the host's loopback traffic included. So a datagram comes in only from an address and
 * port to which the guest has sent one.
 */
#include "sandbox/filter.h"

#include <netinet/icmp6.h>
#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <string.h>

#define DNS_PORT 53
#define MAPPED_BITS 96

#define V4(a, b, c, d, bits)                                                                                           \
	{                                                                                                              \
		{ .s6_addr = { [10] = 0xff, 0xff, a, b, c, d } }, MAPPED_BITS + (bits)                                 \
	}
#define V6(bits, ...)                                                                                                  \
	{                                                                                                              \
		{ .s6_addr = { __VA_ARGS__ } }, bits                                                                   \
	}

enum reach { NEVER, PRIVATE, PUBLIC };

/* The first match decides (RFC 6890). */
static const struct {
	struct address_range range;
	enum reach reach;
} scopes[] = {
	{ V4(0, 0, 0, 0, 8), NEVER },
	{ V4(127, 0, 0, 0, 8), NEVER },
	{ V4(169, 254, 0, 0, 16), NEVER },
	{ V4(192, 0, 0, 0, 24), NEVER }, /* holds the guest's own subnet */
	{ V4(224, 0, 0, 0, 3), NEVER },
	{ V4(10, 0, 0, 0, 8), PRIVATE },
	{ V4(100, 64, 0, 0, 10), PRIVATE },
	{ V4(168, 63, 129, 16, 32), PRIVATE }, /* Azure's services for its own machines */
	{ V4(172, 16, 0, 0, 12), PRIVATE },
	{ V4(192, 168, 0, 0, 16), PRIVATE },
	{ V4(198, 18, 0, 0, 15), PRIVATE },
	{ V4(0, 0, 0, 0, 0), PUBLIC },
	{ V6(32, 0x20, 0x01, 0, 0), NEVER }, /* Teredo and 6to4 lead to an IPv4 address */
	{ V6(16, 0x20, 0x02), NEVER },
	{ V6(3, 0x20), PUBLIC },
	{ V6(7, 0xfc), PRIVATE },
};
static const struct address_range mapped = V4(0, 0, 0, 0, 0);
static const struct address_range nat64 = V6(MAPPED_BITS, 0, 0x64, 0xff, 0x9b);

struct packet {
	struct in6_addr source;
	struct in6_addr destination;
	uint8_t protocol;
	const uint8_t *payload;
	size_t length; /* 0 unless the payload is plainly where it seems */
};

static bool in_range(const struct address_range *range, const struct in6_addr *address)
{
	size_t bytes = range->bits / 8;
	int rest = range->bits % 8;

	return !memcmp(&range->start, address, bytes) &&
	       (!rest || !((range->start.s6_addr[bytes] ^ address->s6_addr[bytes]) >> (8 - rest)));
}

static struct in6_addr from_ipv4(const void *address)
{
	struct in6_addr result = mapped.start;

	memcpy(&result.s6_addr[MAPPED_BITS / 8], address, sizeof(struct in_addr));
	return result;
}

static bool is_host(const struct filter *filter, const struct in6_addr *address)
{
	size_t count = filter->host_count;

	for (size_t i = 0; i < count; i++)
		if (in_range(&filter->host[i], address))
			return true;
	return count == FILTER_HOST_RANGES;
}

void filter_add_host(struct filter *filter, int family, const void *address, uint8_t bits)
{
	struct address_range range = { from_ipv4(address), (uint8_t)(MAPPED_BITS + min_u64(bits, 32)) };
	size_t count = filter->host_count;

	if (family == AF_INET6) {
		memcpy(&range.start, address, sizeof(range.start));
		range.bits = (uint8_t)min_u64(bits, 128);
	}
	for (size_t i = 0; i < count; i++)
		if (filter->host[i].bits <= range.bits && in_range(&filter->host[i], &range.start))
			return;
	if (count < FILTER_HOST_RANGES) {
		filter->host[count] = range;
		filter->host_count = count + 1;
	}
}

static bool may_reach(const struct filter *filter, struct in6_addr address)
{
	struct address_range own_subnet = { filter->guest->address6, 64 };

	if (in_range(&nat64, &address))
		address = from_ipv4(&address.s6_addr[MAPPED_BITS / 8]);
	if (is_host(filter, &address) || (!in_range(&mapped, &address) && in_range(&own_subnet, &address)))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(scopes); i++)
		if (in_range(&scopes[i].range, &address))
			return scopes[i].reach == PUBLIC ||
			       (scopes[i].reach == PRIVATE && filter->settings->allow_private);
	return false;
}

static bool is_dns_query(const struct filter *filter, const struct packet *packet)
{
	struct in6_addr dns = from_ipv4(&filter->guest->dns);
	const struct in6_addr *dns6 = &filter->guest->dns6;
	struct udphdr udp;

	if (packet->protocol != IPPROTO_UDP || packet->length < sizeof(udp))
		return false;
	memcpy(&udp, packet->payload, sizeof(udp));
	return ntohs(udp.dest) == DNS_PORT &&
	       (IN6_ARE_ADDR_EQUAL(&packet->destination, &dns) ||
		(!IN6_IS_ADDR_UNSPECIFIED(dns6) && IN6_ARE_ADDR_EQUAL(&packet->destination, dns6)));
}

static bool is_published_reply(const struct filter *filter, const struct packet *packet)
{
	struct tcphdr tcp;

	if (packet->protocol != IPPROTO_TCP || packet->length < sizeof(tcp) || !in_range(&mapped, &packet->destination))
		return false;
	memcpy(&tcp, packet->payload, sizeof(tcp));
	for (size_t i = 0; i < filter->settings->port_count; i++)
		if (filter->settings->ports[i].guest == ntohs(tcp.source))
			return tcp.ack || (tcp.rst && !tcp.syn);
	return false;
}

static bool is_neighbour_discovery(const struct packet *packet)
{
	return packet->protocol == IPPROTO_ICMPV6 && !in_range(&mapped, &packet->destination) && packet->length &&
	       (*packet->payload == ND_NEIGHBOR_SOLICIT || *packet->payload == ND_NEIGHBOR_ADVERT);
}

static bool parse_ipv4(const uint8_t *data, size_t length, struct packet *packet)
{
	struct iphdr header;

	if (length < sizeof(header))
		return false;
	memcpy(&header, data, sizeof(header));
	if (header.version != 4 || header.ihl < sizeof(header) / 4 || ntohs(header.tot_len) < header.ihl * 4 ||
	    ntohs(header.tot_len) > length)
		return false;
	*packet = (struct packet){ from_ipv4(&header.saddr), from_ipv4(&header.daddr), header.protocol,
				   data + sizeof(header), 0 };
	if (header.ihl == sizeof(header) / 4 && !(ntohs(header.frag_off) & (IP_MF | IP_OFFMASK)))
		packet->length = ntohs(header.tot_len) - sizeof(header);
	return true;
}

static bool parse_ipv6(const uint8_t *data, size_t length, struct packet *packet)
{
	struct ip6_hdr header;

	if (length < sizeof(header))
		return false;
	memcpy(&header, data, sizeof(header));
	*packet = (struct packet){ header.ip6_src, header.ip6_dst, header.ip6_nxt, data + sizeof(header),
				   ntohs(header.ip6_plen) };
	return header.ip6_vfc >> 4 == 6 && packet->length <= length - sizeof(header) &&
	       !in_range(&mapped, &packet->source) && !in_range(&mapped, &packet->destination);
}

static uint16_t ether_type(const uint8_t *frame, size_t length)
{
	struct ethhdr header = { 0 };

	if (length >= sizeof(header))
		memcpy(&header, frame, sizeof(header));
	return ntohs(header.h_proto);
}

static bool parse_ip(const uint8_t *frame, size_t length, struct packet *packet)
{
	uint16_t type = ether_type(frame, length);

	if (type == ETH_P_IP)
		return parse_ipv4(frame + ETH_HLEN, length - ETH_HLEN, packet);
	return type == ETH_P_IPV6 && parse_ipv6(frame + ETH_HLEN, length - ETH_HLEN, packet);
}

/* Returns whether a UDP packet's flow is known. One from the guest makes it so. */
static bool track_flow(struct filter *filter, const struct packet *packet, bool from_guest)
{
	struct udp_flow flow, *bucket;
	struct udphdr udp;
	size_t place = 0;
	uint32_t hash = 0;

	if (packet->length < sizeof(udp))
		return false;
	memcpy(&udp, packet->payload, sizeof(udp));
	flow = from_guest ? (struct udp_flow){ packet->destination, udp.dest, udp.source }
			  : (struct udp_flow){ packet->source, udp.source, udp.dest };
	for (size_t i = 0; i < sizeof(flow); i++)
		hash = hash * 31 + ((const uint8_t *)&flow)[i];
	bucket = filter->flows[hash % FILTER_FLOW_BUCKETS];

	while (place < FILTER_FLOWS_PER_BUCKET && memcmp(&bucket[place], &flow, sizeof(flow)) != 0)
		place++;
	if (place == FILTER_FLOWS_PER_BUCKET && !from_guest)
		return false;
	memmove(bucket + 1, bucket, min_u64(place, FILTER_FLOWS_PER_BUCKET - 1) * sizeof(flow));
	bucket[0] = flow;
	return true;
}

bool filter_allows(void *context, const uint8_t *frame, size_t length)
{
	struct filter *filter = context;
	struct packet packet;

	if (!parse_ip(frame, length, &packet))
		return ether_type(frame, length) == ETH_P_ARP;
	if (is_neighbour_discovery(&packet) || is_published_reply(filter, &packet))
		return true;
	if (!is_dns_query(filter, &packet) && !may_reach(filter, packet.destination))
		return false;
	if (packet.protocol == IPPROTO_UDP)
		track_flow(filter, &packet, true);
	return true;
}

bool filter_admits(void *context, const uint8_t *frame, size_t length)
{
	struct packet packet;

	if (!parse_ip(frame, length, &packet))
		return ether_type(frame, length) == ETH_P_ARP;
	return packet.protocol != IPPROTO_UDP || track_flow(context, &packet, false);
}
