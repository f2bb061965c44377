#include "vm/machine.h"

#include <fcntl.h>
#include <linux/serial_reg.h>
#include <linux/virtio_mmio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vm/file_use.h"

#define SERIAL_PORT 0x3f8
#define SERIAL_LINE 4
#define I8042_PORT 0x60
#define I8042_LINE 1
#define CMOS_PORT 0x70

/* Enough for a VM's own descriptors, and for those and a thousand vsock connections. */
#define USUAL_DESCRIPTORS 256
#define VSOCK_DESCRIPTORS 2048

struct device_place machine_device_place(const struct machine *machine, uint32_t index)
{
	const struct device_place *recorded = &machine->vm->devices[index].place;

	return recorded->address ? *recorded : device_place_usual(index, machine->pic_only);
}

static int open_serial_file(const char *path, struct vmm_error *error)
{
	const int flags = O_CREAT | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
	int fd = open(path, O_WRONLY | flags, 0666);

	if (fd < 0 && errno == ENXIO) /* a FIFO with no reader yet */
		fd = open(path, O_RDWR | flags, 0666);
	return fd < 0 ? error_field_errno(error, "serial_out_path", "cannot open \"%s\"", path) : fd;
}

static int add_serial(struct machine *machine, struct vmm_error *error)
{
	const struct vmm_serial unset = { .input_fd = -1, .output_fd = -1 };
	const struct vmm_serial *config = machine->vm->serial ? machine->vm->serial : &unset;
	struct serial_host host = { config->input_fd,
				    config->output_fd,
				    &machine->loop,
				    &machine->vm->log,
				    &machine->vcpus.stop_waiting,
				    config->when_full == VMM_SERIAL_DROP };
	int result;

	if (config->serial_out_path) {
		struct stat status;
		bool is_new = lstat(config->serial_out_path, &status) < 0;

		host.output_fd = open_serial_file(config->serial_out_path, error);
		if (host.output_fd < 0)
			return host.output_fd;
		machine->serial_file = host.output_fd;
		machine->made_serial_file = is_new;
	}
	result = serial_init(&machine->serial, &host, error);
	if (result < 0)
		return result;
	machine->has_serial = true;
	serial_set_limit(&machine->serial, &config->rate_limiter);
	bus_add(&machine->ports, serial_bus_range(&machine->serial, SERIAL_PORT));
	return 0;
}

static int add_i8042(struct machine *machine, struct vmm_error *error)
{
	int result = i8042_init(&machine->i8042, machine_on_reset, error);

	if (result < 0)
		return result;
	machine->has_i8042 = true;
	bus_add(&machine->ports, i8042_bus_range(&machine->i8042, I8042_PORT));
	return 0;
}

/* With one processor, spinning would only keep the guest from sending its next request. */
static bool may_poll(const struct vmm_machine *config)
{
	return !config->no_polling && threads_run_in_parallel();
}

static int add_virtio(struct machine *machine, struct vmm_error *error)
{
	struct vmm *vm = machine->vm;
	const struct virtio_host host = { .memory = &machine->memory,
					  .loop = &machine->loop,
					  .hook = &machine->hook,
					  .options = vm->options,
					  .log = &vm->log,
					  .stop_waiting = &machine->vcpus.stop_waiting,
					  .polling = may_poll(&vm->machine_config) };

	for (uint32_t i = 0; i < vm->device_count; i++) {
		struct vm_device *device = &vm->devices[i];
		int result = device->kind->attach(vm, device, &host, error);

		if (result < 0)
			return result;
		bus_add(&machine->mmio, virtio_bus_range(device->virtio, machine_device_place(machine, i).address));
	}
	return 0;
}

static int add_memory(struct machine *machine, struct vmm_error *error)
{
	const struct vmm_machine *config = &machine->vm->machine_config;
	uint64_t size = min_u64(config->mem_size_mib, UINT64_MAX / MIB) * MIB;
	int result = memory_create(&machine->memory, size, config->huge_pages, error);

	machine->memory.track_writes = config->track_dirty_pages;
	return error_blame(error, result, "mem_size_mib");
}

/* Once a process has threads, growing its descriptor table waits for an RCU grace period. */
static void grow_descriptor_table(struct vmm *vm)
{
	int wanted = vm_device_find(vm, &vsock_kind, NULL) ? VSOCK_DESCRIPTORS : USUAL_DESCRIPTORS;
	AUTO_CLOSE int last = -1;

	for (; last < 0 && wanted >= USUAL_DESCRIPTORS; wanted /= 2)
		last = fcntl(vm->exit_event, F_DUPFD_CLOEXEC, wanted - 1);
}

