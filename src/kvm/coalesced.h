/*
 * Coalesced writes: KVM queues a write to such a register and lets the guest go on, with no exit to us. The device sees
 * it before the next access that does exit, from any vCPU, and before a pause is complete. That suits a register whose
 * effect the guest can only learn by such an access.
 */
#pragma once

#include <pthread.h>

#include "bus/bus.h"
#include "kvm/kvm.h"

enum coalesced_space { COALESCED_MMIO, COALESCED_PORT };

/* Starts zeroed, and then has nothing to deliver. */
struct coalesced {
	struct kvm_coalesced_mmio_ring *ring;
	pthread_mutex_t lock;
};

/* Before kvm_create_irqchip, as kvm_add_kick. On a host that cannot do this, the writes simply go on exiting. */
void coalesced_add(const struct kvm *kvm, enum coalesced_space space, uint64_t address, uint32_t size);

/* The VM has one queue, which every vCPU maps. It is usable while this one is open. */
void coalesced_open(struct coalesced *coalesced, const struct kvm *kvm, const struct kvm_vcpu *vcpu);

/* vCPU threads, after each return of KVM_RUN. */
void coalesced_deliver(struct coalesced *coalesced, const struct bus *ports, const struct bus *mmio);
