#include "kvm/kvm.h"

#include <cpuid.h>
#include <fcntl.h>
#include <liburing.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

/* Three pages in the hole that VT-x needs for real mode, on processors that cannot run it directly. */
#define TSS_ADDRESS 0xfffbd000

#define CPUID_VMX (1U << 5)
#define CPUID_AMD_FEATURES 0x80000001
#define CPUID_SVM (1U << 2)

/* What every VM uses, beyond the calls that KVM's documentation names basic. Linux has had all of these since before
 * 5.10. What a host may well lack is asked for where it is used. */
#define NAMED(capability) capability, #capability
static const struct {
	uint32_t number;
	const char *name;
} essentials[] = {
	{ NAMED(KVM_CAP_USER_MEMORY) },  { NAMED(KVM_CAP_READONLY_MEM) },   { NAMED(KVM_CAP_SET_TSS_ADDR) },
	{ NAMED(KVM_CAP_EXT_CPUID) },    { NAMED(KVM_CAP_IMMEDIATE_EXIT) }, { NAMED(KVM_CAP_IOEVENTFD_ANY_LENGTH) },
	{ NAMED(KVM_CAP_IRQCHIP) },      { NAMED(KVM_CAP_IRQFD) },          { NAMED(KVM_CAP_MP_STATE) },
	{ NAMED(KVM_CAP_VCPU_EVENTS) },  { NAMED(KVM_CAP_XSAVE) },          { NAMED(KVM_CAP_DEBUGREGS) },
	{ NAMED(KVM_CAP_ADJUST_CLOCK) }, { NAMED(KVM_CAP_SIGNAL_MSI) },
};

int kvm_call(int fd, unsigned long request, uintptr_t argument, const char *name, struct vmm_error *error)
{
	int result;

	do
		result = ioctl(fd, request, argument);
	while (result < 0 && errno == EINTR);
	return result < 0 ? error_errno(error, "%s failed", name) : result;
}

bool kvm_has_hardware(void)
{
	uint32_t eax, ebx, ecx, edx;

	if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & CPUID_VMX))
		return true;
	return __get_cpuid(CPUID_AMD_FEATURES, &eax, &ebx, &ecx, &edx) && (ecx & CPUID_SVM);
}

static int explain_no_kvm(int cause, struct vmm_error *error)
{
	const char *cure;

	if (cause == EACCES || cause == EPERM)
		cure = "; join its group (sudo usermod -aG kvm $USER) and log in again";
	else if (cause != ENOENT && cause != ENODEV && cause != ENXIO)
		cure = "; see `vmm doctor`";
	else if (kvm_has_hardware())
		cure = "; load the module (sudo modprobe kvm_intel, or kvm_amd), or pass the device to this container";
	else
		cure = "; this processor shows neither VT-x nor AMD-V: turn that on in the firmware or, in a VM, "
		       "turn on nested virtualization";
	return error_set(error, cause, "cannot open " KVM_PATH ": %s%s", error_text(cause), cure);
}

int kvm_capability(const struct kvm *kvm, uint32_t capability)
{
	int value = ioctl(kvm->vm, KVM_CHECK_EXTENSION, (uintptr_t)capability);

	return value < 0 ? 0 : value;
}

static int create_vm(struct kvm *kvm, struct vmm_error *error)
{
	int result = kvm_ioctl(kvm->system, KVM_GET_VCPU_MMAP_SIZE, 0, error);

	if (result < 0)
		return result;
	kvm->run_size = (size_t)result;
	result = kvm_ioctl(kvm->system, KVM_CREATE_VM, 0, error);
	if (result < 0)
		return result;
	kvm->vm = result;

	for (size_t i = 0; i < ARRAY_SIZE(essentials); i++)
		if (!kvm_capability(kvm, essentials[i].number))
			return error_set(error, ENOTSUP, "this host's KVM lacks %s; use Linux 5.10 or later",
					 essentials[i].name);

	if (kvm_capability(kvm, KVM_CAP_COALESCED_PIO))
		kvm->coalesced_page = (size_t)kvm_capability(kvm, KVM_CAP_COALESCED_MMIO);

	/* Performance counters are not kept in snapshots, and on AMD no CPUID bit hides them. */
	if (kvm_capability(kvm, KVM_CAP_PMU_CAPABILITY) & KVM_PMU_CAP_DISABLE) {
		struct kvm_enable_cap no_counters = { .cap = KVM_CAP_PMU_CAPABILITY, .args = { KVM_PMU_CAP_DISABLE } };

		result = kvm_ioctl(kvm->vm, KVM_ENABLE_CAP, &no_counters, error);
	}
	return result < 0 ? result : kvm_ioctl(kvm->vm, KVM_SET_TSS_ADDR, TSS_ADDRESS, error);
}

int kvm_open(struct kvm *kvm, struct vmm_error *error)
{
	int result;

	*kvm = KVM_CLOSED;
	kvm->system = open(KVM_PATH, O_RDWR | O_CLOEXEC);
	if (kvm->system < 0)
		return explain_no_kvm(error_number(), error);
	result = create_vm(kvm, error);
	if (result < 0)
		kvm_close(kvm);
	return result;
}

