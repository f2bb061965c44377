#include "kvm/coalesced.h"

#define RING_ENTRIES ((PAGE_BYTES - sizeof(struct kvm_coalesced_mmio_ring)) / sizeof(struct kvm_coalesced_mmio))

void coalesced_add(const struct kvm *kvm, enum coalesced_space space, uint64_t address, uint32_t size)
{
	struct kvm_coalesced_mmio_zone zone = { .addr = address, .size = size, .pio = space == COALESCED_PORT };

	if (kvm->coalesced_page)
		kvm_ioctl(kvm->vm, KVM_REGISTER_COALESCED_MMIO, &zone, NULL);
}

void coalesced_open(struct coalesced *coalesced, const struct kvm *kvm, const struct kvm_vcpu *vcpu)
{
	*coalesced = (struct coalesced){ .lock = PTHREAD_MUTEX_INITIALIZER };
	if (kvm->coalesced_page)
		coalesced->ring = (void *)((uint8_t *)vcpu->run + kvm->coalesced_page * PAGE_BYTES);
}

static uint32_t load(const uint32_t *index)
{
	return __atomic_load_n(index, __ATOMIC_ACQUIRE);
}

/* An entry leaves the ring only once it has been delivered, so no vCPU that finds the ring empty can overtake it.
 * Other vCPUs may keep adding, and what they add after we have looked can wait for their own exits. */
void coalesced_deliver(struct coalesced *coalesced, const struct bus *ports, const struct bus *mmio)
{
	struct kvm_coalesced_mmio_ring *ring = coalesced->ring;

	if (!ring || load(&ring->first) == load(&ring->last))
		return;
	pthread_mutex_lock(&coalesced->lock);
	for (uint32_t next = load(&ring->first), last = load(&ring->last); next != last;) {
		struct kvm_coalesced_mmio *entry = &ring->coalesced_mmio[next];

		bus_access(entry->pio ? ports : mmio, entry->phys_addr, entry->data, entry->len, true);
		next = (uint32_t)((next + 1) % RING_ENTRIES);
		__atomic_store_n(&ring->first, next, __ATOMIC_RELEASE);
	}
	pthread_mutex_unlock(&coalesced->lock);
}
