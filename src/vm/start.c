/* Booting a kernel. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "boot/boot.h"
#include "boot/cmdline.h"
#include "vm/machine.h"

#define DEFAULT_BOOT_ARGS                                                                                              \
	"console=ttyS0 quiet reboot=k nomodule i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce "                 \
	"percpu_alloc=page 8250.skip_txen_test=1"

/* Whether the user's own reboot= makes an ordinary reset a warm one. Its items are told by their first letters. */
static bool reboots_warm(const struct cmdline *line)
{
	bool warm = false;

	for (const char *item = cmdline_find(line, "reboot"); item; item += *item == ',') {
		if (*item && strchr("wchsg", *item))
			warm = *item == 'w';
		item += strcspn(item, ", ");
		if (*item != ',')
			break;
	}
	return warm;
}

/* A panic is to reset the machine, and to leave another flag than a reboot does. */
static int add_panic_arguments(struct machine *machine, struct cmdline *line, struct vmm_error *error)
{
	bool warm = reboots_warm(line);
	int result = cmdline_add(line, error, "reboot=panic_%s", warm ? "cold" : "warm");

	machine->panic_flag = warm ? RESET_FLAG_COLD : RESET_FLAG_WARM;
	if (!result && !cmdline_find(line, "panic"))
		result = cmdline_add(line, error, "panic=-1");
	return result;
}

/* Linux obeys the last of each argument. Firecracker's clients say "ro" and count on the device's mode all the same, so
 * only a user who names the root chooses its mode too. */
static int add_root(struct cmdline *line, const char *kind, const char *name, bool read_only, struct vmm_error *error)
{
	const char *mode = read_only ? "ro" : "rw";

	if (!cmdline_find(line, "root"))
		return cmdline_add(line, error, "root=%s%s %s", kind, name, mode);
	if (cmdline_find(line, "ro") || cmdline_find(line, "rw"))
		return 0;
	return cmdline_add(line, error, "%s", mode);
}

static int add_pmem_root(struct cmdline *line, uint32_t index, bool read_only, struct vmm_error *error)
{
	char number[12];
	int result;

	snprintf(number, sizeof(number), "%u", index);
	result = add_root(line, "/dev/pmem", number, read_only, error);
	if (result < 0 || cmdline_find(line, "rootwait"))
		return result;
	/* Linux finds persistent memory in the background. */
	return cmdline_add(line, error, "rootwait=10");
}

static int add_root_arguments(const struct vmm_config *config, struct cmdline *line, struct vmm_error *error)
{
	const struct vmm_drive *drive = config->drives[0];

	if (drive && drive->is_root_device && drive->partuuid)
		return add_root(line, "PARTUUID=", drive->partuuid, drive->is_read_only, error);
	if (drive && drive->is_root_device)
		return add_root(line, "/dev/", "vda", drive->is_read_only, error);
	for (uint32_t i = 0; config->pmems[i]; i++)
		if (config->pmems[i]->root_device)
			return add_pmem_root(line, i, config->pmems[i]->read_only, error);
	return 0;
}

static int compose_command_line(struct machine *machine, struct cmdline *line, struct vmm_error *error)
{
	struct vmm *vm = machine->vm;
	int result = cmdline_init(line, vm->boot->boot_args ? vm->boot->boot_args : DEFAULT_BOOT_ARGS, error);

	if (result < 0)
		return result;
	machine->pic_only = cmdline_find(line, "noapic") || cmdline_find(line, "nolapic");
	result = add_panic_arguments(machine, line, error);
	if (!result)
		result = cmdline_add(line, error, "pci=off");
	if (!result)
		result = add_root_arguments(vmm_get_config(vm), line, error);
	for (uint32_t i = 0; i < (vm->boot->spare_places ? VMM_MAX_DEVICES : vm->device_count) && !result; i++) {
		struct device_place place = device_place_usual(i, machine->pic_only);

		result = cmdline_add(line, error, "virtio_mmio.device=4K@%#" PRIx64 ":%u", place.address, place.line);
	}
	return result;
}