void kvm_close(struct kvm *kvm)
{
	fd_close(&kvm->vm);
	fd_close(&kvm->system);
	fd_close(&kvm->teardown_ring);
}

static int set_slots(const struct kvm *kvm, const struct memory *memory, uint32_t count, bool log_dirty,
		     struct vmm_error *error)
{
	int result = 0;

	for (uint32_t i = 0; i < count && !result; i++) {
		const struct memory_region *region = &memory->regions[i];
		struct kvm_userspace_memory_region slot = {
			.slot = i,
			.flags = region->read_only ? KVM_MEM_READONLY : 0,
			.guest_phys_addr = region->start.value,
			.memory_size = region->size,
			.userspace_addr = (uintptr_t)region->host,
		};

		if (log_dirty && i < memory->ram_region_count)
			slot.flags |= KVM_MEM_LOG_DIRTY_PAGES;
		result = kvm_ioctl(kvm->vm, KVM_SET_USER_MEMORY_REGION, &slot, error);
	}
	return result;
}

int kvm_set_memory(const struct kvm *kvm, const struct memory *memory, bool log_dirty, struct vmm_error *error)
{
	int result = set_slots(kvm, memory, memory->region_count, log_dirty, error);

	return error_prefix(error, result, "this host cannot give a guest that much memory");
}

int kvm_log_dirty(const struct kvm *kvm, const struct memory *memory, bool on, struct vmm_error *error)
{
	return set_slots(kvm, memory, memory->ram_region_count, on, error);
}

int kvm_collect_dirty(const struct kvm *kvm, struct memory *memory, struct vmm_error *error)
{
	for (uint32_t i = 0; i < memory->ram_region_count; i++) {
		const struct memory_region *region = &memory->regions[i];
		_Atomic uint64_t *dirty = memory->dirty + (uint64_t)(region->host - memory->ram) / PAGE_BYTES / 64;
		size_t words = pages_bitmap_bytes(region->size) / sizeof(uint64_t);
		AUTO_FREE uint64_t *written = calloc(words, sizeof(*written));
		struct kvm_dirty_log log = { .slot = i, .dirty_bitmap = written };
		int result = written ? kvm_ioctl(kvm->vm, KVM_GET_DIRTY_LOG, &log, error) : error_no_memory(error);

		if (result < 0)
			return result;
		for (size_t word = 0; word < words; word++)
			if (written[word])
				dirty[word] |= written[word];
	}
	return 0;
}

int kvm_add_kick(const struct kvm *kvm, struct gpa address, int eventfd, struct vmm_error *error)
{
	/* With no length, KVM need not even decode the instruction. */
	struct kvm_ioeventfd kick = { .addr = address.value, .fd = eventfd };

	return kvm_ioctl(kvm->vm, KVM_IOEVENTFD, &kick, error);
}

int kvm_create_irqchip(const struct kvm *kvm, struct vmm_error *error)
{
	struct kvm_pit_config pit = { .flags = KVM_PIT_SPEAKER_DUMMY };
	int result;

	/* Both can be left out of the kernel since Linux 6.17. */
	if (!kvm_capability(kvm, KVM_CAP_PIT2) || !kvm_capability(kvm, KVM_CAP_PIT_STATE2))
		return error_set(error, ENOTSUP,
				 "this host's KVM has no PIT and no IOAPIC; its kernel needs CONFIG_KVM_IOAPIC=y");
	result = kvm_ioctl(kvm->vm, KVM_CREATE_IRQCHIP, 0, error);
	return result < 0 ? result : kvm_ioctl(kvm->vm, KVM_CREATE_PIT2, &pit, error);
}

int kvm_add_irq(const struct kvm *kvm, uint32_t line, struct irq irq, struct vmm_error *error)
{
	struct kvm_irqfd route = { .fd = (uint32_t)irq.fd, .gsi = line };

	return kvm_ioctl(kvm->vm, KVM_IRQFD, &route, error);
}

int kvm_vcpu_open(const struct kvm *kvm, uint32_t index, struct kvm_vcpu *vcpu, struct vmm_error *error)
{
	AUTO_CLOSE int fd = kvm_ioctl(kvm->vm, KVM_CREATE_VCPU, index, error);
	void *run;

	if (fd < 0)
		return fd;
	run = mmap(NULL, kvm->run_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (run == MAP_FAILED)
		return error_errno(error, "cannot map a vCPU");
	*vcpu = (struct kvm_vcpu){ fd_take(&fd), index, run };
	return 0;
}

void kvm_vcpu_close(const struct kvm *kvm, struct kvm_vcpu *vcpu)
{
	munmap(vcpu->run, kvm->run_size);
	fd_close(&vcpu->fd);
}

/* A ring lets go of its registered files on a kernel thread. This one is never enabled, so it can do nothing else. */
void kvm_defer_teardown(struct kvm *kvm)
{
	struct io_uring_params parameters = { .flags = IORING_SETUP_R_DISABLED };
	AUTO_CLOSE int ring = io_uring_setup(1, &parameters);

	if (ring >= 0 && !io_uring_register((uint32_t)ring, IORING_REGISTER_FILES, &kvm->vm, 1))
		kvm->teardown_ring = fd_take(&ring);
}
