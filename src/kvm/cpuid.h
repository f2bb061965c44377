/* CPUID tables as plain data. Nothing here needs KVM. */
#pragma once

#include "kvm/cpu.h"

#define CPUID_VENDOR_BYTES 13

/* NULL if the table lacks it. A leaf without subleaves is found only as subleaf 0. */
const struct kvm_cpuid_entry2 *cpuid_find(const struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf);

/* 0 if the table lacks it. */
uint32_t cpuid_get(const struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf, enum vmm_cpuid_register reg);

/* The bits of mask take their value from value. Returns false if the table lacks the leaf. */
bool cpuid_change(struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf, enum vmm_cpuid_register reg, uint32_t mask,
		  uint32_t value);

void cpuid_vendor(const struct cpu_id *cpuid, char vendor[CPUID_VENDOR_BYTES]);
bool cpuid_is_amd(const struct cpu_id *cpuid);

/* Turns what KVM supports into what we offer: nothing whose state a snapshot cannot hold. */
void cpuid_restrict(struct cpu_id *cpuid);

/* Fails, naming them, if wanted has features that offered lacks. The message begins "this host lacks". */
int cpuid_check_features(const struct cpu_id *offered, const struct cpu_id *wanted, struct vmm_error *error);

/* Describes one package of vcpu_count processors, two to a core with smt, as seen by the one with this APIC id. */
int cpuid_set_topology(struct cpu_id *cpuid, uint32_t vcpu_count, bool smt, uint32_t apic_id, struct vmm_error *error);
