#include "sandbox/network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/if_ether.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/rtnetlink.h>

#include "base/fd.h"

/* The same in every guest, which so learns nothing of the host's. RFC 7335 keeps this subnet for use inside one node.
 */
#define GUEST "192.0.0.2"
#define NETMASK "255.255.255.248"
#define GATEWAY "192.0.0.1"
#define DNS "192.0.0.3"
#define GUEST6 "fd76:6d6d::2"
#define GATEWAY6 "fe80::1"
#define DNS6 "fd76:6d6d::3"

#define PASST_MTU 65520
#define PASST_START_MS 60000
#define PASST_END_MS 1000
#define PASST_DEFAULT "/usr/bin/passt"

static void note_route(struct network *network, struct nlmsghdr *message)
{
	struct rtmsg *route = NLMSG_DATA(message);
	size_t length = RTM_PAYLOAD(message);
	struct in6_addr destination = { 0 };

	if (route->rtm_family != AF_INET && route->rtm_family != AF_INET6)
		return;
	for (struct rtattr *item = RTM_RTA(route); RTA_OK(item, length); item = RTA_NEXT(item, length))
		if (item->rta_type == RTA_DST)
			memcpy(&destination, RTA_DATA(item), min_u64(RTA_PAYLOAD(item), sizeof(destination)));
	if (route->rtm_table == RT_TABLE_LOCAL && route->rtm_type != RTN_MULTICAST)
		filter_add_host(&network->filter, route->rtm_family, &destination, route->rtm_dst_len);
	if (route->rtm_family == AF_INET6 && route->rtm_type == RTN_UNICAST && !route->rtm_dst_len)
		network->host_has_ipv6 = true;
}

/* Returns 1 at the end of a listing. */
static int read_routes(struct network *network)
{
	_Alignas(struct nlmsghdr) char buffer[32 * KIB];
	ssize_t length = recv(network->routes, buffer, sizeof(buffer), 0);

	if (length < 0)
		return -error_number();
	for (struct nlmsghdr *message = (void *)buffer; NLMSG_OK(message, length);
	     message = NLMSG_NEXT(message, length)) {
		if (message->nlmsg_type == NLMSG_DONE)
			return 1;
		if (message->nlmsg_type == NLMSG_ERROR)
			return ((struct nlmsgerr *)NLMSG_DATA(message))->error;
		if (message->nlmsg_type == RTM_NEWROUTE)
			note_route(network, message);
	}
	return 0;
}

static int list_routes(struct network *network, struct vmm_error *error)
{
	struct {
		struct nlmsghdr header;
		struct rtmsg route;
	} request = { .header = { sizeof(request), RTM_GETROUTE, NLM_F_REQUEST | NLM_F_DUMP, 0, 0 } };
	int result = send(network->routes, &request, sizeof(request), 0) < 0 ? -error_number() : 0;

	while (!result || result == -EINTR)
		result = read_routes(network);
	return result < 0 ? error_set(error, -result, "cannot list the host's addresses: %s", error_text(-result)) : 0;
}

int network_follow_routes(struct network *network, struct vmm_error *error)
{
	/* Some news was lost. */
	return read_routes(network) == -ENOBUFS ? list_routes(network, error) : 0;
}

/* The local routing table, unlike the interfaces' addresses, has all that the host answers for, whole ranges too. */
static int learn_host_addresses(struct network *network, struct vmm_error *error)
{
	struct sockaddr_nl news = { .nl_family = AF_NETLINK, .nl_groups = RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_ROUTE };

	network->routes = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
	if (network->routes < 0 || bind(network->routes, (struct sockaddr *)&news, sizeof(news)) < 0)
		return error_errno(error, "cannot list the host's addresses");
	return list_routes(network, error);
}

/* passt would go on without a port that it cannot have. */
static int check_port(const struct published_port *port, struct vmm_error *error)
{
	AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_port = htons(port->host),
				       .sin_addr = port->address };

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) < 0 ||
	    bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return error_field_errno(error, "publish", "cannot listen on %s:%u", inet_ntoa(port->address),
					 port->host);
	return 0;
}

