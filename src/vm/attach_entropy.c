#include "devices/entropy.h"
#include "vm/vm.h"

static int attach_entropy(UNUSED struct vmm *vm, struct vm_device *device, const struct virtio_host *host,
			  struct vmm_error *error)
{
	return entropy_create(host, device->config, &device->virtio, error);
}

static struct throttle *find_throttle(struct vm_device *device, UNUSED enum vmm_limited what,
				      struct vmm_rate_limiter **config)
{
	*config = &((struct vmm_entropy *)device->config)->rate_limiter;
	return entropy_throttle(device->virtio);
}

static const struct state_field config_fields[] = {
	{ STATE_BYTES("rate_limiter", struct vmm_entropy, rate_limiter) },
	{ 0 },
};

static const struct state_table config_table = { .fields = config_fields };

const struct device_kind entropy_kind = {
	.name = "entropy",
	.config_size = sizeof(struct vmm_entropy),
	.config_table = &config_table,
	.view_offset = offsetof(struct vmm_config, entropy),
	.limits = BIT(VMM_LIMIT_ENTROPY),
	.attach = attach_entropy,
	.throttle = find_throttle,
};

int vmm_set_entropy(struct vmm *vm, const struct vmm_entropy *entropy, struct vmm_error *error)
{
	return vm_device_set(vm, &entropy_kind, entropy, error);
}
