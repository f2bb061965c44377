#include "kvm/cpu.h"

#include <asm/processor-flags.h>
#include <cpuid.h>
#include <inttypes.h>
#include <string.h>

#include "kvm/cpu_template.h"
#include "kvm/cpuid.h"

#define FEATURE_TSC_DEADLINE ((uint32_t)BIT(24))
#define FEATURE_HYPERVISOR ((uint32_t)BIT(31))
#define LEAF_BRAND_FIRST 0x80000002
#define LEAF_BRAND_LAST 0x80000004

#define MSR_MISC_ENABLE 0x1a0
#define MISC_ENABLE_FAST_STRINGS BIT(0)
#define MSR_MTRR_DEFAULT_TYPE 0x2ff
#define MTRR_ENABLED_WRITE_BACK 0x806

#define APIC_LINT0 0x350
#define APIC_LINT1 0x360
#define APIC_DELIVER_NMI 0x400
#define APIC_DELIVER_EXTINT 0x700

#define EFER_LONG_MODE (BIT(8) | BIT(10)) /* enabled and active */

enum { SEGMENT_DATA = 0x3, SEGMENT_CODE = 0xb, SEGMENT_BUSY_TSS = 0xb };

/* What firmware would have set. KVM's own values suit the other MSRs. */
static const struct vmm_msr_modifier boot_msrs[] = {
	{ MSR_MISC_ENABLE, MISC_ENABLE_FAST_STRINGS, MISC_ENABLE_FAST_STRINGS },
	{ MSR_MTRR_DEFAULT_TYPE, UINT64_MAX, MTRR_ENABLED_WRITE_BACK },
};

static int find_static_template(enum vmm_cpu_template which, const struct vmm_cpu **modifiers, struct vmm_error *error)
{
	struct kvm_cpuid_entry2 host;

	*modifiers = NULL;
	if (which == VMM_CPU_TEMPLATE_NONE)
		return 0;
	__cpuid(1, host.eax, host.ebx, host.ecx, host.edx);
	return cpu_template_find(which, host.eax, modifiers, error);
}

/* The most that a guest can have on this host. */
static int read_offer(const struct kvm *kvm, struct cpu_id *cpuid, struct vmm_error *error)
{
	uint32_t added = FEATURE_HYPERVISOR; /* without which Linux does not look for kvm-clock */
	int result = 0;

	if (kvm->supported) {
		*cpuid = *kvm->supported;
	} else {
		*cpuid = (struct cpu_id){ .count = CPU_MAX_CPUID_ENTRIES };
		result = kvm_ioctl(kvm->system, KVM_GET_SUPPORTED_CPUID, cpuid, error);
	}
	if (result < 0)
		return result;
	if (kvm_capability(kvm, KVM_CAP_TSC_DEADLINE_TIMER))
		added |= FEATURE_TSC_DEADLINE;
	cpuid_change(cpuid, 0x1, 0, VMM_CPUID_ECX, added, added);
	cpuid_restrict(cpuid);
	return 0;
}

/* KVM leaves the processor's name empty. */
static void copy_brand(struct cpu_id *cpuid)
{
	for (uint32_t i = 0; i < cpuid->count; i++) {
		struct kvm_cpuid_entry2 *entry = &cpuid->entries[i];

		if (entry->function >= LEAF_BRAND_FIRST && entry->function <= LEAF_BRAND_LAST)
			__cpuid(entry->function, entry->eax, entry->ebx, entry->ecx, entry->edx);
	}
}

static int check_capabilities(const struct kvm *kvm, const struct vmm_cpu *modifiers, struct vmm_error *error)
{
	for (size_t i = 0; i < modifiers->kvm_capability_count; i++) {
		const struct vmm_kvm_capability *capability = &modifiers->kvm_capabilities[i];

		if (capability->required && !kvm_capability(kvm, capability->number))
			return error_field(error, "kvm_capabilities", ENOTSUP, "this host's KVM lacks capability %u",
					   capability->number);
	}
	return 0;
}

int cpu_model_init(struct cpu_model *model, const struct kvm *kvm, const struct vmm_machine *machine,
		   const struct vmm_cpu *custom, struct vmm_error *error)
{
	int result = read_offer(kvm, &model->cpuid, error);

	model->vcpu_count = machine->vcpu_count;
	model->smt = machine->smt;
	model->modifiers = custom;
	if (!result && !custom)
		result = find_static_template(machine->cpu_template, &model->modifiers, error);
	if (result < 0)
		return result;
	copy_brand(&model->cpuid);
	if (!model->modifiers)
		return 0;
	result = check_capabilities(kvm, model->modifiers, error);
	if (!result)
		result = cpu_template_apply(model->modifiers, &model->cpuid, error);
	return error_prefix(error, result, "cannot apply the CPU template");
}

static int modify_msr(const struct kvm_vcpu *vcpu, const struct vmm_msr_modifier *modifier, struct vmm_error *error)
{
	struct {
		uint32_t count; /* laid out as struct kvm_msrs */
		uint32_t padding;
		struct kvm_msr_entry entry;
	} msrs = { .count = 1, .entry.index = (uint32_t)modifier->addr };
	int done = modifier->addr <= UINT32_MAX ? kvm_ioctl(vcpu->fd, KVM_GET_MSRS, &msrs, error) : 0;

	if (done <= 0)
		return done ? done : error_set(error, ENOTSUP, "this host's KVM has no MSR 0x%" PRIx64, modifier->addr);
	msrs.entry.data = (msrs.entry.data & ~modifier->mask) | (modifier->value & modifier->mask);
	done = kvm_ioctl(vcpu->fd, KVM_SET_MSRS, &msrs, error);
	if (!done)
		return error_set(error, ENOTSUP, "this host's KVM refuses the value 0x%llx for MSR 0x%" PRIx64,
				 msrs.entry.data, modifier->addr);
	return done < 0 ? done : 0;
}

