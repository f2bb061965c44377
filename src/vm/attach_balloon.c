#include <inttypes.h>
#include <string.h>

#include "base/sized.h"
#include "devices/balloon.h"
#include "vm/vm.h"

/* The arguments of a call on the IO thread. */
struct balloon_call {
	struct vm_device *device;
	struct vmm_balloon wanted;
	enum vmm_hinting command;
	struct vmm_balloon_status status;
	bool refused; /* for want of a driver */
};

static int run_call(struct balloon_call *call, void (*function)(void *call), struct vmm_error *error)
{
	loop_call(call->device->virtio->host.loop, function, call);
	if (call->refused)
		return error_set(
			error, EAGAIN,
			"the guest has not started its balloon driver yet; try again, or build its kernel with "
			"CONFIG_VIRTIO_BALLOON");
	return 0;
}

static int check_amount(const struct vmm *vm, const struct vmm_balloon *config, struct vmm_error *error)
{
	uint64_t most = min_u64(vm->machine_config.mem_size_mib, BALLOON_MAX_MIB);

	if (config->amount_mib > most)
		return error_field(error, "amount_mib", EINVAL,
				   "the balloon cannot take %u MiB from a guest that has %" PRIu64, config->amount_mib,
				   most);
	return 0;
}

static int check_balloon(struct vmm *vm, struct vm_device *device, UNUSED const struct vm_device *old,
			 struct vmm_error *error)
{
	return check_amount(vm, device->config, error);
}

static int attach_balloon(UNUSED struct vmm *vm, struct vm_device *device, const struct virtio_host *host,
			  struct vmm_error *error)
{
	return balloon_create(host, device->config, &device->virtio, error);
}

static const struct state_field config_fields[] = {
	{ STATE_BYTES("amount_mib", struct vmm_balloon, amount_mib) },
	{ STATE_BYTES("stats_polling_interval_s", struct vmm_balloon, stats_polling_interval_s) },
	{ STATE_BOOL("deflate_on_oom", struct vmm_balloon, deflate_on_oom) },
	{ STATE_BOOL("free_page_hinting", struct vmm_balloon, free_page_hinting) },
	{ STATE_BOOL("free_page_reporting", struct vmm_balloon, free_page_reporting) },
	{ 0 },
};

static const struct state_table config_table = { .fields = config_fields };

const struct device_kind balloon_kind = {
	.name = "balloon",
	.config_size = sizeof(struct vmm_balloon),
	.config_table = &config_table,
	.view_offset = offsetof(struct vmm_config, balloon),
	.check = check_balloon,
	.attach = attach_balloon,
};

static void call_configure(void *argument)
{
	struct balloon_call *call = argument;
	struct vmm_balloon *config = call->device->config;

	call->refused = call->wanted.amount_mib != config->amount_mib && !call->device->virtio->active;
	if (call->refused)
		return;
	config->amount_mib = call->wanted.amount_mib;
	config->stats_polling_interval_s = call->wanted.stats_polling_interval_s;
	balloon_configure(call->device->virtio, config);
}

static int change_balloon(struct vmm *vm, struct vm_device *device, const struct vmm_balloon *given,
			  struct vmm_error *error)
{
	const struct vmm_balloon *config = device->config;
	struct vmm_balloon wanted;
	int result = sized_copy(&wanted, sizeof(wanted), given, "vmm_balloon", error);

	if (!result)
		result = check_amount(vm, &wanted, error);
	if (result < 0)
		return result;
	if (!wanted.stats_polling_interval_s != !config->stats_polling_interval_s)
		return error_field(error, "stats_polling_interval_s", EINVAL,
				   "the balloon's statistics can be turned on or off only before the start");
	if (wanted.deflate_on_oom != config->deflate_on_oom || wanted.free_page_hinting != config->free_page_hinting ||
	    wanted.free_page_reporting != config->free_page_reporting)
		return error_set(error, EINVAL, "the balloon's features can be changed only before the start");
	return run_call(&(struct balloon_call){ .device = device, .wanted = wanted }, call_configure, error);
}

int vmm_set_balloon(struct vmm *vm, const struct vmm_balloon *balloon, struct vmm_error *error)
{
	struct vm_device *device = vm_device_find(vm, &balloon_kind, NULL);

	if (device && vm->state != VMM_NOT_STARTED)
		return change_balloon(vm, device, balloon, error);
	return vm_device_set(vm, &balloon_kind, balloon, error);
}

static void call_status(void *argument)
{
	struct balloon_call *call = argument;

	balloon_status(call->device->virtio, &call->status);
}

int vmm_get_balloon_status(struct vmm *vm, struct vmm_balloon_status *status, struct vmm_error *error)
{
	struct balloon_call call = { 0 };
	int result = vm_device_running(vm, &balloon_kind, NULL, &call.device, error);

	if (!result)
		result = sized_copy(&call.status, sizeof(call.status), status, "vmm_balloon_status", error);
	if (result < 0)
		return result;
	loop_call(call.device->virtio->host.loop, call_status, &call);
	call.status.size = status->size;
	memcpy(status, &call.status, min_u64(status->size, sizeof(call.status)));
	return 0;
}

static void call_hint(void *argument)
{
	struct balloon_call *call = argument;

	call->refused = !call->device->virtio->active;
	if (!call->refused)
		balloon_hint(call->device->virtio, call->command);
}

int vmm_balloon_hint(struct vmm *vm, enum vmm_hinting command, struct vmm_error *error)
{
	struct balloon_call call = { .command = command };
	int result = vm_device_running(vm, &balloon_kind, NULL, &call.device, error);

	if (result < 0)
		return result;
	if (command > VMM_HINTING_STOP)
		return error_set(error, EINVAL, "%u is not a hinting command", command);
	if (!((const struct vmm_balloon *)call.device->config)->free_page_hinting)
		return error_set(error, EINVAL, "the balloon cannot hint: set free_page_hinting before the start");
	return run_call(&call, call_hint, error);
}
