/*
 * A draft is a handle whose settings are only checked and kept. Opening it takes what they need of the host.
 *
 * A draft often needs what the VM that it is to replace still holds: an image's lock, a tap, a socket. The two then
 * share it, so that the VM never has to let go of anything before the draft is known to be good.
 */
#include "vm/vm.h"

int vmm_draft_create(struct vmm *vm, struct vmm **draft, struct vmm_error *error)
{
	int result = vm_require_new(vm, "a configuration", error);

	if (result < 0)
		return result;
	if (vm->only_for_show || vm->replaces || vm->draft)
		return error_set(error, EBUSY, "a VM can have one draft at a time, and a draft none");
	result = vmm_create(vm->options, &vm->draft, error);
	if (result < 0)
		return result;
	vm->draft->only_for_show = true;
	vm->draft->replaces = vm;
	*draft = vm->draft;
	return 0;
}

static int open_all(struct vmm *draft, const void **at_fault, struct vmm_error *error)
{
	int result = draft->boot ? vm_open_boot(draft, error) : 0;

	*at_fault = draft->boot;
	for (uint32_t i = 0; i < draft->device_count && !result; i++) {
		*at_fault = draft->devices[i].config;
		if (!draft->devices[i].is_open)
			result = vm_device_open(draft, &draft->devices[i], error);
	}
	return result;
}

int vmm_draft_open(struct vmm *draft, const void **at_fault, struct vmm_error *error)
{
	const void *last = NULL;
	int result = draft->only_for_show ? open_all(draft, &last, error) : 0;

	if (at_fault)
		*at_fault = result < 0 ? last : NULL;
	draft->only_for_show = result < 0;
	return result;
}

int vm_require_whole(const struct vmm *vm, struct vmm_error *error)
{
	if (vm->only_for_show)
		return error_set(error, EINVAL, "a draft can start only after vmm_draft_open");
	if (vm->draft)
		return error_set(error, EBUSY, "the VM has a draft; destroy that first");
	return 0;
}