static int load_kernel(struct machine *machine, const struct cmdline *line, struct boot_result *loaded,
		       struct vmm_error *error)
{
	const struct vmm *vm = machine->vm;
	const uint16_t flag = RESET_FLAG_UNTOUCHED;
	const struct boot_request request = { .kernel_fd = vm->kernel_fd,
					      .initrd_fd = vm->initrd_fd,
					      .initrd_data = vm->boot->initrd_data,
					      .initrd_size = vm->boot->initrd_size,
					      .command_line = line->text,
					      .vcpu_count = vm->machine_config.vcpu_count };
	int result = boot_load(&machine->memory, &request, loaded, error);

	if (result < 0)
		return error_prefix(error, result, "cannot boot \"%s\"", vm->boot->kernel_image_path);
	return memory_write(&machine->memory, BOOT_RESET_FLAG, &flag, sizeof(flag)) ? 0 : -EFAULT;
}

static int set_up_vcpus(struct machine *machine, const struct cpu_entry *entry, struct vmm_error *error)
{
	struct vcpu *vcpus = machine->vcpus.vcpus;
	struct cpu_model model;
	int result = cpu_model_init(&model, &machine->kvm, &machine->vm->machine_config, machine->vm->cpu, error);

	for (uint32_t i = 0; i < machine->vcpus.count && !result; i++)
		result = cpu_configure(&model, &vcpus[i].kvm, &vcpus[i].cpuid, error);
	if (result < 0)
		return result;
	for (size_t i = 0; model.modifiers && i < model.modifiers->msr_modifier_count; i++)
		msr_list_add(&machine->msrs, (uint32_t)model.modifiers->msr_modifiers[i].addr);
	return cpu_enter(&vcpus[0].kvm, entry, error);
}

/* On Intel the first vCPU adds a memory slot, which stalls for milliseconds if it closely follows the irqchip. So the
 * kernel is loaded between the two. A bad kernel is reported first, even on a host that has no KVM. */
static int connect_and_load(struct machine *machine, struct boot_result *loaded, struct vmm_error *error)
{
	struct cmdline line;
	int result = compose_command_line(machine, &line, error);
	int connected;

	if (result < 0)
		return result;
	connected = machine_connect(machine, error);
	result = load_kernel(machine, &line, loaded, error);
	return result < 0 ? result : connected;
}

static int boot(struct machine *machine, struct vmm_error *error)
{
	struct boot_result loaded;
	int result = connect_and_load(machine, &loaded, error);

	if (!result)
		result = machine_add_vcpus(machine, error);
	if (result < 0)
		return result;
	if (loaded.is_linux && !kvm_has_hardware())
		return error_set(
			error, ENOTSUP,
			"Linux cannot boot on this host: its KVM works in software, without VT-x or AMD-V. Use a "
			"machine that has one, or turn on nested virtualization; see `vmm doctor`");
	result = set_up_vcpus(machine, &loaded.entry, error);
	return result < 0 ? result : machine_launch(machine, error);
}

int vmm_start(struct vmm *vm, struct vmm_error *error)
{
	int result;

	if (vm->state != VMM_NOT_STARTED)
		return error_set(error, EBUSY, "the VM has been started already");
	if (!vm->boot)
		return error_set(error, EINVAL, "the VM has no kernel; set its boot source first");
	result = vm_require_whole(vm, error);
	if (!result)
		result = machine_create(vm, error);
	if (!result)
		result = boot(vm->machine, error);
	if (result < 0) {
		machine_destroy(vm);
		return result;
	}
	if (vm->boot->start_paused)
		vm->state = VMM_PAUSED;
	else
		machine_resume(vm->machine);

	/* The guest is not waiting for any of this. */
	kvm_defer_teardown(&vm->machine->kvm);
	fd_close(&vm->kernel_fd);
	fd_close(&vm->initrd_fd);
	return 0;
}
