#include "sandbox/net/settings.h"

#include <arpa/inet.h>
#include <string.h>

#include "base/number.h"

static int parse_number(const char *text, uint16_t most, uint16_t *number, struct vmm_error *error)
{
	uint64_t value;

	if (!number_parse(text, 10, most, &value) || !value)
		return error_set(error, EINVAL, "\"%s\" is not a number from 1 to %u", text, most);
	*number = (uint16_t)value;
	return 0;
}

static int parse_address(const char *text, struct in_addr *address, struct vmm_error *error)
{
	if (text && inet_pton(AF_INET, text, address) != 1)
		return error_set(error, EINVAL, "\"%s\" is not an IPv4 address", text);
	return 0;
}

static int parse_subnet(const char *text, struct agent_network *network, struct vmm_error *error)
{
	AUTO_FREE char *address = strndup(text, strcspn(text, "/"));
	const char *slash = strchr(text, '/');
	uint16_t bits = 32;
	int result;

	if (!address || !slash)
		return error_set(error, EINVAL, "\"%s\" is not an address with its prefix, such as 10.0.0.2/24", text);
	result = parse_address(address, &network->address, error) ?: parse_number(slash + 1, 32, &bits, error);
	network->netmask.s_addr = htonl(UINT32_MAX << (32 - bits));
	return result;
}

/* "[ADDRESS:]HOST_PORT:GUEST_PORT[/PROTOCOL]", or one port for both. */
static int parse_port(const char *text, struct published_port *port, struct vmm_error *error)
{
	AUTO_FREE char *copy = strndup(text, strcspn(text, "/"));
	const char *protocol = strchr(text, '/');
	char *guest = copy, *host;
	int result = 0;

	if (!copy)
		return error_no_memory(error);
	port->protocol = protocol && strcasecmp(protocol, "/udp") == 0 ? IPPROTO_UDP : IPPROTO_TCP;
	if (protocol && port->protocol == IPPROTO_TCP && strcasecmp(protocol, "/tcp") != 0)
		return error_set(error, EINVAL, "\"%s\" has a protocol other than /tcp or /udp", text);
	port->address.s_addr = htonl(INADDR_LOOPBACK);
	host = strsep(&guest, ":");
	if (guest && strchr(guest, ':')) {
		result = parse_address(host, &port->address, error);
		host = strsep(&guest, ":");
	}
	if (!result)
		result = parse_number(host, UINT16_MAX, &port->host, error);
	return result ?: parse_number(guest ? guest : host, UINT16_MAX, &port->guest, error);
}

static int parse_ports(struct net_settings *settings, const char *const *ports, struct vmm_error *error)
{
	int result = 0;

	for (; ports && *ports && !result; ports++) {
		if (settings->port_count == NET_MAX_PORTS)
			return error_set(error, E2BIG, "at most %d ports can be published", NET_MAX_PORTS);
		result = parse_port(*ports, &settings->ports[settings->port_count++], error);
	}
	return result;
}

static int parse_tap(struct agent_network *tap, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = options->ip ? error_blame(error, parse_subnet(options->ip, tap, error), "ip") : 0;

	if (!result)
		result = error_blame(error, parse_address(options->gateway, &tap->gateway, error), "gateway");
	if (!result)
		result = error_blame(error, parse_address(options->dns, &tap->dns, error), "dns");
	if (result < 0 || !options->gateway)
		return result;
	if (!options->ip || ((tap->gateway.s_addr ^ tap->address.s_addr) & tap->netmask.s_addr))
		return error_field(error, "gateway", EINVAL, "the guest needs an ip in the same subnet");
	return 0;
}

/* The first member that is set and needs NET_USER, or NULL. */
static const char *member_of_user(const struct vmm_sandbox_options *options)
{
	if (options->publish && *options->publish)
		return "publish";
	if (options->allow)
		return "allow";
	return options->allow_private ? "allow_private" : NULL;
}

int net_settings_parse(struct net_settings *settings, const struct vmm_sandbox_options *options,
		       struct vmm_error *error)
{
	int result;

	if ((uint32_t)options->net > VMM_SANDBOX_NET_TAP)
		return error_field(error, "net", EINVAL, "%u is not a kind of network", options->net);
	if (options->net != VMM_SANDBOX_NET_USER && member_of_user(options))
		return error_field(error, member_of_user(options), EINVAL, "it needs net to be user");
	if (options->net != VMM_SANDBOX_NET_TAP && (options->tap || options->ip || options->gateway || options->dns))
		return error_field(error, "net", EINVAL, "tap, ip, gateway and dns need it to be a tap");
	if (options->net == VMM_SANDBOX_NET_TAP && !options->tap)
		return error_field(error, "tap", EINVAL, "the interface's name is missing");
	if (options->net == VMM_SANDBOX_NET_TAP)
		return parse_tap(&settings->tap_addresses, options, error);
	if (options->net == VMM_SANDBOX_NET_NONE)
		return 0;

	settings->allow_private = options->allow_private;
	settings->allow.log = (struct log){ options->log, options->context };
	result = error_blame(error, parse_ports(settings, options->publish, error), "publish");
	if (result < 0)
		return result;
	return error_blame(error, allow_parse(&settings->allow, options->allow, error), "allow");
}
