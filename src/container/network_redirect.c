#include <arpa/inet.h>
#include <string.h>

#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <linux/tc_act/tc_gact.h>
#include <linux/tc_act/tc_mirred.h>

#include "base/fd.h"
#include "base/netlink.h"
#include "container/network.h"

#define PRIORITY 0x766dU /* of our filters, by which we know them again */
#define MAX_KEYS 5

/* 192.0.0.8, which RFC 7600 sets aside for a host that has no address. It must not look like loopback to the guest,
 * since a forwarder of ports brings strangers' connections from it. */
#define HOST_ADDRESS 0xc0000008U
static const uint8_t tap_mac[ETH_ALEN] = { 2, 0, 'v', 'm', 'm', 0 };

enum verdict {
	PASS, /* to the other side */
	KEEP, /* for the host's stack */
	COPY, /* both */
	DROP,
};

/* A frame fits a rule if it has the value at each key. Offsets count from the end of the Ethernet header. */
struct rule {
	enum verdict verdict;
	struct key {
		int offset;
		uint32_t mask, value;
	} keys[MAX_KEYS];
	bool is_for_resolver;
};

/* clang-format off */
#define TYPE(type) { -4, 0xffff, type }
#define SOURCE(mask, address) TYPE(ETH_P_IP), { 12, mask, (address) & (mask) }
#define DESTINATION(mask, address) TYPE(ETH_P_IP), { 16, mask, (address) & (mask) }
/* With no IP options, and not a later fragment. */
#define DNS_REPLY(protocol) TYPE(ETH_P_IP), { 0, 0x0f000000, 0x05000000 }, { 4, 0x1fff, 0 }, \
	{ 8, 0x00ff0000, (protocol) << 16 }, { 20, 0xffff0000 | RESOLVER_FIRST_PORT, DNS_PORT << 16 | RESOLVER_FIRST_PORT }

/* The guest takes packets for 127.0.0.0/8 on its interface, so none may come from outside. The kernel has removed a
 * frame's first VLAN tag by now. A second one would hide the addresses from us, and not from the guest. */
static const struct rule from_outside[] = {
	{ DROP, { SOURCE(IN_CLASSA_NET, INADDR_LOOPBACK) }, false },
	{ DROP, { DESTINATION(IN_CLASSA_NET, INADDR_LOOPBACK) }, false },
	{ DROP, { SOURCE(UINT32_MAX, HOST_ADDRESS) }, false },
	{ DROP, { TYPE(ETH_P_8021Q) }, false },
	{ DROP, { TYPE(ETH_P_8021AD) }, false },
	{ KEEP, { DNS_REPLY(IPPROTO_UDP) }, true },
	{ KEEP, { DNS_REPLY(IPPROTO_TCP) }, true },
	{ COPY, { TYPE(ETH_P_ARP) }, true },
	{ .verdict = PASS },
};

static const struct rule from_guest[] = {
	{ KEEP, { DESTINATION(UINT32_MAX, HOST_ADDRESS) }, false },
	{ KEEP, { DESTINATION(UINT32_MAX, RESOLVER_ADDRESS) }, true },
	{ DROP, { DESTINATION(IN_CLASSA_NET, INADDR_LOOPBACK) }, false }, /* a node may take those for its own */
	{ DROP, { TYPE(ETH_P_8021Q) }, false },
	{ DROP, { TYPE(ETH_P_8021AD) }, false },
	{ .verdict = PASS },
};
/* clang-format on */

static void begin_filter(struct netlink_request *request, uint16_t type, uint16_t flags, int index)
{
	struct tcmsg body = {
		.tcm_ifindex = index,
		.tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS),
		.tcm_info = TC_H_MAKE(PRIORITY << 16, htons(ETH_P_ALL)),
	};

	netlink_begin(request, type, flags, &body, sizeof(body));
}

static void remove_filter(int socket, int index)
{
	struct netlink_request request;

	begin_filter(&request, RTM_DELTFILTER, 0, index);
	netlink_call(socket, &request, NULL, NULL);
}

