/* The handle's own life, and the view of its configuration. */
#include "vm/vm.h"

#include "base/sized.h"
#include "vm/machine.h"

#define DEFAULT_MEMORY_MIB 128

static const struct state_field option_fields[] = {
	{ STATE_STRING("scratch_dir", struct vmm_options, scratch_dir) },
	{ 0 },
};
static const struct state_table option_table = { option_fields, NULL };

const char *vmm_version(void)
{
	return VMM_VERSION;
}

int vmm_create(const struct vmm_options *options, struct vmm **vm, struct vmm_error *error)
{
	struct vmm_options checked = { .size = sizeof(checked) };
	int result = options ? sized_copy(&checked, sizeof(checked), options, "vmm_options", error) : 0;
	struct vmm *made;

	if (result < 0)
		return result;
	made = malloc(sizeof(*made));
	if (!made)
		return error_no_memory(error);
	*made = (struct vmm){
		.options = state_clone(&option_table, &checked, sizeof(checked)),
		.log = { checked.log, checked.context },
		.machine_config = { .size = sizeof(struct vmm_machine),
				    .mem_size_mib = DEFAULT_MEMORY_MIB,
				    .vcpu_count = 1 },
		.kernel_fd = -1,
		.initrd_fd = -1,
		.exit_event = fd_event(error),
	};
	result = made->options ? made->exit_event : error_no_memory(error);
	if (result < 0) {
		vmm_destroy(made);
		return result;
	}
	*vm = made;
	return 0;
}

void vmm_destroy(struct vmm *vm)
{
	if (!vm)
		return;
	if (vm->replaces)
		vm->replaces->draft = NULL;
	if (vm->draft)
		vm->draft->replaces = NULL;
	if (vm->machine && userfault_is_lost(&vm->machine->userfault)) {
		/* Threads may be stuck on a page, so nothing that they could touch again may be freed. */
		vm_remove_vsock_socket(vm);
		return;
	}
	machine_destroy(vm);
	vm_clear_config(vm);
	vm_clear_serial(vm);
	fd_close(&vm->exit_event);
	free(vm->options);
	free(vm);
}

int vm_require_new(const struct vmm *vm, const char *what, struct vmm_error *error)
{
	if (vm->state != VMM_NOT_STARTED)
		return error_set(error, EBUSY, "%s can only be set before the VM starts", what);
	return 0;
}

int vm_require_started(const struct vmm *vm, struct vmm_error *error)
{
	return vm->state == VMM_NOT_STARTED ? error_set(error, EINVAL, "the VM has not been started") : 0;
}

const struct vmm_config *vmm_get_config(struct vmm *vm)
{
	vm->view = (struct vmm_config){
		.state = vm->state,
		.machine = &vm->machine_config,
		.cpu = vm->cpu,
		.boot = vm->boot,
		.serial = vm->serial,
		.mmds = vm->mmds,
	};
	vm_device_show(vm);
	return &vm->view;
}
