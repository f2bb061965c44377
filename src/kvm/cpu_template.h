/* CPU templates: the static ones as data, and what any template does to a CPUID table. Nothing here needs KVM. */
#pragma once

#include "kvm/cpu.h"

/* The modifiers of a static template other than NONE. Fails unless it is made for the processor with this signature,
 * which is EAX of leaf 1. */
int cpu_template_find(enum vmm_cpu_template which, uint32_t signature, const struct vmm_cpu **modifiers,
		      struct vmm_error *error);

/* Fails if a modifier names a leaf that the table lacks, or turns on a feature that it lacks. */
int cpu_template_apply(const struct vmm_cpu *modifiers, struct cpu_id *cpuid, struct vmm_error *error);
