#include <fcntl.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <linux/ipv6.h>
#include <linux/random.h>

#include "agent/agent.h"
#include "base/clock.h"
#include "base/fd.h"

#define INTERFACE "eth0"

/* Without the second call, clones would draw the same numbers until the kernel next reseeds by itself. */
static int reseed(const struct agent_machine *machine, struct vmm_error *error)
{
	AUTO_CLOSE int fd = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
	struct {
		int bits, size;
		uint8_t bytes[sizeof(machine->seed)];
	} entropy = { 8 * sizeof(entropy.bytes), sizeof(entropy.bytes), { 0 } };

	memcpy(entropy.bytes, machine->seed, sizeof(entropy.bytes));
	if (ioctl(fd, RNDADDENTROPY, &entropy) < 0 || ioctl(fd, RNDRESEEDCRNG) < 0)
		return error_errno(error, "the guest cannot reseed its random numbers");
	return 0;
}

static struct sockaddr socket_address(struct in_addr address)
{
	union {
		struct sockaddr_in in;
		struct sockaddr any;
	} both = { .in = { .sin_family = AF_INET, .sin_addr = address } };

	return both.any;
}

static bool set_up(int fd, const char *name, bool up)
{
	struct ifreq request = { .ifr_flags = up ? IFF_UP | IFF_MULTICAST : 0 };

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
	return !ioctl(fd, SIOCSIFFLAGS, &request);
}

static bool set_address(int fd, unsigned long what, struct in_addr address)
{
	return !ioctl(fd, what, &(struct ifreq){ .ifr_name = INTERFACE, .ifr_addr = socket_address(address) });
}

static bool configure_link(int fd, const struct agent_network *network)
{
	struct ifreq mac = { .ifr_name = INTERFACE, .ifr_hwaddr.sa_family = ARPHRD_ETHER };

	/* Looking for duplicates would keep IPv6 from the command for its first second. */
	knob_write(AT_FDCWD, "/proc/sys/net/ipv6/conf/" INTERFACE "/accept_dad", "0");
	memcpy(mac.ifr_hwaddr.sa_data, network->mac, sizeof(network->mac));
	return !ioctl(fd, SIOCSIFHWADDR, &mac) &&
	       !ioctl(fd, SIOCSIFMTU, &(struct ifreq){ .ifr_name = INTERFACE, .ifr_mtu = network->mtu }) &&
	       set_up(fd, INTERFACE, true);
}

static bool configure_ipv4(int fd, const struct agent_network *network)
{
	struct rtentry route = {
		.rt_dst.sa_family = AF_INET,
		.rt_genmask.sa_family = AF_INET,
		.rt_gateway = socket_address(network->gateway),
		.rt_flags = RTF_UP | RTF_GATEWAY,
	};

	return set_address(fd, SIOCSIFADDR, network->address) && set_address(fd, SIOCSIFNETMASK, network->netmask) &&
	       (!network->gateway.s_addr || !ioctl(fd, SIOCADDRT, &route));
}

static bool configure_ipv6(const struct agent_network *network)
{
	AUTO_CLOSE int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	int index = (int)if_nametoindex(INTERFACE);
	struct in6_ifreq address = { network->address6, 64, index };
	struct in6_rtmsg route = { .rtmsg_gateway = network->gateway6,
				   .rtmsg_flags = RTF_UP | RTF_GATEWAY,
				   .rtmsg_ifindex = index };

	/* A kernel without IPv6 still has a network. */
	return fd < 0 || (!ioctl(fd, SIOCSIFADDR, &address) && !ioctl(fd, SIOCADDRT, &route));
}

static int configure_network(const struct agent_network *network, struct vmm_error *error)
{
	AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	set_up(fd, "lo", true);
	/* Forget what the template's warm-up had. */
	set_address(fd, SIOCSIFADDR, (struct in_addr){ INADDR_ANY });
	set_up(fd, INTERFACE, false);
	if (!network->mtu)
		return 0;
	if (!configure_link(fd, network) || (network->address.s_addr && !configure_ipv4(fd, network)) ||
	    (!IN6_IS_ADDR_UNSPECIFIED(&network->address6) && !configure_ipv6(network)))
		return error_errno(error, "the guest cannot configure " INTERFACE);
	return 0;
}

int identity_set(const struct agent_machine *machine, struct agent_machine *earlier, struct vmm_error *error)
{
	struct timespec now = clock_timespec(machine->time_ns);
	bool is_clone = *earlier->hostname;
	bool stays_offline = is_clone && !earlier->network.mtu && !machine->network.mtu;
	int result;

	*earlier = *machine;
	memset(earlier->seed, 0, sizeof(earlier->seed));
	if (clock_settime(CLOCK_REALTIME, &now) < 0 || sethostname(machine->hostname, strlen(machine->hostname)) < 0)
		return error_errno(error, "the guest cannot set its time and name");
	etc_describe(machine, is_clone);
	result = reseed(machine, error);
	return result < 0 || stays_offline ? result : configure_network(&machine->network, error);
}
