#include "sandbox/net/packet.h"

#include <net/ethernet.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <string.h>

#define HOP_LIMIT 64
#define ICMP_HEADER_BYTES 8
/* An error quotes as much of the packet as keeps it within these (RFC 1812 4.3.2.3, RFC 4443 2.4). */
#define ICMP_MAX_BYTES (576 - sizeof(struct iphdr))
#define ICMP6_MAX_BYTES (1280 - sizeof(struct ip6_hdr))

static void put16(uint8_t *bytes, size_t value)
{
	bytes[0] = (uint8_t)(value >> 8);
	bytes[1] = (uint8_t)value;
}

static size_t ip_header_length(const struct packet *packet)
{
	return address_is_ipv4(&packet->source) ? sizeof(struct iphdr) : sizeof(struct ip6_hdr);
}

static uint8_t own_icmp(const struct packet *packet)
{
	return address_is_ipv4(&packet->source) ? IPPROTO_ICMP : IPPROTO_ICMPV6;
}

uint16_t packet_ether_type(const struct vmm_frame *frame)
{
	struct ethhdr header = { 0 };

	if (frame->length >= sizeof(header))
		memcpy(&header, frame->bytes, sizeof(header));
	return ntohs(header.h_proto);
}

static void take_data(struct packet *packet, const uint8_t *bytes, size_t length)
{
	packet->is_plain = true;
	packet->data = bytes;
	packet->length = length;
}

static void parse_tcp(const uint8_t *bytes, size_t length, struct packet *packet)
{
	size_t header_length;
	struct tcphdr tcp;

	if (length < sizeof(tcp))
		return;
	memcpy(&tcp, bytes, sizeof(tcp));
	header_length = (size_t)tcp.th_off * 4;
	if (header_length < sizeof(tcp) || header_length > length)
		return;
	packet->source_port = ntohs(tcp.th_sport);
	packet->destination_port = ntohs(tcp.th_dport);
	packet->sequence = ntohl(tcp.th_seq);
	packet->acknowledged = ntohl(tcp.th_ack);
	packet->flags = tcp.th_flags;
	take_data(packet, bytes + header_length, length - header_length);
}

/* passt goes by the length in the IP header, so the two must agree. */
static void parse_udp(const uint8_t *bytes, size_t length, struct packet *packet)
{
	struct udphdr udp;

	if (length < sizeof(udp))
		return;
	memcpy(&udp, bytes, sizeof(udp));
	if (ntohs(udp.uh_ulen) != length)
		return;
	packet->source_port = ntohs(udp.uh_sport);
	packet->destination_port = ntohs(udp.uh_dport);
	take_data(packet, bytes + sizeof(udp), length - sizeof(udp));
}

static void parse_payload(const uint8_t *bytes, size_t length, struct packet *packet)
{
	if (packet->protocol == IPPROTO_TCP)
		parse_tcp(bytes, length, packet);
	else if (packet->protocol == IPPROTO_UDP)
		parse_udp(bytes, length, packet);
	else if (packet->protocol == own_icmp(packet) && length >= ICMP_HEADER_BYTES)
		take_data(packet, bytes, length);
}

static bool parse_ipv4(const uint8_t *bytes, size_t length, struct packet *packet)
{
	struct iphdr ip;

	if (length < sizeof(ip))
		return false;
	memcpy(&ip, bytes, sizeof(ip));
	if (ip.version != IPVERSION || ip.ihl < sizeof(ip) / 4 || ntohs(ip.tot_len) < ip.ihl * 4 ||
	    ntohs(ip.tot_len) > length)
		return false;
	*packet = (struct packet){ .source = address_from_ipv4(&ip.saddr),
				   .destination = address_from_ipv4(&ip.daddr),
				   .protocol = ip.protocol };
	if (ip.ihl == sizeof(ip) / 4 && !(ntohs(ip.frag_off) & (IP_MF | IP_OFFMASK)))
		parse_payload(bytes + sizeof(ip), ntohs(ip.tot_len) - sizeof(ip), packet);
	return true;
}

static bool parse_ipv6(const uint8_t *bytes, size_t length, struct packet *packet)
{
	struct ip6_hdr ip;

	if (length < sizeof(ip))
		return false;
	memcpy(&ip, bytes, sizeof(ip));
	if (ip.ip6_vfc >> 4 != 6 || ntohs(ip.ip6_plen) > length - sizeof(ip) || address_is_ipv4(&ip.ip6_src) ||
	    address_is_ipv4(&ip.ip6_dst))
		return false;
	*packet = (struct packet){ .source = ip.ip6_src, .destination = ip.ip6_dst, .protocol = ip.ip6_nxt };
	parse_payload(bytes + sizeof(ip), ntohs(ip.ip6_plen), packet);
	return true;
}