static int spawn(pid_t *pid, const char *program, char **argv, int socket, int log, struct vmm_error *error)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none;
	int code;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
	posix_spawn_file_actions_adddup2(&actions, log, STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
	posix_spawn_file_actions_adddup2(&actions, socket, 3);
	posix_spawn_file_actions_addclosefrom_np(&actions, 4);
	/* In a session of its own, so that Ctrl-C leaves the command its network for the grace period. */
	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
	code = posix_spawn(pid, program, &actions, &attributes, argv, (char *[]){ NULL });
	posix_spawnattr_destroy(&attributes);
	posix_spawn_file_actions_destroy(&actions);
	if (code)
		return error_field(error, "net", code, "cannot run passt (%s); install the package passt",
				   error_text(code));
	return 0;
}

static int spawn_passt(struct network *network, const char *program, int socket, struct vmm_error *error)
{
	/* clang-format off */
	static char *const always[] = {
		"passt", "--foreground", "--quiet", "--stderr", "--fd", "3", "--no-map-gw", "--no-dhcp", "--no-dhcpv6",
		"--no-ra", "--address", GUEST, "--netmask", NETMASK, "--gateway", GATEWAY, "--dns-forward", DNS,
	};
	/* clang-format on */
	static char *const ipv6[] = { "--address", GUEST6, "--gateway", GATEWAY6, "--dns-forward", DNS6 };
	const struct net_settings *options = &network->settings;
	char ports[ARRAY_SIZE(options->ports)][sizeof("--tcp-ports=255.255.255.255/65535:65535")];
	char *argv[ARRAY_SIZE(always) + ARRAY_SIZE(ipv6) + ARRAY_SIZE(ports) + 1] = { 0 };
	char **next = mempcpy(argv, always, sizeof(always));
	AUTO_CLOSE int log = tail_open(&network->passt_log, error);

	if (network->host_has_ipv6)
		next = mempcpy(next, ipv6, sizeof(ipv6));
	else
		*next++ = "--ipv4-only";
	for (size_t i = 0; i < options->port_count; i++) {
		const struct published_port *port = &options->ports[i];
		int result = check_port(port, error);

		if (result < 0)
			return result;
		snprintf(ports[i], sizeof(ports[i]), "--tcp-ports=%s/%u:%u", inet_ntoa(port->address), port->host,
			 port->guest);
		*next++ = ports[i];
	}
	return log < 0 ? log : spawn(&network->passt, program, argv, socket, log, error);
}

int network_blame_passt(struct network *network, const char *what, struct vmm_error *error)
{
	char line[256];

	tail_read(&network->passt_log);
	tail_lines(&network->passt_log, 1, line, sizeof(line));
	return error_field(error, "net", EIO, "%s%s%s", what, *line ? ": " : "", line);
}

/* An answer to ARP shows that passt is serving. The question also teaches it the guest's MAC, without which a published
 * port would not work until the guest had spoken. The answer is left for the guest, which ignores it. */
static int await_passt(struct network *network, struct vmm_error *error)
{
	struct __attribute__((packed)) {
		uint32_t length;
		struct ethhdr ethernet;
		struct ether_arp arp;
	} request = {
		.length = htonl(sizeof(request) - sizeof(request.length)),
		.ethernet.h_proto = htons(ETH_P_ARP),
		.arp.ea_hdr = { htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, sizeof(struct in_addr),
				htons(ARPOP_REQUEST) },
	};
	struct pollfd answer = { .fd = network->device.fd, .events = POLLIN };

	memset(request.ethernet.h_dest, UINT8_MAX, ETH_ALEN);
	memcpy(request.ethernet.h_source, network->guest.mac, ETH_ALEN);
	memcpy(request.arp.arp_sha, network->guest.mac, ETH_ALEN);
	memcpy(request.arp.arp_spa, &network->guest.address, sizeof(request.arp.arp_spa));
	memcpy(request.arp.arp_tpa, &network->guest.gateway, sizeof(request.arp.arp_tpa));
	if (send(answer.fd, &request, sizeof(request), MSG_NOSIGNAL) > 0 && poll(&answer, 1, PASST_START_MS) > 0 &&
	    answer.revents == POLLIN)
		return 0;
	return network_blame_passt(network, "passt did not start", error);
}

