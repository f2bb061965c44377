/* Saving and restoring what KVM holds: the vCPUs, the interrupt controllers, the PIT and the clock. */
#pragma once

#include "kvm/vcpu.h"
#include "state/state.h"

#define MSR_LIST_CAPACITY 512

struct msr_list {
	uint32_t count; /* laid out as struct kvm_msr_list */
	uint32_t indexes[MSR_LIST_CAPACITY];
};

/* Does nothing if the index is there already. Returns false if the list is full. */
bool msr_list_add(struct msr_list *list, uint32_t index);

/* The rate of the guest's TSC, or 0 if KVM does not know it. */
uint32_t kvm_state_tsc_khz(const struct kvm_vcpu *vcpu);

/* While paused, and after the devices, which may still raise interrupts. more_msrs are saved beside KVM's own. */
int kvm_state_save(const struct kvm *kvm, const struct vcpu_group *group, const struct msr_list *more_msrs,
		   struct state_writer *writer, struct vmm_error *error);

/* On new vCPUs. Adds the MSRs that it restores to msrs. With catch_up, the guest's clocks move on by the time since
 * the save. */
int kvm_state_load(const struct kvm *kvm, struct vcpu_group *group, struct state_reader reader, bool catch_up,
		   struct msr_list *msrs, struct vmm_error *error);
