#include "devices/net/frame.h"

#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <string.h>

#define VLAN_TAG_BYTES 4

/* Firecracker's, so that a guest's static neighbour entry goes on working. */
static const uint8_t own_mac[ETH_ALEN] = { 0x06, 0x01, 0x23, 0x45, 0x67, 0x01 };

static uint16_t read_be16(const uint8_t *bytes)
{
	return (uint16_t)(bytes[0] << 8 | bytes[1]);
}

bool frame_is_for(const uint8_t *frame, size_t length, in_addr_t address)
{
	size_t visible = min_u64(length, FRAME_MAX_HEADERS);
	size_t offset = offsetof(struct ethhdr, h_proto);
	uint16_t type = 0;

	/* A host strips any number of tags for VLAN 0, and then routes the packet like any other. */
	for (; offset + sizeof(type) <= visible; offset += VLAN_TAG_BYTES) {
		type = read_be16(frame + offset);
		if (type != ETH_P_8021Q && type != ETH_P_8021AD)
			break;
	}
	if (type == ETH_P_IP)
		offset += sizeof(type) + offsetof(struct iphdr, daddr);
	else if (type == ETH_P_ARP)
		offset += sizeof(type) + offsetof(struct ether_arp, arp_tpa);
	else if (type != ETH_P_8021Q && type != ETH_P_8021AD)
		return false;
	if (offset + sizeof(address) > visible)
		return length > visible;
	return !memcmp(frame + offset, &address, sizeof(address));
}

static struct arphdr arp_header(uint16_t operation)
{
	return (struct arphdr){ htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, sizeof(in_addr_t), htons(operation) };
}

static enum frame_kind parse_arp(struct iov *frame, struct frame_route *route)
{
	struct arphdr request = arp_header(ARPOP_REQUEST);
	struct ether_arp arp;

	if (!iov_read(frame, &arp, sizeof(arp)))
		return FRAME_BROKEN;
	memcpy(&route->guest_address, arp.arp_spa, sizeof(in_addr_t));
	memcpy(&route->own_address, arp.arp_tpa, sizeof(in_addr_t));
	return memcmp(&arp.ea_hdr, &request, sizeof(request)) != 0 ? FRAME_UNUSUAL : FRAME_ARP_REQUEST;
}

static uint16_t find_mss(const uint8_t *options, size_t length)
{
	size_t at = 0;

	while (at + TCPOLEN_MAXSEG <= length && options[at] != TCPOPT_EOL) {
		if (options[at] == TCPOPT_MAXSEG && options[at + 1] == TCPOLEN_MAXSEG)
			return read_be16(options + at + 2);
		at += options[at] == TCPOPT_NOP ? 1 : max_u64(options[at + 1], 2);
	}
	return 0;
}

static enum frame_kind parse_tcp(struct iov *frame, struct frame_route *route, struct tcp_segment *segment)
{
	uint8_t options[MAX_IPOPTLEN];
	size_t options_length;
	struct tcphdr tcp;

	if (!iov_read(frame, &tcp, sizeof(tcp)) || tcp.th_off < sizeof(tcp) / 4)
		return FRAME_BROKEN;
	options_length = (size_t)tcp.th_off * 4 - sizeof(tcp);
	if (!iov_read(frame, options, options_length))
		return FRAME_BROKEN;
	route->guest_port = tcp.th_sport;
	route->own_port = tcp.th_dport;
	*segment = (struct tcp_segment){
		.sequence = ntohl(tcp.th_seq),
		.acknowledged = ntohl(tcp.th_ack),
		.window = ntohs(tcp.th_win),
		.mss = find_mss(options, options_length),
		.flags = tcp.th_flags,
	};
	return FRAME_TCP;
}

static enum frame_kind parse_ip(struct iov *frame, struct frame_route *route, struct tcp_segment *segment)
{
	size_t available = frame->length;
	size_t header_length;
	struct iphdr ip;
	size_t length;

	if (!iov_read(frame, &ip, sizeof(ip)))
		return FRAME_BROKEN;
	header_length = (size_t)ip.ihl * 4;
	length = ntohs(ip.tot_len);
	if (ip.version != IPVERSION || header_length < sizeof(ip) || length < header_length || length > available)
		return FRAME_BROKEN;
	if (ip.protocol != IPPROTO_TCP || ntohs(ip.frag_off) & (IP_MF | IP_OFFMASK))
		return FRAME_UNUSUAL;
	iov_skip(frame, header_length - sizeof(ip));
	iov_truncate(frame, length - header_length);
	route->guest_address = ip.saddr;
	route->own_address = ip.daddr;
	return parse_tcp(frame, route, segment);
}

