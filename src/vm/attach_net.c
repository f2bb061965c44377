/* Network interfaces. An open interface's config->fd is our own descriptor. */
#include <arpa/inet.h>
#include <ctype.h>
#include <string.h>

#include "base/fd.h"
#include "base/sized.h"
#include "devices/net/net.h"
#include "vm/metadata.h"

static const struct state_field config_fields[] = {
	{ STATE_STRING("iface_id", struct vmm_net, iface_id) },
	{ STATE_STRING("host_dev_name", struct vmm_net, host_dev_name) },
	{ STATE_STRING("guest_mac", struct vmm_net, guest_mac) },
	{ STATE_BYTES("rx_rate_limiter", struct vmm_net, rx_rate_limiter) },
	{ STATE_BYTES("tx_rate_limiter", struct vmm_net, tx_rate_limiter) },
	{ STATE_BYTES("backend", struct vmm_net, backend) },
	{ STATE_BYTES("mtu", struct vmm_net, mtu) },
	{ 0 },
};
static const struct state_table config_table = { .fields = config_fields };

static struct net *net_of(const struct vm_device *device)
{
	return CONTAINER_OF(device->virtio, struct net, virtio);
}

static int check_mac(struct vmm *vm, struct vmm_net *config, struct vmm_error *error)
{
	uint8_t mac[ETH_ALEN];

	if (!net_parse_mac(config->guest_mac, mac))
		return error_field(error, "guest_mac", EINVAL, "\"%s\" is not a MAC address like 06:00:00:00:00:01",
				   config->guest_mac);
	for (char *digit = (char *)config->guest_mac; *digit; digit++) /* in our own copy */
		*digit = (char)tolower(*digit);
	for (uint32_t i = 0; i < vm->device_count; i++) {
		const struct vmm_net *other = vm->devices[i].config;

		if (vm->devices[i].kind == &net_kind && other->guest_mac &&
		    strcmp(other->iface_id, config->iface_id) != 0 && !strcmp(other->guest_mac, config->guest_mac))
			return error_field(error, "guest_mac", EEXIST, "interface %s already has the address %s",
					   other->iface_id, config->guest_mac);
	}
	return 0;
}

static bool uses_tap(const struct vm_device *device, const char *name)
{
	const struct vmm_net *config = device->config;

	return device->kind == &net_kind && config->backend == VMM_NET_TAP && !strcmp(config->host_dev_name, name);
}

static int check_tap(const struct vmm *vm, const char *name, const struct vm_device *old, struct vmm_error *error)
{
	if (!name)
		return error_set(error, EINVAL, "the tap's name is missing");
	for (const struct vm_device *other = vm->devices; other < vm->devices + vm->device_count; other++)
		if (other != old && uses_tap(other, name))
			return error_set(error, EBUSY,
					 "the tap \"%s\" is in use by the interface %s; give each its own", name,
					 other->id);
	return net_tap_check_name(name, error);
}

static int net_check(struct vmm *vm, struct vm_device *device, const struct vm_device *old, struct vmm_error *error)
{
	struct vmm_net *config = device->config;
	int result;

	if (config->mtu && (config->mtu < ETH_MIN_MTU || config->mtu > ETH_MAX_MTU))
		return error_field(error, "mtu", EINVAL, "the MTU must be from %d to %u, not %u", ETH_MIN_MTU,
				   ETH_MAX_MTU, config->mtu);
	if ((uint32_t)config->backend > VMM_NET_STREAM)
		return error_field(error, "backend", EINVAL, "%u is not a network backend", config->backend);
	if ((config->filter || config->inspect) && config->backend != VMM_NET_STREAM)
		return error_field(error, "filter", EINVAL, "only a stream backend can filter frames");
	result = config->guest_mac ? check_mac(vm, config, error) : 0;
	if (result < 0 || config->backend != VMM_NET_TAP)
		return result;
	return error_blame(error, check_tap(vm, config->host_dev_name, old, error), "host_dev_name");
}

/* The interface that has this tap open, or NULL. vm may be NULL. */
static const struct vm_device *tap_holder(const struct vmm *vm, const char *name)
{
	for (uint32_t i = 0; vm && i < vm->device_count; i++)
		if (vm->devices[i].is_open && uses_tap(&vm->devices[i], name))
			return &vm->devices[i];
	return NULL;
}

