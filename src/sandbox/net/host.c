#include "sandbox/net/host.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/netlink.h"

#define RESOLVER_FILE "/etc/resolv.conf"
#define WIDE_ROUTE_BITS 3 /* a VPN may route 2000::/3, or both halves, in place of a default */

bool host_owns(const struct host_network *host, const struct in6_addr *address)
{
	size_t count = host->range_count;

	for (size_t i = 0; i < count; i++)
		if (address_in(&host->ranges[i], address))
			return true;
	return count == HOST_MAX_RANGES;
}

void host_add(struct host_network *host, struct address_range range)
{
	size_t count = host->range_count;

	for (size_t i = 0; i < count; i++)
		if (host->ranges[i].bits <= range.bits && address_in(&host->ranges[i], &range.start))
			return;
	if (count < HOST_MAX_RANGES) {
		host->ranges[count] = range;
		host->range_count = count + 1;
	}
}

/* The local table, unlike the interfaces' addresses, has all that the host answers for, whole ranges too. */
static void note_route(void *context, struct nlmsghdr *message)
{
	struct host_network *host = context;
	struct rtmsg *route = NLMSG_DATA(message);
	struct in6_addr destination = { 0 };
	uint32_t interface = 0;

	if (message->nlmsg_type != RTM_NEWROUTE || (route->rtm_family != AF_INET && route->rtm_family != AF_INET6))
		return;
	netlink_get(message, sizeof(*route), RTA_DST, &destination, sizeof(destination));
	netlink_get(message, sizeof(*route), RTA_OIF, &interface, sizeof(interface));
	if (route->rtm_table == RT_TABLE_LOCAL && route->rtm_type != RTN_MULTICAST)
		host_add(host, address_range_of(route->rtm_family, &destination, route->rtm_dst_len));
	if (route->rtm_family != AF_INET6)
		return;
	if (route->rtm_type == RTN_UNICAST && route->rtm_dst_len <= WIDE_ROUTE_BITS) {
		host->has_ipv6 = true;
		host->ipv6_way_out = interface;
	}
	if (route->rtm_type == RTN_LOCAL && IN6_IS_ADDR_LINKLOCAL(&destination) &&
	    (!host->link_local_interface || interface == host->ipv6_way_out))
		host->link_local_interface = interface;
}

static int list_routes(struct host_network *host, struct vmm_error *error)
{
	struct netlink_request request;
	int result;

	netlink_begin(&request, RTM_GETROUTE, NLM_F_DUMP, &(struct rtmsg){ 0 }, sizeof(struct rtmsg));
	result = netlink_call(host->routes, &request, note_route, host);
	return result < 0 ? error_set(error, -result, "cannot list the host's addresses: %s", error_text(-result)) : 0;
}

int host_follow_routes(struct host_network *host, struct vmm_error *error)
{
	/* ENOBUFS says that some news was lost. */
	int result = netlink_receive(host->routes, note_route, host) == -ENOBUFS ? list_routes(host, error) : 0;

	if (result < 0)
		host->range_count = HOST_MAX_RANGES;
	return result;
}

static void note_resolver(struct host_network *host, char *line)
{
	static const char keyword[] = "nameserver";
	struct in6_addr address, *first;

	if (strncmp(line, keyword, strlen(keyword)) != 0)
		return;
	line += strlen(keyword);
	line += strspn(line, " \t");
	line[strcspn(line, " \t\r\n%#;")] = '\0';
	if (!address_parse(line, &address))
		return;
	first = &host->resolvers[!address_is_ipv4(&address)];
	if (IN6_IS_ADDR_UNSPECIFIED(first))
		*first = address;
}

/* A host that is offline may have no such file. */
static void find_resolvers(struct host_network *host)
{
	AUTO_CLOSE int fd = fd_open_file(RESOLVER_FILE, O_RDONLY, NULL);
	char text[16 * KIB], *rest = text;
	ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof(text));

	/* Of a longer file, only whole lines count. */
	if (length == sizeof(text))
		while (length && text[--length] != '\n')
			continue;
	text[length > 0 ? length : 0] = '\0';
	while (rest)
		note_resolver(host, strsep(&rest, "\n"));
}

int host_open(struct host_network *host, struct vmm_error *error)
{
	struct sockaddr_nl news = { .nl_family = AF_NETLINK, .nl_groups = RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_ROUTE };

	find_resolvers(host);
	host->routes = netlink_open();
	if (host->routes < 0 || bind(host->routes, (struct sockaddr *)&news, sizeof(news)) < 0)
		return error_errno(error, "cannot list the host's addresses");
	return list_routes(host, error);
}
