/* What can be done to a VM that has started. */
#include "devices/net/net.h"
#include "io/throttle.h"
#include "vm/machine.h"
#include "vm/metadata.h"

int vmm_pause(struct vmm *vm, struct vmm_error *error)
{
	if (vm->state == VMM_RUNNING)
		machine_pause(vm->machine);
	return vm_require_started(vm, error);
}

int vmm_resume(struct vmm *vm, struct vmm_error *error)
{
	int result;

	if (vm->state != VMM_PAUSED)
		return vm_require_started(vm, error);
	result = vm_take_owed_locks(vm, error);
	if (!result)
		machine_resume(vm->machine);
	return result;
}

int vmm_send_ctrl_alt_del(struct vmm *vm, struct vmm_error *error)
{
	int result = vm_require_started(vm, error);

	if (!result && !i8042_press_ctrl_alt_del(&vm->machine->i8042))
		return error_set(error, ENOBUFS,
				 "the guest does not read its keyboard; Linux needs CONFIG_SERIO_I8042 and "
				 "CONFIG_KEYBOARD_ATKBD");
	return result;
}

static int change_serial_limit(struct vmm *vm, const struct vmm_token_bucket *bucket, struct vmm_error *error)
{
	int result = vm_require_started(vm, error);

	if (result < 0)
		return result;
	serial_set_limit(&vm->machine->serial, bucket);
	if (vm->serial)
		vm->serial->rate_limiter = *bucket;
	return 0;
}

static const struct device_kind *kind_limited_by(enum vmm_limited what)
{
	const struct device_kind *const *kind = device_kinds;

	if ((uint32_t)what >= 32)
		return NULL;
	while (*kind && !((*kind)->limits & BIT(what)))
		kind++;
	return *kind;
}

int vmm_change_rate_limiter(struct vmm *vm, enum vmm_limited what, const char *id,
			    const struct vmm_rate_limiter *limiter, struct vmm_error *error)
{
	const struct device_kind *kind = kind_limited_by(what);
	struct throttle *throttle;
	struct vmm_rate_limiter *setting;
	struct vm_device *device;
	int result;

	if (what == VMM_LIMIT_SERIAL)
		return change_serial_limit(vm, &limiter->bandwidth, error);
	if (!kind)
		return error_set(error, EINVAL, "there is no such rate limiter");
	result = vm_device_running(vm, kind, id, &device, error);
	if (result < 0)
		return result;
	throttle = device->kind->throttle(device, what, &setting);
	*setting = *limiter;
	throttle_configure(throttle, setting);
	return 0;
}

struct visitor {
	void (*visit)(void *context, const struct vmm_counter *counter);
	void *context;
};

static void show(struct visitor visitor, struct counters counters, const char *id)
{
	const counter_t *values = counters.values;

	for (size_t i = 0; counters.names[i]; i++)
		visitor.visit(visitor.context,
			      &(struct vmm_counter){ counters.group, id, counters.names[i], values[i] });
}

void vmm_read_counters(struct vmm *vm, void (*visit)(void *context, const struct vmm_counter *counter), void *context)
{
	static const char *const transport_names[] = { VIRTIO_COUNTERS(COUNTER_NAME) NULL };
	const struct visitor visitor = { visit, context };
	const struct mmds *mmds;

	if (vm->state == VMM_NOT_STARTED)
		return;
	show(visitor, vcpu_group_counters(&vm->machine->vcpus), NULL);
	show(visitor, serial_counters(&vm->machine->serial), NULL);
	show(visitor, i8042_counters(&vm->machine->i8042), NULL);
	for (uint32_t i = 0; i < vm->device_count; i++) {
		const struct virtio_device *device = vm->devices[i].virtio;

		show(visitor, device->counters, vm->devices[i].id);
		show(visitor, (struct counters){ device->counters.group, transport_names, &device->transport_counters },
		     vm->devices[i].id);
	}
	mmds = vm_mmds_find(vm);
	if (mmds)
		show(visitor, *mmds_counters(mmds), NULL);
}
