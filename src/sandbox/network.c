#include "sandbox/network.h"

#include <net/ethernet.h>
#include <net/if.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "base/fd.h"

/* The library would make a tap that is missing, and the guest would talk to nobody. */
static int open_tap(struct network *network, const char *name, bool may_make, struct vmm_error *error)
{
	network->device.backend = VMM_NET_TAP;
	network->device.host_dev_name = name;
	network->guest.mtu = ETH_DATA_LEN;
	if (!may_make && !if_nametoindex(name))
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
	network->host.routes = network->dead_end = network->passt_log.fd = network->lost = -1;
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
		return open_tap(network, options->tap, options->make_tap, error);

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(error, "cannot make the network's socket");
	network->device.backend = VMM_NET_STREAM;
	network->device.fd = ends[0];
	network->dead_end = ends[1];
	if (options->net == VMM_SANDBOX_NET_USER)
		return passt_start(network, options->passt, error);
	network->device.filter = allow_nothing;
	return 0;
}

void network_lose(struct network *network, int result, const struct vmm_error *error)
{
	if (network->loss)
		return;
	network->loss_error = *error;
	network->loss = result;
	fd_signal(network->lost);
}

void network_close(struct network *network)
{
	fd_close(&network->device.fd);
	fd_close(&network->dead_end);
	fd_close(&network->host.routes);
	fd_close(&network->lost);
	passt_reap(network);
}
