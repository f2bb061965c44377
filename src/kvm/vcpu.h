/* A VM's vCPUs and their threads. The functions are for the control thread unless they say otherwise. */
#pragma once

#include <time.h>

#include "base/counters.h"
#include "base/thread.h"
#include "bus/bus.h"
#include "kvm/coalesced.h"
#include "kvm/cpu.h"

#define VCPU_COUNTERS(X) X(exit_io_in) X(exit_io_out) X(exit_mmio_read) X(exit_mmio_write) X(failures)

enum vcpu_end {
	VCPU_END_HALTED,       /* all of them, beyond waking */
	VCPU_END_TRIPLE_FAULT, /* which is also a way to ask for a reset */
	VCPU_END_CRASH,        /* KVM cannot run what the guest does */
	VCPU_END_FAILURE,      /* KVM itself fails */
};

struct vcpu {
	struct kvm_vcpu kvm;
	struct thread thread;
	struct vcpu_group *group;
	struct cpu_id cpuid;
};

struct vcpu_group {
	/* Set by the owner. The callbacks run on vCPU threads. */
	const struct bus *ports;
	const struct bus *mmio;
	void (*entering)(struct vcpu_group *group); /* at first, and after each pause */
	void (*ended)(struct vcpu_group *group, enum vcpu_end end, const char *detail);

	/* Set during a pause: a device that makes a vCPU wait gives up when it sees this. */
	atomic_bool stop_waiting;

	struct vcpu *vcpus;
	uint32_t count;
	struct coalesced coalesced;
	struct {
		VCPU_COUNTERS(COUNTER_MEMBER)
	} counters;

	_Atomic uint32_t holds; /* the vCPUs park while there are any */
	_Atomic uint32_t parked;
	atomic_bool quitting;
	timer_t tick;
	bool ticking;
};

/* Makes the threads, which need no KVM yet. Call vcpu_group_destroy even after a failure. */
int vcpu_group_create(struct vcpu_group *group, uint32_t count, struct thread_hook hook, struct vmm_error *error);

/* Gives each thread its vCPU. */
int vcpu_group_open(struct vcpu_group *group, const struct kvm *kvm, struct vmm_error *error);

/* Waits until each thread has been through the hook, and leaves them paused. */
int vcpu_group_start(struct vcpu_group *group, struct vmm_error *error);

/* Returns once every vCPU has finished the port or MMIO access that it was in, and parked. */
void vcpu_group_pause(struct vcpu_group *group);
void vcpu_group_resume(struct vcpu_group *group);

/* Any thread. Stops the vCPUs for good, without waiting for them. */
void vcpu_group_halt(struct vcpu_group *group);

/* Ends the threads and closes the vCPUs. Accepts a group that was never created. */
void vcpu_group_destroy(struct vcpu_group *group, const struct kvm *kvm);

struct counters vcpu_group_counters(const struct vcpu_group *group);
