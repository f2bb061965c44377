/* The process behind a user network. passt turns the guest's packets into calls on the host's sockets. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/if_ether.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "sandbox/network.h"

/* The same in every guest, which so learns nothing of the host's. RFC 7335 keeps this subnet for use inside one node.
 */
#define GUEST "192.0.0.2"
#define NETMASK "255.255.255.248"
#define GATEWAY "192.0.0.1"
#define DNS "192.0.0.3"
#define GUEST6 "fd76:6d6d::2"
#define GATEWAY6 "fe80::1"
#define DNS6 "fd76:6d6d::3"
#define GATEWAY_MAC "06:76:6d:6d:00:01"

#define PASST_MTU 65520
#define PASST_START_MS 60000
#define PASST_END_MS 1000
#define PASST_DEFAULT "/usr/bin/passt"

/* passt would go on without a port that it cannot have. With SO_REUSEADDR, two could have the same UDP port. */
static int check_port(const struct published_port *port, struct vmm_error *error)
{
	bool is_tcp = port->protocol == IPPROTO_TCP;
	AUTO_CLOSE int fd = socket(AF_INET, (is_tcp ? SOCK_STREAM : SOCK_DGRAM) | SOCK_CLOEXEC, 0);
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_port = htons(port->host),
				       .sin_addr = port->address };

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ is_tcp }, sizeof(int)) < 0 ||
	    bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return error_field_errno(error, "publish", "cannot listen on %s:%u%s", inet_ntoa(port->address),
					 port->host, is_tcp ? "" : "/udp");
	return 0;
}

static int spawn(pid_t *pid, const char *program, char **argv, int socket, int log, struct vmm_error *error)
{
	static const int stop_signals[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM };
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t blocked;
	int code;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
	posix_spawn_file_actions_adddup2(&actions, log, STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
	posix_spawn_file_actions_adddup2(&actions, socket, 3);
	posix_spawn_file_actions_addclosefrom_np(&actions, 4);
	/* The command keeps its network for the grace period, though Ctrl-C signals a whole session, and systemd a
	 * whole cgroup. passt ends when its socket closes. */
	sigemptyset(&blocked);
	for (size_t i = 0; i < ARRAY_SIZE(stop_signals); i++)
		sigaddset(&blocked, stop_signals[i]);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &blocked);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
	code = posix_spawn(pid, program, &actions, &attributes, argv, (char *[]){ NULL });
	posix_spawnattr_destroy(&attributes);
	posix_spawn_file_actions_destroy(&actions);
	if (code)
		return error_field(error, "net", code, "cannot run passt (%s); install the package passt",
				   error_text(code));
	return 0;
}

/* Left to itself, passt copies from the interface of the default route, and does not start if there is none or that has
 * no MAC address. We give it all that it would copy, so the interface that we name has no effect on where packets go.
 * But Debian 12's passt serves IPv6 only if that interface has a link-local address. */
static int spawn_passt(struct network *network, const char *program, int socket, struct vmm_error *error)
{
	/* clang-format off */
	static char *const always[] = {
		"passt", "--foreground", "--quiet", "--stderr", "--fd", "3", "--no-map-gw", "--no-dhcp", "--no-dhcpv6",
		"--no-ra", "--address", GUEST, "--netmask", NETMASK, "--gateway", GATEWAY, "--dns-forward", DNS,
		"--mac-addr", GATEWAY_MAC, "--interface",
	};
	/* clang-format on */
	static char *const ipv6[] = { "--address", GUEST6, "--gateway", GATEWAY6, "--dns-forward", DNS6 };
	const struct net_settings *options = &network->settings;
	char ports[ARRAY_SIZE(options->ports)][sizeof("--tcp-ports=255.255.255.255/65535:65535")];
	char *argv[ARRAY_SIZE(always) + ARRAY_SIZE(ipv6) + ARRAY_SIZE(ports) + 2] = { 0 };
	char interface[IF_NAMESIZE];
	char **next = mempcpy(argv, always, sizeof(always));
	AUTO_CLOSE int log = tail_open(&network->passt_log, error);

	*next++ = if_indextoname(network->host.link_local_interface, interface) ? interface : "lo";
	if (!IN6_IS_ADDR_UNSPECIFIED(&network->guest.address6))
		next = mempcpy(next, ipv6, sizeof(ipv6));
	else
		*next++ = "--ipv4-only";
	for (size_t i = 0; i < options->port_count; i++) {
		const struct published_port *port = &options->ports[i];
		int result = check_port(port, error);

		if (result < 0)
			return result;
		snprintf(ports[i], sizeof(ports[i]), "--%s-ports=%s/%u:%u",
			 port->protocol == IPPROTO_TCP ? "tcp" : "udp", inet_ntoa(port->address), port->host,
			 port->guest);
		*next++ = ports[i];
	}
	return log < 0 ? log : spawn(&network->passt, program, argv, socket, log, error);
}

