/* The routes of drives, network interfaces, pmem, vsock and entropy. A PATCH changes only the buckets that it gives,
 * so it is decoded over the limiter in force. */
#include <string.h>

#include "api/handlers.h"

static const char *const cache_names[] = { [VMM_CACHE_WRITEBACK] = "Writeback", [VMM_CACHE_UNSAFE] = "Unsafe", NULL };
static const char *const engine_names[] = { [VMM_IO_ASYNC] = "Async", [VMM_IO_SYNC] = "Sync", NULL };

const struct field drive_fields[] = {
	FIELD(vmm_drive, drive_id, .flags = REQUIRED),
	{ .name = "socket", .type = FIELD_UNSUPPORTED, .reason = "vhost-user is not supported; give path_on_host" },
	FIELD(vmm_drive, path_on_host, .flags = REQUIRED),
	FIELD(vmm_drive, is_root_device, .flags = REQUIRED),
	FIELD(vmm_drive, is_read_only),
	FIELD(vmm_drive, partuuid),
	FIELD(vmm_drive, cache_type, .flags = NOT_NULL, .names = cache_names),
	FIELD(vmm_drive, io_engine, .names = engine_names),
	FIELD(vmm_drive, rate_limiter),
	FIELD(vmm_drive, direct, .flags = ZERO_IS_ABSENT),
	FIELD(vmm_drive, shared, .flags = ZERO_IS_ABSENT),
	FIELD(vmm_drive, ephemeral, .flags = ZERO_IS_ABSENT),
	{ 0 },
};

const struct field net_fields[] = {
	FIELD(vmm_net, iface_id, .flags = REQUIRED),
	FIELD(vmm_net, host_dev_name, .flags = REQUIRED),
	FIELD(vmm_net, guest_mac),
	FIELD(vmm_net, mtu, .flags = ZERO_IS_NULL, .min = 68, .max = UINT16_MAX),
	FIELD(vmm_net, rx_rate_limiter),
	FIELD(vmm_net, tx_rate_limiter),
	{ 0 },
};

const struct field pmem_fields[] = {
	FIELD(vmm_pmem, id, .flags = REQUIRED),
	FIELD(vmm_pmem, path_on_host, .flags = REQUIRED),
	FIELD(vmm_pmem, root_device, .flags = NOT_NULL),
	FIELD(vmm_pmem, read_only, .flags = NOT_NULL),
	FIELD(vmm_pmem, rate_limiter),
	{ 0 },
};

const struct field vsock_fields[] = {
	FIELD(vmm_vsock, guest_cid, .flags = REQUIRED, .min = 3, .max = UINT32_MAX),
	FIELD(vmm_vsock, uds_path, .flags = REQUIRED),
	{ .name = "vsock_id", .type = FIELD_OBSOLETE, .flags = ZERO_IS_ABSENT },
	{ 0 },
};

const struct field entropy_fields[] = {
	FIELD(vmm_entropy, rate_limiter),
	{ 0 },
};

static int no_such(const char *kind, const struct call *call, struct vmm_error *error)
{
	return error_set(error, ENOENT, "the VM has no %s \"%s\"", kind, call->id);
}

int put_drive(struct call *call, struct vmm_error *error)
{
	struct vmm_drive drive = { .size = sizeof(drive), .fd = -1, .cache_type = VMM_CACHE_UNSAFE };
	int result = schema_decode(drive_fields, call->body, &drive, error);

	return result < 0 ? result : vmm_set_drive(call->api->vm, &drive, error);
}

int patch_drive(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_drive, drive_id, .flags = REQUIRED),
		FIELD(vmm_drive, path_on_host),
		FIELD(vmm_drive, rate_limiter),
		{ 0 },
	};
	const struct vmm_drive *const *current = call_config(call)->drives;
	struct vmm_drive drive;
	int result;

	while (*current && strcmp((*current)->drive_id, call->id) != 0)
		current++;
	if (!*current)
		return no_such("drive", call, error);
	drive = (struct vmm_drive){ .rate_limiter = (*current)->rate_limiter };
	result = schema_decode(fields, call->body, &drive, error);
	if (!result && !drive.path_on_host && !call_value(call, "rate_limiter"))
		return error_set(error, EINVAL, "give path_on_host, rate_limiter or both");
	if (!result && drive.path_on_host)
		result = vmm_change_drive(call->api->vm, call->id, drive.path_on_host, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_DRIVE, call->id, &drive.rate_limiter, error);
	return result;
}

int put_net(struct call *call, struct vmm_error *error)
{
	struct vmm_net net = { .size = sizeof(net), .fd = -1 };
	int result = schema_decode(net_fields, call->body, &net, error);

	return result < 0 ? result : vmm_set_net(call->api->vm, &net, error);
}

int patch_net(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_net, iface_id, .flags = REQUIRED),
		FIELD(vmm_net, rx_rate_limiter),
		FIELD(vmm_net, tx_rate_limiter),
		{ 0 },
	};
	const struct vmm_net *const *current = call_config(call)->nets;
	struct vmm_net net;
	int result;

	while (*current && strcmp((*current)->iface_id, call->id) != 0)
		current++;
	if (!*current)
		return no_such("network interface", call, error);
	net = **current;
	result = schema_decode(fields, call->body, &net, error);
	if (!result)
		result =
			vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_NET_RX, call->id, &net.rx_rate_limiter, error);
	if (!result)
		result =
			vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_NET_TX, call->id, &net.tx_rate_limiter, error);
	return result;
}

int put_pmem(struct call *call, struct vmm_error *error)
{
	struct vmm_pmem pmem = { .size = sizeof(pmem) };
	int result = schema_decode(pmem_fields, call->body, &pmem, error);

	return result < 0 ? result : vmm_set_pmem(call->api->vm, &pmem, error);
}

int patch_pmem(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_pmem, id, .flags = REQUIRED),
		FIELD(vmm_pmem, rate_limiter),
		{ 0 },
	};
	const struct vmm_pmem *const *current = call_config(call)->pmems;
	struct vmm_pmem pmem;
	int result;

	while (*current && strcmp((*current)->id, call->id) != 0)
		current++;
	if (!*current)
		return no_such("pmem device", call, error);
	pmem = **current;
	result = schema_decode(fields, call->body, &pmem, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_PMEM, call->id, &pmem.rate_limiter, error);
	return result;
}

int put_vsock(struct call *call, struct vmm_error *error)
{
	struct vmm_vsock vsock = { .size = sizeof(vsock) };
	int result = schema_decode(vsock_fields, call->body, &vsock, error);

	if (!result)
		result = vmm_set_vsock(call->api->vm, &vsock, error);
	if (!result)
		api_note_vsock(call->api);
	call->deprecated = call_value(call, "vsock_id");
	return result;
}

int put_entropy(struct call *call, struct vmm_error *error)
{
	struct vmm_entropy entropy = { .size = sizeof(entropy) };
	int result = schema_decode(entropy_fields, call->body, &entropy, error);

	return result < 0 ? result : vmm_set_entropy(call->api->vm, &entropy, error);
}

int patch_entropy(struct call *call, struct vmm_error *error)
{
	struct vmm_entropy entropy;
	int result;

	if (!call_config(call)->entropy)
		return error_set(error, ENOENT, "the VM has no entropy device");
	entropy = *call_config(call)->entropy;
	result = schema_decode_partial(entropy_fields, call->body, &entropy, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_ENTROPY, NULL, &entropy.rate_limiter, error);
	return result;
}