bool packet_parse(const struct vmm_frame *frame, struct packet *packet)
{
	uint16_t type = packet_ether_type(frame);

	if (type == ETH_P_IP)
		return parse_ipv4(frame->bytes + ETH_HLEN, frame->length - ETH_HLEN, packet);
	return type == ETH_P_IPV6 && parse_ipv6(frame->bytes + ETH_HLEN, frame->length - ETH_HLEN, packet);
}

/* RFC 1071. */
static size_t add_up(const uint8_t *bytes, size_t length)
{
	size_t sum = 0;

	for (size_t i = 0; i < length; i++)
		sum += i % 2 ? bytes[i] : (size_t)bytes[i] << 8;
	return sum;
}

/* Of the two forms of zero it writes all ones, since UDP takes the other for no checksum. */
static void put_checksum(uint8_t *bytes, size_t length, size_t field, size_t sum)
{
	put16(bytes + field, 0);
	sum += add_up(bytes, length);
	while (sum > UINT16_MAX)
		sum = (sum & UINT16_MAX) + (sum >> 16);
	put16(bytes + field, sum == UINT16_MAX ? sum : ~sum);
}

/* Writes what packet_store may change, and the checksums, around a payload of that length. */
static void finish(const struct packet *packet, uint8_t *ip, size_t length)
{
	bool is_ipv4 = address_is_ipv4(&packet->source);
	size_t skipped = is_ipv4 ? ADDRESS_IPV4_OFFSET : 0, size = sizeof(struct in6_addr) - skipped;
	uint8_t *payload = ip + ip_header_length(packet);
	uint8_t *addresses = payload - 2 * size;
	size_t field = offsetof(struct icmphdr, checksum), pseudo_header;

	memcpy(addresses, &packet->source.s6_addr[skipped], size);
	memcpy(addresses + size, &packet->destination.s6_addr[skipped], size);
	pseudo_header = add_up(addresses, 2 * size) + packet->protocol + length;
	if (is_ipv4)
		put_checksum(ip, sizeof(struct iphdr), offsetof(struct iphdr, check), 0);
	if (packet->protocol == IPPROTO_UDP)
		field = offsetof(struct udphdr, uh_sum);
	if (packet->protocol == IPPROTO_TCP) {
		uint32_t numbers[] = { htonl(packet->sequence), htonl(packet->acknowledged) };

		memcpy(payload + offsetof(struct tcphdr, th_seq), numbers, sizeof(numbers));
		payload[offsetof(struct tcphdr, th_flags)] = packet->flags;
		field = offsetof(struct tcphdr, th_sum);
	}
	put_checksum(payload, length, field, packet->protocol == IPPROTO_ICMP ? 0 : pseudo_header);
}

void packet_store(const struct packet *packet, struct vmm_frame *frame)
{
	uint8_t *ip = frame->bytes + ETH_HLEN;

	finish(packet, ip, (size_t)(packet->data - ip) + packet->length - ip_header_length(packet));
}

/* Returns where the data goes. */
static uint8_t *put_ports(const struct packet *packet, uint8_t *bytes)
{
	uint16_t source = htons(packet->source_port), destination = htons(packet->destination_port);
	struct tcphdr tcp = { .th_sport = source, .th_dport = destination, .th_off = sizeof(tcp) / 4 };
	struct udphdr udp = { .uh_sport = source,
			      .uh_dport = destination,
			      .uh_ulen = htons((uint16_t)(sizeof(udp) + packet->length)) };

	if (packet->protocol == IPPROTO_TCP)
		return mempcpy(bytes, &tcp, sizeof(tcp));
	return packet->protocol == IPPROTO_UDP ? mempcpy(bytes, &udp, sizeof(udp)) : bytes;
}

static void put_ip(const struct packet *packet, uint8_t *bytes, size_t length)
{
	struct iphdr ipv4 = { .version = IPVERSION,
			      .ihl = sizeof(ipv4) / 4,
			      .tot_len = htons((uint16_t)(sizeof(ipv4) + length)),
			      .frag_off = htons(IP_DF),
			      .ttl = HOP_LIMIT,
			      .protocol = packet->protocol };
	struct ip6_hdr ipv6 = { .ip6_flow = htonl(6 << 28),
				.ip6_plen = htons((uint16_t)length),
				.ip6_nxt = packet->protocol,
				.ip6_hlim = HOP_LIMIT };

	if (address_is_ipv4(&packet->source))
		memcpy(bytes, &ipv4, sizeof(ipv4));
	else
		memcpy(bytes, &ipv6, sizeof(ipv6));
}