static void on_entering(struct vcpu_group *group)
{
	serial_resume(&CONTAINER_OF(group, struct machine, vcpus)->serial);
}

/* Creating the KVM VM is slow, and so is asking which CPUID it supports if the host is itself a VM. Neither depends on
 * a setting, so the IO thread does both before it is confined, while the control thread makes the devices.
 * Whoever needs a step that has failed repeats it, and so learns the cause. */
static int start_io_thread(void *context, enum vmm_thread role)
{
	struct machine *machine = context;
	int system = kvm_open(&machine->kvm, NULL) < 0 ? -1 : machine->kvm.system;

	machine->kvm_was_tried = 1;
	futex_wake(&machine->kvm_was_tried);
	machine->supported->count = CPU_MAX_CPUID_ENTRIES;
	if (system < 0 || kvm_ioctl(system, KVM_GET_SUPPORTED_CPUID, machine->supported, NULL) < 0)
		machine->supported->count = 0;
	return machine->hook.start ? machine->hook.start(machine->hook.context, role) : 0;
}

int machine_create(struct vmm *vm, struct vmm_error *error)
{
	struct machine *machine;
	int result = vm_check_files(vm, error);

	if (result < 0)
		return result;
	machine = calloc(1, sizeof(*machine));
	if (!machine)
		return error_no_memory(error);
	vm->machine = machine;
	machine->vm = vm;
	machine->hook = (struct thread_hook){ vm->options->thread_start, vm->options->context };
	machine->kvm = KVM_CLOSED;
	machine->serial_file = -1;
	machine->userfault = USERFAULT_NONE;
	machine->userfault.lost = machine_on_memory_lost;
	machine->vcpus = (struct vcpu_group){
		.ports = &machine->ports, .mmio = &machine->mmio, .entering = on_entering, .ended = machine_on_vcpu_end
	};
	machine->ports.absent_reads_zero = vm->options->absent_reads_zero;
	machine->mmio.absent_reads_zero = vm->options->absent_reads_zero;
	bus_add(&machine->ports, cmos_bus_range(&machine->cmos, CMOS_PORT));
	if (vm->machine_config.boot_timer)
		bus_add(&machine->mmio, boot_timer_start(&machine->boot_timer, &vm->log));
	grow_descriptor_table(vm);

	machine->supported = malloc(sizeof(*machine->supported));
	if (!machine->supported)
		return error_no_memory(error);
	result = loop_init(&machine->loop, error);
	machine->has_loop = !result;
	/* A seccomp filter takes as long to install as much of what follows, so the threads come first. */
	if (!result)
		result = loop_prepare(&machine->loop, (struct thread_hook){ start_io_thread, machine }, error);
	if (!result)
		result = vcpu_group_create(&machine->vcpus, vm->machine_config.vcpu_count, machine->hook, error);
	if (!result)
		result = add_memory(machine, error);
	if (!result)
		result = add_serial(machine, error);
	if (!result)
		result = add_i8042(machine, error);
	return result < 0 ? result : add_virtio(machine, error);
}

static int connect_kicks(struct machine *machine, struct vmm_error *error)
{
	const struct vmm *vm = machine->vm;
	int result = 0;

	for (uint32_t i = 0; i < vm->device_count && !result; i++)
		result = kvm_add_kick(&machine->kvm,
				      GPA(machine_device_place(machine, i).address + VIRTIO_MMIO_QUEUE_NOTIFY),
				      vm->devices[i].virtio->kick.fd, error);
	return result;
}

/* An acknowledgement would be half of the exits that an interrupt costs. */
static void coalesce_writes(const struct machine *machine)
{
	coalesced_add(&machine->kvm, COALESCED_PORT, SERIAL_PORT + UART_LCR, 1);
	for (uint32_t i = 0; i < machine->vm->device_count; i++)
		coalesced_add(&machine->kvm, COALESCED_MMIO,
			      machine_device_place(machine, i).address + VIRTIO_MMIO_INTERRUPT_ACK, sizeof(uint32_t));
}

static int connect_lines(struct machine *machine, struct vmm_error *error)
{
	const struct vmm *vm = machine->vm;
	int result = kvm_add_irq(&machine->kvm, SERIAL_LINE, machine->serial.irq, error);

	if (!result)
		result = kvm_add_irq(&machine->kvm, I8042_LINE, machine->i8042.irq, error);
	for (uint32_t i = 0; i < vm->device_count && !result; i++)
		result = kvm_add_irq(&machine->kvm, machine_device_place(machine, i).line, vm->devices[i].virtio->irq,
				     error);
	return result;
}