/* Returns the descriptor. A tap can be opened only once, so it is shared with the interface that this one replaces. */
static int open_tap(const struct vmm *vm, const char *name, struct vmm_error *error)
{
	const struct vm_device *holder = tap_holder(vm, name);

	if (!holder)
		holder = tap_holder(vm->replaces, name);
	if (holder)
		return fd_duplicate(((const struct vmm_net *)holder->config)->fd, error);
	return error_blame(error, net_tap_open(name, error), "host_dev_name");
}

/* Returns our own descriptor. */
static int adopt_descriptor(const struct vmm_net *config, struct vmm_error *error)
{
	if (config->fd < 0)
		return error_field(error, "fd", EBADF,
				   "interface %s needs a descriptor; to restore it, name it in network_overrides",
				   config->iface_id);
	if (config->backend == VMM_NET_STREAM)
		return error_blame(error, net_stream_adopt(config->fd, error), "fd");
	return error_blame(error, net_tap_adopt(config->fd, error), "fd");
}

static int net_open(struct vmm *vm, struct vm_device *device, UNUSED struct vm_device *old, struct vmm_error *error)
{
	struct vmm_net *config = device->config;
	int fd = config->backend == VMM_NET_TAP ? open_tap(vm, config->host_dev_name, error)
						: adopt_descriptor(config, error);

	if (fd < 0)
		return fd;
	config->fd = fd;
	return 0;
}

static void net_close(UNUSED struct vmm *vm, struct vm_device *device)
{
	struct vmm_net *config = device->config;

	fd_close(&config->fd);
}

static int net_attach(struct vmm *vm, struct vm_device *device, const struct virtio_host *host, struct vmm_error *error)
{
	const struct vmm_net *config = device->config;
	bool serves = vm_mmds_serves(vm, device->id);
	struct mmds *mmds = serves ? vm_mmds_find(vm) : NULL;
	bool first = serves && !mmds;
	struct net *net = NULL;
	int result = first ? mmds_create(host->loop, inet_addr(vm->mmds->ipv4_address), &mmds, error) : 0;

	if (result < 0)
		return result;
	result = net_create(config, mmds, host, &net, error);
	if (first)
		mmds_release(mmds);
	if (result < 0)
		return result;
	device->virtio = &net->virtio;
	return 0;
}

static struct throttle *net_throttle(struct vm_device *device, enum vmm_limited what, struct vmm_rate_limiter **limiter)
{
	struct vmm_net *config = device->config;

	*limiter = what == VMM_LIMIT_NET_RX ? &config->rx_rate_limiter : &config->tx_rate_limiter;
	return what == VMM_LIMIT_NET_RX ? &net_of(device)->rx_throttle : &net_of(device)->tx_throttle;
}

static int net_restore(struct vmm *vm, const struct saved_device *saved, struct vmm_error *error)
{
	struct vmm_net *config = saved->config;

	config->fd = -1;
	for (const struct vmm_net *const *given = saved->request->network_overrides; given && *given; given++) {
		struct vmm_net override;
		int result = sized_copy(&override, sizeof(override), *given, "vmm_net", error);

		if (result < 0)
			return result;
		if (!override.iface_id || !config->iface_id || strcmp(override.iface_id, config->iface_id) != 0)
			continue;
		config->backend = override.backend;
		config->host_dev_name = override.host_dev_name;
		config->fd = override.fd;
		config->filter = override.filter;
		config->inspect = override.inspect;
		config->filter_context = override.filter_context;
	}
	return vm_device_add(vm, &net_kind, config, NULL, error);
}

static int net_check_overrides(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	for (const struct vmm_net *const *net = request->network_overrides; net && *net; net++)
		if (!vm_device_find(vm, &net_kind, (*net)->iface_id))
			return error_field(error, "network_overrides", ENOENT, "the snapshot has no interface \"%s\"",
					   (*net)->iface_id ? (*net)->iface_id : "");
	return 0;
}

const struct device_kind net_kind = {
	.name = "net",
	.id_field = "iface_id",
	.id_offset = offsetof(struct vmm_net, iface_id),
	.config_size = sizeof(struct vmm_net),
	.config_table = &config_table,
	.view_offset = offsetof(struct vmm_config, nets),
	.limits = BIT(VMM_LIMIT_NET_RX) | BIT(VMM_LIMIT_NET_TX),
	.check = net_check,
	.open = net_open,
	.close = net_close,
	.attach = net_attach,
	.throttle = net_throttle,
	.restore = net_restore,
	.check_overrides = net_check_overrides,
};

int vmm_set_net(struct vmm *vm, const struct vmm_net *net, struct vmm_error *error)
{
	return vm_device_set(vm, &net_kind, net, error);
}