int passt_blame(struct network *network, const char *what, struct vmm_error *error)
{
	char line[256];

	tail_read(&network->passt_log);
	tail_lines(&network->passt_log, 1, line, sizeof(line));
	return error_field(error, "net", EIO, "%s%s%s", what, *line ? ": " : "", line);
}

static bool send_probe(const struct network *network)
{
	struct packet probe = filter_probe(&network->guest);
	struct {
		uint32_t length;
		uint8_t frame[PACKET_MAX_HEADERS];
	} record = { 0 };
	size_t length = packet_build(&probe, record.frame);

	record.length = htonl((uint32_t)length);
	memcpy(record.frame + offsetof(struct ethhdr, h_source), network->guest.mac, ETH_ALEN);
	return send(network->device.fd, &record, sizeof(record.length) + length, MSG_NOSIGNAL) > 0;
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
	if (send_probe(network) && send(answer.fd, &request, sizeof(request), MSG_NOSIGNAL) > 0 &&
	    poll(&answer, 1, PASST_START_MS) > 0 && answer.revents == POLLIN)
		return 0;
	return passt_blame(network, "passt did not start", error);
}

static void choose_addresses(struct network *network)
{
	bool resolves_by_ipv4 = !IN6_IS_ADDR_UNSPECIFIED(&network->host.resolvers[0]);
	bool resolves_by_ipv6 = !IN6_IS_ADDR_UNSPECIFIED(&network->host.resolvers[1]);
	struct agent_network *guest = &network->guest;

	guest->mtu = PASST_MTU;
	inet_pton(AF_INET, GUEST, &guest->address);
	inet_pton(AF_INET, NETMASK, &guest->netmask);
	inet_pton(AF_INET, GATEWAY, &guest->gateway);
	inet_pton(AF_INET, DNS, &guest->dns);
	if (!network->host.has_ipv6 && (resolves_by_ipv4 || !resolves_by_ipv6))
		return;
	inet_pton(AF_INET6, GUEST6, &guest->address6);
	inet_pton(AF_INET6, GATEWAY6, &guest->gateway6);
	if (resolves_by_ipv6)
		inet_pton(AF_INET6, DNS6, &guest->dns6);
}

int passt_start(struct network *network, const char *program, struct vmm_error *error)
{
	int result = host_open(&network->host, error);

	if (result < 0)
		return result;
	network->lost = fd_event(error);
	if (network->lost < 0)
		return network->lost;
	choose_addresses(network);
	filter_init(&network->filter, &network->settings, &network->host, &network->guest);
	network->device.inspect = filter_inspect;
	network->device.filter_context = &network->filter;
	result = spawn_passt(network, program ? program : PASST_DEFAULT, network->dead_end, error);
	fd_close(&network->dead_end);
	return result ?: await_passt(network, error);
}

void passt_reap(struct network *network)
{
	struct pollfd log = { .fd = network->passt_log.fd };

	/* Its log hangs up as it exits. */
	if (network->passt)
		waitpid(network->passt, NULL, log.fd < 0 || poll(&log, 1, PASST_END_MS) > 0 ? 0 : WNOHANG);
	fd_close(&network->passt_log.fd);
}