enum frame_kind frame_parse(struct iov *frame, struct frame_route *route, struct tcp_segment *segment)
{
	struct ethhdr ethernet;

	if (!iov_read(frame, &ethernet, sizeof(ethernet)))
		return FRAME_BROKEN;
	memcpy(route->guest_mac, ethernet.h_source, ETH_ALEN);
	if (ethernet.h_proto == htons(ETH_P_ARP))
		return parse_arp(frame, route);
	return ethernet.h_proto == htons(ETH_P_IP) ? parse_ip(frame, route, segment) : FRAME_UNUSUAL;
}

/* Returns where the payload goes. */
static uint8_t *put_ethernet(uint8_t *frame, const struct frame_route *route, uint16_t type)
{
	struct ethhdr ethernet = { .h_proto = htons(type) };

	memcpy(ethernet.h_dest, route->guest_mac, ETH_ALEN);
	memcpy(ethernet.h_source, own_mac, ETH_ALEN);
	return mempcpy(frame, &ethernet, sizeof(ethernet));
}

size_t frame_build_arp_reply(uint8_t *frame, const struct frame_route *route)
{
	struct ether_arp arp = { .ea_hdr = arp_header(ARPOP_REPLY) };

	memcpy(arp.arp_sha, own_mac, ETH_ALEN);
	memcpy(arp.arp_spa, &route->own_address, sizeof(in_addr_t));
	memcpy(arp.arp_tha, route->guest_mac, ETH_ALEN);
	memcpy(arp.arp_tpa, &route->guest_address, sizeof(in_addr_t));
	memcpy(put_ethernet(frame, route, ETH_P_ARP), &arp, sizeof(arp));
	return ETH_HLEN + sizeof(arp);
}

/* Stores at field the checksum of RFC 1071 over [start, end) and whatever sum stands for. */
static void put_checksum(uint8_t *field, const uint8_t *start, const uint8_t *end, size_t sum)
{
	for (const uint8_t *byte = start; byte < end; byte++)
		sum += (byte - start) % 2 ? *byte : (size_t)*byte << 8;
	while (sum > UINT16_MAX)
		sum = (sum & UINT16_MAX) + (sum >> 16);
	field[0] = (uint8_t)(~sum >> 8);
	field[1] = (uint8_t)~sum;
}

size_t frame_build_tcp(uint8_t *frame, const struct frame_route *route, const struct tcp_segment *segment,
		       struct iovec payload)
{
	const uint8_t mss[] = { TCPOPT_MAXSEG, TCPOLEN_MAXSEG, (uint8_t)(segment->mss >> 8), (uint8_t)segment->mss };
	size_t options_length = segment->mss ? sizeof(mss) : 0;
	size_t tcp_length = sizeof(struct tcphdr) + options_length + payload.iov_len;
	struct iphdr ip = {
		.version = IPVERSION,
		.ihl = sizeof(ip) / 4,
		.tot_len = htons((uint16_t)(sizeof(ip) + tcp_length)),
		.frag_off = htons(IP_DF),
		.ttl = 1, /* a guest that routes for others cannot pass metadata on to them */
		.protocol = IPPROTO_TCP,
		.saddr = route->own_address,
		.daddr = route->guest_address,
	};
	struct tcphdr tcp = {
		.th_sport = route->own_port,
		.th_dport = route->guest_port,
		.th_seq = htonl(segment->sequence),
		.th_ack = htonl(segment->acknowledged),
		.th_off = ((sizeof(tcp) + options_length) / 4) & 0xf,
		.th_flags = segment->flags,
		.th_win = htons(segment->window),
	};
	uint8_t *ip_start = put_ethernet(frame, route, ETH_P_IP);
	uint8_t *tcp_start = mempcpy(ip_start, &ip, sizeof(ip));
	uint8_t *end = mempcpy(tcp_start, &tcp, sizeof(tcp));

	end = mempcpy(end, mss, options_length);
	if (payload.iov_len)
		end = mempcpy(end, payload.iov_base, payload.iov_len);
	put_checksum(ip_start + offsetof(struct iphdr, check), ip_start, tcp_start, 0);
	/* The pseudo-header: both addresses, which end the IP header, then the protocol and the length. */
	put_checksum(tcp_start + offsetof(struct tcphdr, th_sum), ip_start + offsetof(struct iphdr, saddr), end,
		     IPPROTO_TCP + tcp_length);
	return (size_t)(end - frame);
}
