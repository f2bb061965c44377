/* A VM with no interrupt controller, whose vCPUs run in ring 3 for a bounded time on any thread that asks. */
#pragma once

#include "base/entry.h"
#include "kvm/kvm.h"

struct bare_entry {
	struct cpu_entry cpu;
	struct kvm_dtable idt;
	struct kvm_dtable tss;
};

struct bare_vcpu {
	struct kvm_vcpu kvm;
	struct kvm_sregs start;
	uint64_t signal_mask; /* the one that KVM has for it */
};

/* Opens a VM on this memory, with its first vCPU. After a failure there is nothing to close. */
int bare_open(struct kvm *kvm, const struct memory *memory, const struct bare_entry *entry, struct bare_vcpu *first,
	      struct vmm_error *error);

/* Adds a vCPU like the first. */
int bare_add_vcpu(const struct kvm *kvm, const struct bare_vcpu *first, uint32_t index, struct bare_vcpu *vcpu,
		  struct vmm_error *error);

/* kvm_collect_dirty reports a page of a bare VM again and again, and the guest writes to it without a fault, until
 * this call. It forgets the pages in memory->dirty. */
int bare_forget_dirty(const struct kvm *kvm, const struct memory *memory, struct vmm_error *error);

/* Makes the vCPU the calling thread's, which waits for an RCU grace period if it was another's, and finishes the
 * port access at which it may have stopped. No other instruction runs. */
int bare_settle(struct bare_vcpu *vcpu, struct vmm_error *error);

/* Clears every register that ring 3 can change, and points the vCPU at rip. It must not have stopped at an IN. */
int bare_restart(struct bare_vcpu *vcpu, uint64_t rip, struct vmm_error *error);

/* Runs until an exit, a signal or the time deadline_ns of clock_now(). Returns the KVM_EXIT_... reason, which for the
 * last two is KVM_EXIT_INTR. A VMM_SIGNAL that is pending on this thread ends the run, and is consumed. */
int bare_run(struct bare_vcpu *vcpu, uint64_t deadline_ns, struct vmm_error *error);

/* What a stopped vCPU's registers tell of the cause. */
struct bare_stop {
	uint64_t rip;
	uint64_t rcx;
	uint64_t fault_address; /* of its last page fault */
};

int bare_inspect(const struct bare_vcpu *vcpu, struct bare_stop *stop, struct vmm_error *error);
