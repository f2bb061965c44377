/*
 * passt turns the guest's packets into calls on the host's sockets, whatever their destination, so the guest could
 * reach every service that trusts the host itself. A frame from the guest therefore passes only if it is:
 *
 * - ARP or neighbour discovery, which passt answers itself;
 * - for the guest's name server (resolver.c);
 * - an acknowledging TCP segment from a published port, with which passt opens no connection;
 * - a datagram from a published port to someone who has lately sent one there;
 * - or for a unicast address that is neither special nor the host's, nor private unless that was asked for, and that is
 *   on the allow-list if there is one.
 *
 * Any other gets a reset or an ICMP error.
 *
 * When the guest sends UDP from a port, passt before mid-2024 binds that port on all of the host's addresses and hands
 * over whatever arrives there, the host's loopback traffic included. So a datagram comes in only to a published port,
 * or from an address and port to which the guest has sent one.
 */
#include "sandbox/net/filter.h"

#include <net/ethernet.h>
#include <netinet/icmp6.h>
#include <netinet/tcp.h>

#include "sandbox/net/passt_faults.h"

#define CALLER_LIFE_S 180 /* as passt's own; later the port may be another program's */

static struct in6_addr loopback(void)
{
	return address_from_ipv4(&(uint32_t){ htonl(INADDR_LOOPBACK) });
}

void filter_init(struct filter *filter, struct net_settings *settings, const struct host_network *host,
		 const struct agent_network *guest)
{
	struct resolver *resolver = &filter->resolver;

	filter->settings = settings;
	filter->host = host;
	filter->gateways[0] = address_from_ipv4(&guest->gateway);
	filter->gateways[1] = guest->gateway6;
	resolver->allow = &settings->allow;
	resolver->servers[0] = (struct name_server){ address_from_ipv4(&guest->dns), host->resolvers[0] };
	if (!IN6_IS_ADDR_UNSPECIFIED(&guest->dns6))
		resolver->servers[1] = (struct name_server){ guest->dns6, host->resolvers[1] };
}

/* Until 2024 passt took loopback addresses from the guest, and needs them from us; it resets this SYN by itself, as
 * nothing can listen on port 0. Since then it drops them, and finds the way by itself. Its version tells nothing, since
 * Debian 12's calls it unknown. */
struct packet filter_probe(const struct agent_network *guest)
{
	return (struct packet){ .source = address_from_ipv4(&guest->address),
				.destination = loopback(),
				.protocol = IPPROTO_TCP,
				.source_port = 1,
				.flags = TH_SYN };
}

static bool answers_probe(const struct packet *packet)
{
	return packet_is(packet, IPPROTO_TCP) && !packet->source_port && address_is_loopback(&packet->source);
}

static bool is_published(const struct filter *filter, const struct packet *packet, uint16_t guest_port)
{
	if (!packet->is_plain || !address_is_ipv4(&packet->source))
		return false;
	for (size_t i = 0; i < filter->settings->port_count; i++)
		if (filter->settings->ports[i].guest == guest_port &&
		    filter->settings->ports[i].protocol == packet->protocol)
			return true;
	return false;
}

static bool is_recent_caller(struct filter *filter, const struct packet *packet)
{
	const struct flow_entry *caller = flows_find(&filter->callers, flow_outward(packet));

	return caller && flows_age_s(caller) <= CALLER_LIFE_S;
}

/* Port 53 is left out, or data could be slipped into a connection that resolver.c has readdressed. */
static bool is_published_reply(struct filter *filter, const struct packet *packet)
{
	if (!is_published(filter, packet, packet->source_port))
		return false;
	if (packet->protocol == IPPROTO_UDP)
		return is_recent_caller(filter, packet);
	return packet->destination_port != DNS_PORT &&
	       ((packet->flags & TH_ACK) || (packet->flags & (TH_RST | TH_SYN)) == TH_RST);
}

/* passt gives a caller on the host's loopback the gateway's address, and an older one does not change that back. */
static void address_published_reply(const struct filter *filter, struct packet packet, struct vmm_frame *frame)
{
	if (packet.protocol != IPPROTO_UDP || !filter->resolver.passt_is_old ||
	    !address_equal(&packet.destination, &filter->gateways[0]))
		return;
	packet.destination = loopback();
	packet_store(&packet, frame);
}