static void choose_addresses(struct network *network)
{
	struct agent_network *guest = &network->guest;

	guest->mtu = PASST_MTU;
	inet_pton(AF_INET, GUEST, &guest->address);
	inet_pton(AF_INET, NETMASK, &guest->netmask);
	inet_pton(AF_INET, GATEWAY, &guest->gateway);
	inet_pton(AF_INET, DNS, &guest->dns);
	if (!network->host_has_ipv6)
		return;
	inet_pton(AF_INET6, GUEST6, &guest->address6);
	inet_pton(AF_INET6, GATEWAY6, &guest->gateway6);
	inet_pton(AF_INET6, DNS6, &guest->dns6);
}

static int open_user(struct network *network, const char *program, struct vmm_error *error)
{
	int result = learn_host_addresses(network, error) ?: spawn_passt(network, program, network->dead_end, error);

	fd_close(&network->dead_end);
	choose_addresses(network);
	network->device.filter = filter_allows;
	network->device.receive_filter = filter_admits;
	network->device.filter_context = &network->filter;
	return result ?: await_passt(network, error);
}

/* The library would make a tap that is missing, and the guest would talk to nobody. */
static int open_tap(struct network *network, const char *name, struct vmm_error *error)
{
	network->device.backend = VMM_NET_TAP;
	network->device.host_dev_name = name;
	network->guest.mtu = ETH_DATA_LEN;
	if (!if_nametoindex(name))
		return error_field(error, "net", ENODEV,
				   "there is no interface \"%s\"; make it with `ip tuntap add %s mode tap user $USER`",
				   name, name);
	return 0;
}

static bool allow_nothing(UNUSED void *context, UNUSED const uint8_t *frame, UNUSED size_t length)
{
	return false;
}

void network_init(struct network *network)
{
	network->device = (struct vmm_net){ .size = sizeof(network->device), .iface_id = "eth0", .fd = -1 };
	network->routes = network->dead_end = network->passt_log.fd = -1;
	network->filter.settings = &network->settings;
	network->filter.guest = &network->guest;
}

int network_open(struct network *network, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = net_settings_parse(&network->settings, options, error);
	uint8_t *mac = network->guest.mac;
	int ends[2];

	if (result < 0)
		return result;
	network->guest = network->settings.tap_addresses;
	if (getrandom(mac, ETH_ALEN, 0) < 0)
		return error_errno(error, "cannot choose a MAC address");
	mac[0] = 0x06; /* unicast, locally administered */
	if (options->net == VMM_SANDBOX_NET_TAP)
		return open_tap(network, options->tap, error);

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(error, "cannot make the network's socket");
	network->device.backend = VMM_NET_STREAM;
	network->device.fd = ends[0];
	network->device.filter = allow_nothing;
	network->dead_end = ends[1];
	if (options->net == VMM_SANDBOX_NET_NONE)
		return 0;
	return open_user(network, options->passt ? options->passt : PASST_DEFAULT, error);
}

void network_close(struct network *network)
{
	struct pollfd log = { .fd = network->passt_log.fd };

	fd_close(&network->device.fd);
	fd_close(&network->dead_end);
	fd_close(&network->routes);
	/* Its log hangs up as it exits. */
	if (network->passt)
		waitpid(network->passt, NULL, log.fd < 0 || poll(&log, 1, PASST_END_MS) > 0 ? 0 : WNOHANG);
	fd_close(&network->passt_log.fd);
}
