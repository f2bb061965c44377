/* The guest's interface as a copy of one that a container engine has made. */
#include <net/if.h>
#include <string.h>

#include "agent/container.h"
#include "base/fd.h"
#include "base/netlink.h"

#define MAKE (NLM_F_CREATE | NLM_F_REPLACE)

struct link {
	int socket;
	int index;
};

static void add_ip(struct netlink_request *request, uint16_t type, const struct vmm_ip *ip)
{
	if (ip->family)
		netlink_add(request, type, ip->bytes,
			    ip->family == AF_INET ? sizeof(struct in_addr) : sizeof(ip->bytes));
}

static int set_state(const struct link *link, bool up)
{
	struct ifinfomsg body = { .ifi_index = link->index, .ifi_flags = up ? IFF_UP : 0, .ifi_change = IFF_UP };
	struct netlink_request request;

	netlink_begin(&request, RTM_SETLINK, 0, &body, sizeof(body));
	return netlink_call(link->socket, &request, NULL, NULL);
}

static int set_link(const struct link *link, const struct item *item)
{
	struct ifinfomsg body = { .ifi_index = link->index };
	struct netlink_request request;
	int result = set_state(link, false);

	if (result < 0 || !item->n[0])
		return result;
	netlink_begin(&request, RTM_SETLINK, 0, &body, sizeof(body));
	netlink_add_u32(&request, IFLA_MTU, (uint32_t)item->n[0]);
	netlink_add(&request, IFLA_ADDRESS, &item->n[1], 6);
	netlink_add(&request, IFLA_IFNAME, item->strings[0], strnlen(item->strings[0], IFNAMSIZ - 1) + 1);
	return netlink_call(link->socket, &request, NULL, NULL) ?: set_state(link, true);
}

static int add_address(const struct link *link, const struct vmm_ip *ip)
{
	struct ifaddrmsg body = { .ifa_family = ip->family,
				  .ifa_prefixlen = ip->prefix,
				  .ifa_index = (uint32_t)link->index };
	struct netlink_request request;
	uint32_t address;

	netlink_begin(&request, RTM_NEWADDR, MAKE, &body, sizeof(body));
	add_ip(&request, IFA_LOCAL, ip);
	netlink_add_u32(&request, IFA_FLAGS, IFA_F_NOPREFIXROUTE | (ip->family == AF_INET6 ? IFA_F_NODAD : 0));
	memcpy(&address, ip->bytes, sizeof(address));
	if (ip->family == AF_INET && ip->prefix < 31)
		netlink_add_u32(&request, IFA_BROADCAST, address | htonl(UINT32_MAX >> ip->prefix));
	return netlink_call(link->socket, &request, NULL, NULL);
}

/* A gateway that no route leads to yet is on the link, since there is no other. */
static int add_route(const struct link *link, const struct vmm_route *route)
{
	struct rtmsg body = {
		.rtm_family = route->destination.family,
		.rtm_dst_len = route->destination.prefix,
		.rtm_table = RT_TABLE_MAIN,
		.rtm_protocol = RTPROT_BOOT,
		.rtm_scope = route->gateway.family ? RT_SCOPE_UNIVERSE : RT_SCOPE_LINK,
		.rtm_type = RTN_UNICAST,
	};
	struct netlink_request request;
	struct rtattr *metrics;
	int result;

	netlink_begin(&request, RTM_NEWROUTE, MAKE, &body, sizeof(body));
	add_ip(&request, RTA_DST, &route->destination);
	add_ip(&request, RTA_GATEWAY, &route->gateway);
	add_ip(&request, RTA_PREFSRC, &route->source);
	netlink_add_u32(&request, RTA_OIF, (uint32_t)link->index);
	netlink_add_u32(&request, RTA_PRIORITY, route->metric);
	if (route->mtu) {
		metrics = netlink_add(&request, RTA_METRICS, NULL, 0);
		netlink_add_u32(&request, RTAX_MTU, route->mtu);
		netlink_close_nest(&request, metrics);
	}
	result = netlink_call(link->socket, &request, NULL, NULL);
	if (result != -ENETUNREACH && result != -EHOSTUNREACH)
		return result;
	((struct rtmsg *)NLMSG_DATA(&request.header))->rtm_flags = RTNH_F_ONLINK;
	return netlink_call(link->socket, &request, NULL, NULL);
}

static int add_neighbor(const struct link *link, const struct vmm_neighbor *neighbor)
{
	struct ndmsg body = { .ndm_family = neighbor->address.family,
			      .ndm_ifindex = link->index,
			      .ndm_state = NUD_PERMANENT };
	struct netlink_request request;

	netlink_begin(&request, RTM_NEWNEIGH, MAKE, &body, sizeof(body));
	add_ip(&request, NDA_DST, &neighbor->address);
	netlink_add(&request, NDA_LLADDR, neighbor->mac, sizeof(neighbor->mac));
	return netlink_call(link->socket, &request, NULL, NULL);
}

static int apply(const struct link *link, const struct item *item)
{
	const void *value = item->bytes;

	if (item->kind == ITEM_LINK)
		return set_link(link, item);
	if (item->kind == ITEM_ADDRESS && item->length == sizeof(struct vmm_ip))
		return add_address(link, value);
	if (item->kind == ITEM_ROUTE && item->length == sizeof(struct vmm_route))
		return add_route(link, value);
	if (item->kind == ITEM_NEIGHBOR && item->length == sizeof(struct vmm_neighbor))
		return add_neighbor(link, value);
	return 0;
}

int interface_set(struct item *items, struct vmm_error *error)
{
	static const char subjects[][12] = { "the link", "an address", "a route", "a neighbor" };
	const struct item *first = items_find(items, ITEM_LINK);
	AUTO_CLOSE int socket = first ? netlink_open() : -1;
	struct link link = { .socket = socket };

	if (!first)
		return 0;
	link.index = (int)(if_nametoindex("eth0") ?: if_nametoindex(first->strings[0]));
	if (!link.index)
		return error_set(error, ENODEV, "the guest has no interface");
	for (const struct item *item = first; item; item = item->next) {
		int result = apply(&link, item);

		if (result < 0)
			return error_set(error, -result, "the guest cannot set %s of %s: %s",
					 subjects[item->kind - ITEM_LINK], first->strings[0], error_text(-result));
	}
	return 0;
}