/* Filters hang on a queueing discipline. One that has none does nothing, so it is never removed. */
static int add_ingress(int socket, int index)
{
	struct tcmsg body = { .tcm_ifindex = index,
			      .tcm_handle = TC_H_MAKE(TC_H_INGRESS, 0),
			      .tcm_parent = TC_H_INGRESS };
	struct netlink_request request;
	int result;

	netlink_begin(&request, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &body, sizeof(body));
	netlink_add(&request, TCA_KIND, "ingress", sizeof("ingress"));
	result = netlink_call(socket, &request, NULL, NULL);
	return result == -EEXIST ? 0 : result;
}

static void add_selector(struct netlink_request *request, const struct rule *rule)
{
	char bytes[sizeof(struct tc_u32_sel) + MAX_KEYS * sizeof(struct tc_u32_key)];
	struct tc_u32_sel selector = { .flags = TC_U32_TERMINAL };
	char *end = bytes + sizeof(selector);

	for (const struct key *key = rule->keys; key < rule->keys + MAX_KEYS && key->mask; key++) {
		struct tc_u32_key packed = { .mask = htonl(key->mask), .val = htonl(key->value), .off = key->offset };

		end = mempcpy(end, &packed, sizeof(packed));
		selector.nkeys++;
	}
	memcpy(bytes, &selector, sizeof(selector));
	netlink_add(request, TCA_U32_SEL, bytes, (size_t)(end - bytes));
}

static void add_action(struct netlink_request *request, enum verdict verdict, int to)
{
	const struct tc_gact drop = { .action = TC_ACT_SHOT };
	const struct tc_mirred pass = { .action = verdict == COPY ? TC_ACT_OK : TC_ACT_STOLEN,
					.eaction = verdict == COPY ? TCA_EGRESS_MIRROR : TCA_EGRESS_REDIR,
					.ifindex = (uint32_t)to };
	const char *kind = verdict == DROP ? "gact" : "mirred";
	struct rtattr *nests[3];

	nests[0] = netlink_add(request, TCA_U32_ACT, NULL, 0);
	nests[1] = netlink_add(request, 1, NULL, 0);
	netlink_add(request, TCA_ACT_KIND, kind, strlen(kind) + 1);
	nests[2] = netlink_add(request, TCA_ACT_OPTIONS, NULL, 0);
	if (verdict == DROP)
		netlink_add(request, TCA_GACT_PARMS, &drop, sizeof(drop));
	else
		netlink_add(request, TCA_MIRRED_PARMS, &pass, sizeof(pass));
	for (size_t i = 0; i < ARRAY_SIZE(nests); i++)
		netlink_close_nest(request, nests[i]);
}

/* Filters of one priority are tried in the order of their making. */
static int add_filter(int socket, int from, int to, const struct rule *rule)
{
	struct netlink_request request;
	struct rtattr *options;

	begin_filter(&request, RTM_NEWTFILTER, NLM_F_CREATE, from);
	netlink_add(&request, TCA_KIND, "u32", sizeof("u32"));
	options = netlink_add(&request, TCA_OPTIONS, NULL, 0);
	add_selector(&request, rule);
	if (rule->verdict != KEEP)
		add_action(&request, rule->verdict, to);
	netlink_close_nest(&request, options);
	return netlink_call(socket, &request, NULL, NULL);
}

static int redirect(int socket, int from, int to, const struct rule *rules, bool has_resolver)
{
	int result = add_ingress(socket, from);

	remove_filter(socket, from);
	for (const struct rule *rule = rules; !result; rule++) {
		if (has_resolver || !rule->is_for_resolver)
			result = add_filter(socket, from, to, rule);
		if (rule->verdict == PASS)
			break;
	}
	return result;
}

static int raise_tap(const struct netlink_link *tap, uint32_t mtu)
{
	struct ifinfomsg body = { .ifi_index = tap->index, .ifi_flags = IFF_UP, .ifi_change = IFF_UP };
	struct netlink_request request;

	netlink_begin(&request, RTM_SETLINK, 0, &body, sizeof(body));
	/* A tap takes no more than this, and passes larger frames all the same. */
	netlink_add_u32(&request, IFLA_MTU, (uint32_t)min_u64(mtu, UINT16_MAX - ETH_HLEN));
	netlink_add(&request, IFLA_ADDRESS, tap_mac, sizeof(tap_mac));
	return netlink_call(tap->socket, &request, NULL, NULL);
}