int machine_connect(struct machine *machine, struct vmm_error *error)
{
	struct kvm *kvm = &machine->kvm;
	int result = 0;

	while (!machine->kvm_was_tried)
		futex_wait(&machine->kvm_was_tried, 0, 0);
	if (kvm->vm < 0)
		result = kvm_open(kvm, error);
	if (!result)
		result = kvm_set_memory(kvm, &machine->memory, machine->memory.track_writes, error);
	if (!result)
		result = connect_kicks(machine, error);
	if (!result)
		coalesce_writes(machine);
	if (!result)
		result = kvm_create_irqchip(kvm, error);
	return result < 0 ? result : connect_lines(machine, error);
}

int machine_add_vcpus(struct machine *machine, struct vmm_error *error)
{
	int result = vcpu_group_open(&machine->vcpus, &machine->kvm, error);

	if (!result)
		result = thread_await(&machine->loop.thread, error);
	if (!result && machine->supported->count)
		machine->kvm.supported = machine->supported;
	return result;
}

int machine_launch(struct machine *machine, struct vmm_error *error)
{
	const struct vmm *vm = machine->vm;
	int result = loop_start(&machine->loop, error);

	machine->kvm.supported = NULL;
	free(machine->supported);
	machine->supported = NULL;
	for (uint32_t i = 0; i < vm->device_count && !result; i++)
		if (vm->devices[i].virtio->own_loop)
			result = loop_start(vm->devices[i].virtio->own_loop, error);
	return result < 0 ? result : vcpu_group_start(&machine->vcpus, error);
}

/* The devices that one loop serves. */
struct loop_share {
	const struct vmm *vm;
	struct loop *loop;
};

static void for_each_device(const struct loop_share *share, void (*act)(struct virtio_device *device))
{
	for (uint32_t i = 0; i < share->vm->device_count; i++)
		if (share->vm->devices[i].virtio->host.loop == share->loop)
			act(share->vm->devices[i].virtio);
}

static void quiesce_devices(void *argument)
{
	const struct loop_share *share = argument;

	for_each_device(share, virtio_pause);
	for_each_device(share, virtio_settle);
	loop_set_paused(share->loop, true);
}

static void wake_devices(void *argument)
{
	const struct loop_share *share = argument;

	for_each_device(share, virtio_resume);
	loop_set_paused(share->loop, false);
}

static void call_on_each_loop(struct machine *machine, void (*function)(void *argument))
{
	struct loop_share share = { machine->vm, &machine->loop };

	loop_call(share.loop, function, &share);
	for (uint32_t i = 0; i < share.vm->device_count; i++) {
		share.loop = share.vm->devices[i].virtio->own_loop;
		if (share.loop)
			loop_call(share.loop, function, &share);
	}
}

void machine_pause(struct machine *machine)
{
	vcpu_group_pause(&machine->vcpus);
	call_on_each_loop(machine, quiesce_devices);
	machine->vm->state = VMM_PAUSED;
}

void machine_resume(struct machine *machine)
{
	if (machine->vm->state == VMM_PAUSED) {
		call_on_each_loop(machine, wake_devices);
		i8042_resume(&machine->i8042);
	}
	machine->next_snapshot = (struct snapshot_id){ 0 };
	machine->vm->state = VMM_RUNNING;
	vcpu_group_resume(&machine->vcpus);
}

static void detach(struct vmm *vm, struct vm_device *device)
{
	if (!device->virtio)
		return;
	if (device->virtio->own_loop)
		loop_stop(device->virtio->own_loop);
	device->virtio->ops->destroy(device->virtio);
	device->virtio = NULL;
	if (device->kind->detach)
		device->kind->detach(vm, device);
}

void machine_destroy(struct vmm *vm)
{
	struct machine *machine = vm->machine;

	if (!machine)
		return;
	vcpu_group_destroy(&machine->vcpus, &machine->kvm);
	if (vm->state == VMM_RUNNING)
		call_on_each_loop(machine, quiesce_devices);
	loop_stop(&machine->loop);

	for (uint32_t i = 0; i < vm->device_count; i++)
		detach(vm, &vm->devices[i]);
	if (machine->has_serial)
		serial_destroy(&machine->serial);
	if (machine->has_i8042)
		i8042_destroy(&machine->i8042);
	fd_close(&machine->serial_file);
	if (machine->made_serial_file && vm->state == VMM_NOT_STARTED)
		unlink(vm->serial->serial_out_path);
	if (machine->has_loop)
		loop_destroy(&machine->loop);
	memory_destroy(&machine->memory);
	userfault_close(&machine->userfault); /* last, or Linux would first visit every page */
	kvm_close(&machine->kvm);
	free(machine->supported);
	free(machine);
	vm->machine = NULL;
	vm->state = VMM_NOT_STARTED;
}