static bool is_neighbour_discovery(const struct packet *packet)
{
	return packet_is(packet, IPPROTO_ICMPV6) &&
	       (*packet->data == ND_NEIGHBOR_SOLICIT || *packet->data == ND_NEIGHBOR_ADVERT);
}

/* Returns NULL if the guest may reach the packet's destination. */
static const char *objection(const struct filter *filter, const struct packet *packet)
{
	struct in6_addr address = address_behind_nat64(&packet->destination);
	struct allow_list *allow = &filter->settings->allow;
	enum address_scope scope = address_scope(&address);

	if (scope == ADDRESS_SPECIAL)
		return "a guest never reaches loopback, link-local or other special addresses";
	if (host_owns(filter->host, &address))
		return "a guest never reaches the host's own addresses";
	if (allow->is_on && !allow_has_address(allow, &packet->destination, packet->destination_port))
		return "it is not on the allow-list";
	if (scope == ADDRESS_PRIVATE && !filter->settings->allow_private &&
	    !allow_has_private(allow, &address, packet->destination_port))
		return "the address is private; list its range, or allow private networks";
	return NULL;
}

static const char *protocol_name(const struct packet *packet)
{
	if (!packet->is_plain)
		return "a packet";
	return packet->protocol == IPPROTO_TCP ? "TCP" : packet->protocol == IPPROTO_UDP ? "UDP" : "ping";
}

/* What gets no reply is not logged either: a guest's kernel sends multicasts and resets of its own accord. */
static void refuse(struct filter *filter, const struct packet *packet, struct vmm_frame *frame, const char *reason)
{
	char text[ADDRESS_TEXT_BYTES];

	if (packet_refuse(packet, frame, &filter->gateways[!address_is_ipv4(&packet->source)]) && reason)
		allow_log(&filter->settings->allow, "refused %s to %s: %s", protocol_name(packet),
			  address_format(&packet->destination, packet->destination_port, text), reason);
}

static bool may_leave(struct filter *filter, const struct packet *packet, struct vmm_frame *frame)
{
	const char *reason = NULL;
	enum verdict verdict;

	if (is_neighbour_discovery(packet))
		return true;
	if (resolver_is_asked(&filter->resolver, packet)) {
		verdict = resolver_ask(&filter->resolver, packet, frame);
	} else if (is_published_reply(filter, packet)) {
		address_published_reply(filter, *packet, frame);
		return true;
	} else {
		reason = objection(filter, packet);
		verdict = reason ? VERDICT_REFUSE : VERDICT_PASS;
	}
	if (verdict == VERDICT_REFUSE)
		refuse(filter, packet, frame, reason);
	if (verdict == VERDICT_PASS && packet_is(packet, IPPROTO_UDP))
		flows_add(&filter->called, flow_outward(packet));
	return verdict == VERDICT_PASS;
}

static bool may_enter(struct filter *filter, const struct packet *packet, struct vmm_frame *frame)
{
	if (answers_probe(packet)) {
		filter->resolver.passt_is_old = true;
		return false;
	}
	if (packet->protocol == IPPROTO_UDP && is_published(filter, packet, packet->destination_port)) {
		flows_add(&filter->callers, flow_inward(packet));
		return true;
	}
	if (packet->protocol == IPPROTO_UDP && !flows_find(&filter->called, flow_inward(packet)))
		return false;
	return resolver_deliver(&filter->resolver, packet, frame);
}

bool filter_inspect(void *context, struct vmm_frame *frame)
{
	struct filter *filter = context;
	struct packet packet;

	if (!packet_parse(frame, &packet))
		return packet_ether_type(frame) == ETH_P_ARP;
	if (filter->resolver.passt_is_old && frame->from_guest)
		passt_mend_outward(&filter->half_closed, &packet, frame);
	if (!frame->from_guest)
		passt_mend_inward(&filter->half_closed, &packet, frame);
	return frame->from_guest ? may_leave(filter, &packet, frame) : may_enter(filter, &packet, frame);
}