static int modify_msrs(const struct kvm_vcpu *vcpu, const struct vmm_msr_modifier *modifiers, size_t count,
		       struct vmm_error *error)
{
	int result = 0;

	for (size_t i = 0; i < count && !result; i++)
		result = modify_msr(vcpu, &modifiers[i], error);
	return result;
}

/* The MultiProcessor Specification's virtual wire mode (3.6.2.2), by which a guest with "noapic" hears the PIC. */
static int wire_local_apic(const struct kvm_vcpu *vcpu, struct vmm_error *error)
{
	const uint32_t lint0 = APIC_DELIVER_EXTINT;
	const uint32_t lint1 = APIC_DELIVER_NMI;
	struct kvm_lapic_state apic = { 0 };
	int result = kvm_ioctl(vcpu->fd, KVM_GET_LAPIC, &apic, error);

	if (result < 0)
		return result;
	memcpy(apic.regs + APIC_LINT0, &lint0, sizeof(lint0));
	memcpy(apic.regs + APIC_LINT1, &lint1, sizeof(lint1));
	return kvm_ioctl(vcpu->fd, KVM_SET_LAPIC, &apic, error);
}

int cpu_configure(const struct cpu_model *model, const struct kvm_vcpu *vcpu, struct cpu_id *cpuid,
		  struct vmm_error *error)
{
	int result;

	/* The pages of the unused entries stay untouched. */
	cpuid->count = model->cpuid.count;
	cpuid->padding = 0;
	memcpy(cpuid->entries, model->cpuid.entries, cpuid->count * sizeof(*cpuid->entries));
	result = cpuid_set_topology(cpuid, model->vcpu_count, model->smt, vcpu->index, error);
	if (!result)
		result = kvm_ioctl(vcpu->fd, KVM_SET_CPUID2, cpuid, error);
	if (!result)
		result = modify_msrs(vcpu, boot_msrs, ARRAY_SIZE(boot_msrs), error);
	if (!result && model->modifiers) {
		result =
			modify_msrs(vcpu, model->modifiers->msr_modifiers, model->modifiers->msr_modifier_count, error);
		error_blame(error, error_prefix(error, result, "cannot apply the CPU template"), "msr_modifiers");
	}
	/* The other vCPUs' local APICs are reset by the INIT that wakes them. */
	return result || vcpu->index ? result : wire_local_apic(vcpu, error);
}

static struct kvm_segment flat_segment(uint16_t selector, uint8_t type, bool long_mode)
{
	return (struct kvm_segment){
		.limit = UINT32_MAX,
		.selector = selector,
		.type = type,
		.present = 1,
		.dpl = selector & 3,
		.db = !long_mode,
		.s = 1,
		.l = long_mode,
		.g = 1,
	};
}

void cpu_entry_sregs(const struct cpu_entry *entry, struct kvm_sregs *sregs)
{
	sregs->cs = flat_segment(entry->code_selector, SEGMENT_CODE, entry->long_mode);
	sregs->ss = flat_segment(entry->data_selector, SEGMENT_DATA, false);
	sregs->ds = sregs->es = sregs->fs = sregs->gs = sregs->ss;
	sregs->tr = (struct kvm_segment){
		.limit = 0x67,
		.selector = entry->task_selector,
		.type = SEGMENT_BUSY_TSS,
		.present = 1,
	};
	sregs->gdt = (struct kvm_dtable){ .base = entry->gdt_base, .limit = entry->gdt_limit };
	sregs->idt = (struct kvm_dtable){ 0 };
	sregs->cr0 = X86_CR0_PE | X86_CR0_ET;
	if (entry->long_mode) {
		sregs->cr0 |= X86_CR0_PG;
		sregs->cr3 = entry->cr3;
		sregs->cr4 = X86_CR4_PAE;
		sregs->efer = EFER_LONG_MODE;
	}
}

int cpu_enter(const struct kvm_vcpu *vcpu, const struct cpu_entry *entry, struct vmm_error *error)
{
	struct kvm_regs regs = {
		.rip = entry->rip,
		.rsp = entry->rsp,
		.rbx = entry->rbx,
		.rsi = entry->rsi,
		.rflags = X86_EFLAGS_FIXED,
	};
	struct kvm_sregs sregs = { 0 };
	int result = kvm_ioctl(vcpu->fd, KVM_GET_SREGS, &sregs, error);

	if (result < 0)
		return result;
	cpu_entry_sregs(entry, &sregs);
	result = kvm_ioctl(vcpu->fd, KVM_SET_SREGS, &sregs, error);
	return result ? result : kvm_ioctl(vcpu->fd, KVM_SET_REGS, &regs, error);
}

int cpu_check_compatible(const struct kvm *kvm, const struct cpu_id *saved, struct vmm_error *error)
{
	char saved_vendor[CPUID_VENDOR_BYTES];
	char vendor[CPUID_VENDOR_BYTES];
	struct cpu_id offered;
	int result = read_offer(kvm, &offered, error);

	if (result < 0)
		return result;
	cpuid_vendor(saved, saved_vendor);
	cpuid_vendor(&offered, vendor);
	if (strcmp(saved_vendor, vendor) != 0)
		return error_set(error, ENOTSUP, "the guest ran on a processor by %s, and this host's is by %s",
				 saved_vendor, vendor);
	return error_prefix(error, cpuid_check_features(&offered, saved, error),
			    "the guest needs a CPU template that suits both hosts");
}