static struct vmm_ip ipv4(uint32_t address)
{
	struct vmm_ip ip = { .family = AF_INET, .prefix = 32 };

	memcpy(ip.bytes, &(uint32_t){ htonl(address) }, sizeof(address));
	return ip;
}

/* The host's stack will send to the guest what is for this address. */
static int route_to_guest(const struct netlink_link *tap, const struct network_copy *copy, struct vmm_ip address)
{
	struct vmm_route route = { .destination = address, .source = ipv4(HOST_ADDRESS) };
	struct vmm_neighbor guest = { .address = address };

	route.destination.prefix = 32;
	memcpy(guest.mac, copy->interface.mac, sizeof(guest.mac));
	return netlink_set_neighbor(tap, &guest) ?: netlink_set_route(tap, &route, RT_TABLE_LOCAL);
}

/* And the other way round. */
static void route_to_host(struct network_copy *copy, uint32_t address, struct vmm_ip source)
{
	struct vmm_neighbor *host = &copy->neighbors[copy->interface.neighbor_count++];

	host->address = ipv4(address);
	memcpy(host->mac, tap_mac, sizeof(tap_mac));
	copy->routes[copy->interface.route_count++] =
		(struct vmm_route){ .destination = host->address, .source = source };
}

/* All that this sets on the host goes with the tap. A resolver needs the container's address for its own queries. */
static int link_stacks(const struct netlink_link *tap, struct network_copy *copy, bool has_resolver)
{
	struct vmm_ip own = ipv4(HOST_ADDRESS), localhost = ipv4(INADDR_LOOPBACK);
	int result = netlink_enable_ipv4(tap, IPV4_DEVCONF_ROUTE_LOCALNET);

	if (!result)
		result = netlink_enable_ipv4(tap, IPV4_DEVCONF_ACCEPT_LOCAL);
	if (!result)
		result = netlink_set_address(tap, &own) ?: route_to_guest(tap, copy, localhost);
	for (size_t i = 0; i < copy->interface.address_count && !has_resolver && !result; i++)
		if (copy->addresses[i].family == AF_INET)
			result = route_to_guest(tap, copy, copy->addresses[i]);
	copy->interface.carries_loopback = true;
	route_to_host(copy, HOST_ADDRESS, (struct vmm_ip){ 0 });
	if (has_resolver)
		route_to_host(copy, RESOLVER_ADDRESS, localhost);
	return result;
}

int network_redirect(struct network_copy *copy, struct vmm_error *error)
{
	AUTO_CLOSE int socket = netlink_open();
	struct netlink_link tap = { socket, (int)if_nametoindex(NETWORK_TAP) };
	int result = network_open_resolver(error);
	bool has_resolver = result > 0;

	if (result < 0)
		return result;
	result = redirect(socket, tap.index, copy->index, from_guest, has_resolver);
	if (!result)
		result = redirect(socket, copy->index, tap.index, from_outside, has_resolver);
	if (result == -ENOENT)
		return error_set(error, ENOENT, "the host's kernel lacks sch_ingress, cls_u32, act_mirred or act_gact");
	if (!result)
		result = raise_tap(&tap, copy->interface.mtu) ?: link_stacks(&tap, copy, has_resolver);
	if (result < 0)
		return error_set(error, -result, "cannot join %s to the VM: %s", copy->name, error_text(-result));
	return 0;
}

void network_restore(void)
{
	AUTO_CLOSE int socket = netlink_open();
	struct if_nameindex *links = network_has_tap() ? NULL : if_nameindex();

	for (const struct if_nameindex *link = links; link && link->if_index; link++)
		remove_filter(socket, (int)link->if_index);
	if (!links)
		return;
	if_freenameindex(links);
	network_close_resolver();
}
