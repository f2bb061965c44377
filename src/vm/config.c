/* The settings that are not virtio devices: the machine, the CPU template, the kernel and the serial port. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "base/sized.h"
#include "boot/cmdline.h"
#include "vm/vm.h"

#define MAX_MODIFIERS 4096

static const struct state_field machine_fields[] = {
	{ STATE_BYTES("mem_size_mib", struct vmm_machine, mem_size_mib) },
	{ STATE_BYTES("vcpu_count", struct vmm_machine, vcpu_count) },
	{ STATE_BYTES("huge_pages", struct vmm_machine, huge_pages) },
	{ STATE_BYTES("cpu_template", struct vmm_machine, cpu_template) },
	{ STATE_BOOL("smt", struct vmm_machine, smt) },
	{ STATE_BOOL("track_dirty_pages", struct vmm_machine, track_dirty_pages) },
	{ STATE_BOOL("boot_timer", struct vmm_machine, boot_timer) },
	{ STATE_BOOL("no_polling", struct vmm_machine, no_polling) },
	{ 0 },
};

static const char *check_enums(const void *object)
{
	const struct vmm_machine *machine = object;

	if ((uint32_t)machine->huge_pages > VMM_HUGE_PAGES_2M)
		return "huge_pages has an unknown value";
	return (uint32_t)machine->cpu_template > VMM_CPU_TEMPLATE_T2A ? "cpu_template has an unknown value" : NULL;
}

const struct state_table machine_config_table = { machine_fields, check_enums };

static const struct state_field boot_fields[] = {
	{ STATE_STRING("kernel_image_path", struct vmm_boot, kernel_image_path) },
	{ STATE_STRING("initrd_path", struct vmm_boot, initrd_path) },
	{ STATE_STRING("boot_args", struct vmm_boot, boot_args) },
	{ 0 },
};
const struct state_table boot_config_table = { boot_fields, NULL };

static const struct state_field serial_fields[] = {
	{ STATE_STRING("serial_out_path", struct vmm_serial, serial_out_path) },
	{ 0 },
};
static const struct state_table serial_config_table = { serial_fields, NULL };

/* What every setter here begins with. */
static int admit(const struct vmm *vm, const char *what, void *own, size_t size, const void *given, const char *type,
		 struct vmm_error *error)
{
	int result = vm_require_new(vm, what, error);

	return result < 0 ? result : sized_copy(own, size, given, type, error);
}

static int check_machine(struct vmm *vm, const struct vmm_machine *machine, struct vmm_error *error)
{
	const struct vmm_balloon *balloon = vmm_get_config(vm)->balloon;
	const char *problem = check_enums(machine);

	if (problem)
		return error_set(error, EINVAL, "%s", problem);
	if (machine->vcpu_count < 1 || machine->vcpu_count > VMM_MAX_VCPUS)
		return error_field(error, "vcpu_count", EINVAL, "a VM has 1 to %d vCPUs, not %u", VMM_MAX_VCPUS,
				   machine->vcpu_count);
	if (machine->smt && machine->vcpu_count > 1 && machine->vcpu_count % 2)
		return error_field(error, "vcpu_count", EINVAL, "with smt, the number of vCPUs must be 1 or even");
	if (!machine->mem_size_mib)
		return error_field(error, "mem_size_mib", EINVAL, "a VM needs at least 1 MiB of memory");
	if (machine->huge_pages == VMM_HUGE_PAGES_2M && machine->mem_size_mib % 2)
		return error_field(error, "mem_size_mib", EINVAL, "with 2M huge pages, the number of MiB must be even");
	if (balloon && balloon->amount_mib > machine->mem_size_mib)
		return error_field(error, "mem_size_mib", EINVAL, "%" PRIu64 " MiB is less than the balloon's %u MiB",
				   machine->mem_size_mib, balloon->amount_mib);
	return 0;
}

static void clear_cpu(struct vmm *vm)
{
	free(vm->cpu);
	vm->cpu = NULL;
}

int vmm_set_machine(struct vmm *vm, const struct vmm_machine *machine, struct vmm_error *error)
{
	struct vmm_machine config;
	int result = admit(vm, "the machine", &config, sizeof(config), machine, "vmm_machine", error);

	if (!result)
		result = check_machine(vm, &config, error);
	if (result < 0)
		return result;
	if (config.cpu_template != VMM_CPU_TEMPLATE_NONE)
		clear_cpu(vm);
	vm->machine_config = config;
	return 0;
}

/* Copies an array to *next, and moves that on. */
static const void *stash(uint8_t **next, const void *array, size_t bytes)
{
	void *copy = *next;

	if (bytes)
		*next = mempcpy(copy, array, bytes);
	return copy;
}