size_t packet_build(const struct packet *packet, uint8_t *bytes)
{
	uint8_t *ip = bytes + ETH_HLEN;
	uint8_t *payload = ip + ip_header_length(packet);
	uint8_t *end = put_ports(packet, payload);

	if (packet->length)
		end = mempcpy(end, packet->data, packet->length);
	put16(bytes + offsetof(struct ethhdr, h_proto), address_is_ipv4(&packet->source) ? ETH_P_IP : ETH_P_IPV6);
	put_ip(packet, ip, (size_t)(end - payload));
	finish(packet, ip, (size_t)(end - payload));
	return (size_t)(end - bytes);
}

static struct packet turn_round(const struct packet *packet)
{
	return (struct packet){ .source = packet->destination,
				.destination = packet->source,
				.protocol = packet->protocol,
				.source_port = packet->destination_port,
				.destination_port = packet->source_port };
}

static void set_reply(struct vmm_frame *frame, const struct packet *reply)
{
	memcpy(frame->reply, frame->bytes + ETH_ALEN, ETH_ALEN);
	memcpy(frame->reply + ETH_ALEN, frame->bytes, ETH_ALEN);
	frame->reply_length = packet_build(reply, frame->reply);
}

void packet_answer(const struct packet *packet, struct vmm_frame *frame, const uint8_t *data, size_t length)
{
	struct packet reply = turn_round(packet);

	take_data(&reply, data, length);
	set_reply(frame, &reply);
}

/* As for a connection that does not exist (RFC 9293 3.10.7.1). */
static void reset(const struct packet *packet, struct vmm_frame *frame)
{
	struct packet reply = turn_round(packet);

	if (packet->flags & TH_ACK) {
		reply.flags = TH_RST;
		reply.sequence = packet->acknowledged;
	} else {
		reply.flags = TH_RST | TH_ACK;
		reply.acknowledged = packet->sequence + (uint32_t)packet->length + !!(packet->flags & TH_SYN) +
				     !!(packet->flags & TH_FIN);
	}
	set_reply(frame, &reply);
}

static void prohibit(const struct packet *packet, struct vmm_frame *frame, const struct in6_addr *router)
{
	bool is_ipv4 = address_is_ipv4(&packet->source);
	uint8_t message[ICMP6_MAX_BYTES] = { is_ipv4 ? ICMP_DEST_UNREACH : ICMP6_DST_UNREACH,
					     is_ipv4 ? ICMP_PKT_FILTERED : ICMP6_DST_UNREACH_ADMIN };
	size_t room = (is_ipv4 ? ICMP_MAX_BYTES : ICMP6_MAX_BYTES) - ICMP_HEADER_BYTES;
	size_t quoted = min_u64(frame->length - ETH_HLEN, room);
	struct packet reply = { .source = *router, .destination = packet->source, .protocol = own_icmp(packet) };

	memcpy(message + ICMP_HEADER_BYTES, frame->bytes + ETH_HLEN, quoted);
	take_data(&reply, message, ICMP_HEADER_BYTES + quoted);
	set_reply(frame, &reply);
}

/* RFC 1122 3.2.2 and RFC 4443 2.4. Behind an extension header of IPv6 there could be an ICMP error. */
static bool may_get_error(const struct packet *packet, const struct vmm_frame *frame)
{
	bool is_ipv4 = address_is_ipv4(&packet->source);
	struct iphdr ip;

	if (!address_is_unicast(&packet->source) || !address_is_unicast(&packet->destination) || (*frame->bytes & 1))
		return false;
	if (packet->protocol == own_icmp(packet))
		return packet->is_plain && *packet->data == (is_ipv4 ? ICMP_ECHO : ICMP6_ECHO_REQUEST);
	if (!is_ipv4)
		return packet->is_plain;
	memcpy(&ip, frame->bytes + ETH_HLEN, sizeof(ip));
	return !(ntohs(ip.frag_off) & IP_OFFMASK);
}

bool packet_refuse(const struct packet *packet, struct vmm_frame *frame, const struct in6_addr *router)
{
	if ((packet->flags & TH_RST) || !may_get_error(packet, frame))
		return false;
	if (packet_is(packet, IPPROTO_TCP))
		reset(packet, frame);
	else
		prohibit(packet, frame, router);
	return true;
}
