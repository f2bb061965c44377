/* The processor that the guest sees: CPUID with its topology, CPU templates, and the state in which a vCPU starts. */
#pragma once

#include "base/entry.h"
#include "kvm/kvm.h"

#define CPU_MAX_CPUID_ENTRIES 256

struct cpu_id {
	uint32_t count; /* laid out as struct kvm_cpuid2 */
	uint32_t padding;
	struct kvm_cpuid_entry2 entries[CPU_MAX_CPUID_ENTRIES];
};

/* What all vCPUs of a new VM share. */
struct cpu_model {
	struct cpu_id cpuid;
	const struct vmm_cpu *modifiers; /* of the custom or static template, or NULL */
	uint32_t vcpu_count;
	bool smt;
};

/* Takes what KVM supports and applies custom or, if that is NULL, the machine's template. custom outlives model. */
int cpu_model_init(struct cpu_model *model, const struct kvm *kvm, const struct vmm_machine *machine,
		   const struct vmm_cpu *custom, struct vmm_error *error);

/* Gives a new vCPU its CPUID, MSRs and local APIC. Fills *cpuid with what it set, for snapshots to keep. */
int cpu_configure(const struct cpu_model *model, const struct kvm_vcpu *vcpu, struct cpu_id *cpuid,
		  struct vmm_error *error);

/* Changes a new vCPU's segments and control registers to those of entry, in the ring that its selectors name. */
void cpu_entry_sregs(const struct cpu_entry *entry, struct kvm_sregs *sregs);

/* Points the boot vCPU at the kernel. */
int cpu_enter(const struct kvm_vcpu *vcpu, const struct cpu_entry *entry, struct vmm_error *error);

/* Whether this host can run a guest that has seen saved: the same vendor, and every feature. Names what it lacks. */
int cpu_check_compatible(const struct kvm *kvm, const struct cpu_id *saved, struct vmm_error *error);