int vmm_set_cpu(struct vmm *vm, const struct vmm_cpu *cpu, struct vmm_error *error)
{
	struct vmm_cpu config, *copy;
	size_t msr_bytes, cpuid_bytes, capability_bytes;
	uint8_t *next;
	int result = admit(vm, "the CPU template", &config, sizeof(config), cpu, "vmm_cpu", error);

	if (result < 0)
		return result;
	if (max_u64(config.cpuid_modifier_count, max_u64(config.msr_modifier_count, config.kvm_capability_count)) >
	    MAX_MODIFIERS)
		return error_set(error, E2BIG, "a CPU template's lists can have at most %d entries", MAX_MODIFIERS);
	msr_bytes = config.msr_modifier_count * sizeof(*config.msr_modifiers);
	cpuid_bytes = config.cpuid_modifier_count * sizeof(*config.cpuid_modifiers);
	capability_bytes = config.kvm_capability_count * sizeof(*config.kvm_capabilities);
	copy = malloc(sizeof(*copy) + msr_bytes + cpuid_bytes + capability_bytes);
	if (!copy)
		return error_no_memory(error);

	*copy = config;
	next = (uint8_t *)(copy + 1);
	copy->msr_modifiers = stash(&next, config.msr_modifiers, msr_bytes);
	copy->cpuid_modifiers = stash(&next, config.cpuid_modifiers, cpuid_bytes);
	copy->kvm_capabilities = stash(&next, config.kvm_capabilities, capability_bytes);
	free(vm->cpu);
	vm->cpu = copy;
	vm->machine_config.cpu_template = VMM_CPU_TEMPLATE_NONE;
	return 0;
}

static void clear_boot(struct vmm *vm)
{
	fd_close(&vm->kernel_fd);
	fd_close(&vm->initrd_fd);
	free(vm->initrd);
	free(vm->boot);
	vm->initrd = NULL;
	vm->boot = NULL;
}

static int check_boot(const struct vmm_boot *boot, struct vmm_error *error)
{
	struct cmdline line;

	if (!boot->kernel_image_path)
		return error_field(error, "kernel_image_path", EINVAL, "a kernel is needed");
	if (boot->initrd_path && boot->initrd_data)
		return error_field(error, "initrd_path", EINVAL, "give either initrd_path or initrd_data");
	return boot->boot_args ? cmdline_init(&line, boot->boot_args, error) : 0;
}

/* Changes vm->kernel_fd and vm->initrd_fd only if both files open. */
static int open_boot_files(struct vmm *vm, const struct vmm_boot *boot, struct vmm_error *error)
{
	AUTO_CLOSE int kernel_fd = fd_open_file(boot->kernel_image_path, O_RDONLY, error);
	int initrd_fd = -1;

	if (kernel_fd < 0)
		return error_blame(error, kernel_fd, "kernel_image_path");
	if (boot->initrd_path) {
		initrd_fd = fd_open_file(boot->initrd_path, O_RDONLY, error);
		if (initrd_fd < 0)
			return error_blame(error, initrd_fd, "initrd_path");
	}
	fd_close(&vm->kernel_fd);
	fd_close(&vm->initrd_fd);
	vm->kernel_fd = fd_take(&kernel_fd);
	vm->initrd_fd = initrd_fd;
	return 0;
}

int vm_open_boot(struct vmm *vm, struct vmm_error *error)
{
	return open_boot_files(vm, vm->boot, error);
}

int vmm_set_boot(struct vmm *vm, const struct vmm_boot *boot, struct vmm_error *error)
{
	AUTO_FREE void *initrd = NULL;
	struct vmm_boot config, *copy;
	int result = admit(vm, "the kernel", &config, sizeof(config), boot, "vmm_boot", error);

	if (!result)
		result = check_boot(&config, error);
	if (result < 0)
		return result;
	if (config.initrd_data) {
		initrd = malloc(max_u64(config.initrd_size, 1));
		if (!initrd)
			return error_no_memory(error);
		config.initrd_data = memcpy(initrd, config.initrd_data, config.initrd_size);
	}
	copy = state_clone(&boot_config_table, &config, sizeof(config));
	if (!copy)
		return error_no_memory(error);
	result = vm->only_for_show ? 0 : open_boot_files(vm, copy, error);
	if (result < 0) {
		free(copy);
		return result;
	}

	free(vm->boot);
	free(vm->initrd);
	vm->boot = copy;
	vm->initrd = initrd;
	initrd = NULL;
	return 0;
}

void vm_clear_serial(struct vmm *vm)
{
	if (vm->serial) {
		fd_close(&vm->serial->input_fd);
		fd_close(&vm->serial->output_fd);
	}
	free(vm->serial);
	vm->serial = NULL;
}

int vmm_set_serial(struct vmm *vm, const struct vmm_serial *serial, struct vmm_error *error)
{
	AUTO_CLOSE int input = -1;
	AUTO_CLOSE int output = -1;
	struct vmm_serial config, *copy;
	int result = admit(vm, "the serial port", &config, sizeof(config), serial, "vmm_serial", error);

	if (result < 0)
		return result;
	if (config.when_full > VMM_SERIAL_DROP)
		return error_field(error, "when_full", EINVAL, "there is no such setting");
	if (config.input_fd >= 0) {
		input = fd_duplicate(config.input_fd, error);
		if (input < 0)
			return error_blame(error, input, "input_fd");
	}
	if (config.output_fd >= 0 && !config.serial_out_path) {
		output = fd_duplicate(config.output_fd, error);
		if (output < 0)
			return error_blame(error, output, "output_fd");
	}
	copy = state_clone(&serial_config_table, &config, sizeof(config));
	if (!copy)
		return error_no_memory(error);

	copy->input_fd = fd_take(&input);
	copy->output_fd = fd_take(&output);
	vm_clear_serial(vm);
	vm->serial = copy;
	return 0;
}

void vm_clear_config(struct vmm *vm)
{
	vm_device_clear(vm);
	clear_boot(vm);
	clear_cpu(vm);
	free(vm->mmds);
	vm->mmds = NULL;
}
