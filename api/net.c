/* The keys and routes of network interfaces. */
#include "api/section.h"

static const struct field net_fields[] = {
	FIELD(vmm_net, iface_id, .flags = REQUIRED),
	FIELD(vmm_net, host_dev_name, .flags = REQUIRED),
	FIELD(vmm_net, guest_mac),
	FIELD(vmm_net, mtu, .flags = ZERO_IS_NULL, .min = 68, .max = UINT16_MAX),
	FIELD(vmm_net, rx_rate_limiter),
	FIELD(vmm_net, tx_rate_limiter),
	{ 0 },
};

static int put_net(struct call *call, struct vmm_error *error)
{
	struct vmm_net net = { .size = sizeof(net), .fd = -1 };
	int result = schema_decode(net_fields, call->body, &net, error);

	return result < 0 ? result : vmm_set_net(call->api->vm, &net, error);
}

static int patch_net(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_net, iface_id, .flags = REQUIRED),
		FIELD(vmm_net, rx_rate_limiter),
		FIELD(vmm_net, tx_rate_limiter),
		{ 0 },
	};
	const struct vmm_net *current = section_find(&net_section, call);
	struct vmm_net net;
	int result;

	if (!current)
		return error_set(error, ENOENT, "the VM has no network interface \"%s\"", call->id);
	net = *current;
	result = schema_decode(fields, call->body, &net, error);
	if (!result)
		result =
			vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_NET_RX, call->id, &net.rx_rate_limiter, error);
	if (!result)
		result =
			vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_NET_TX, call->id, &net.tx_rate_limiter, error);
	return result;
}

static void summarize(const void *config, struct summary *summary)
{
	const struct vmm_net *net = config;

	summary_set(summary, "network", "%s: %s", net->iface_id, or_none(net->host_dev_name));
}

static const struct route routes[] = {
	{ PUT, "/network-interfaces/{iface_id}", put_net, BEFORE_START, SETTINGS, "network" },
	{ PATCH, "/network-interfaces/{iface_id}", patch_net, AFTER_START, SETTINGS, "network" },
	{ DELETE, "/network-interfaces/{iface_id}", refuse_unplug, ANY_TIME, NO_BODY, "" },
	{ 0 },
};

const struct section net_section = {
	.key = "network-interfaces",
	.put = put_net,
	.routes = routes,
	.fields = net_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, nets),
	.is_list = true,
};
