/*
 * KVM reports the host's topology, or none. The guest must instead find one package whose APIC ids count from 0, with
 * the thread in the lowest bit if there is SMT. It may ask leaves 1 and 4, leaves 0xb and 0x1f, or AMD's extended
 * leaves, and all must agree with each other and with the MPTable. The last cache is the package's; others are a
 * core's.
 */
#include "kvm/cpuid.h"

#define FEATURE_HTT ((uint32_t)BIT(28))
#define FEATURE_CMP_LEGACY ((uint32_t)BIT(1))
#define FEATURE_TOPOEXT ((uint32_t)BIT(22))

enum { LEVEL_END, LEVEL_THREAD, LEVEL_CORE, LEVEL_COUNT };

struct topology {
	uint32_t apic_id;
	uint32_t count;
	uint32_t thread_bits;  /* of the APIC id, that tell a core's threads apart */
	uint32_t package_bits; /* and a package's */
};

static void set_field(uint32_t *word, uint32_t shift, uint32_t width, uint32_t value)
{
	uint32_t mask = (uint32_t)(BIT(width) - 1) << shift;

	*word = (*word & ~mask) | (value << shift & mask);
}

/* Intel's leaf 4 counts APIC ids, and AMD's 0x8000001d processors. */
static void describe_cache(struct kvm_cpuid_entry2 *entry, const struct topology *topology)
{
	uint32_t type = entry->eax & 0x1f;
	uint32_t level = entry->eax >> 5 & 0x7;
	uint32_t in_package = entry->function == 0x4 ? 1U << topology->package_bits : topology->count;

	if (!type)
		return;
	set_field(&entry->eax, 14, 12, (level >= 3 ? in_package : 1U << topology->thread_bits) - 1);
	if (entry->function == 0x4)
		set_field(&entry->eax, 26, 6, (in_package >> topology->thread_bits) - 1);
}

static void describe(struct kvm_cpuid_entry2 *entry, const struct topology *topology, bool amd)
{
	switch (entry->function) {
	case 0x1:
		set_field(&entry->ebx, 24, 8, topology->apic_id);
		set_field(&entry->ebx, 16, 8, amd ? topology->count : 1U << topology->package_bits);
		entry->edx = topology->count > 1 ? entry->edx | FEATURE_HTT : entry->edx & ~FEATURE_HTT;
		break;
	case 0x4:
	case 0x8000001d:
		describe_cache(entry, topology);
		break;
	case 0x80000008:
		if (amd)
			entry->ecx = topology->package_bits << 12 | (topology->count - 1);
		break;
	case 0x8000001e:
		entry->eax = topology->apic_id;
		entry->ebx = topology->thread_bits << 8 | topology->apic_id >> topology->thread_bits;
		entry->ecx = entry->edx = 0;
		break;
	default:
		break;
	}
}

static int replace_levels(struct cpu_id *cpuid, uint32_t leaf, const struct topology *topology, struct vmm_error *error)
{
	const struct kvm_cpuid_entry2 levels[LEVEL_COUNT] = {
		{ .eax = topology->thread_bits, .ebx = 1U << topology->thread_bits, .ecx = LEVEL_THREAD << 8 },
		{ .eax = topology->package_bits, .ebx = topology->count, .ecx = LEVEL_CORE << 8 },
		{ .ecx = LEVEL_END << 8 },
	};
	uint32_t kept = 0;

	if (cpuid_get(cpuid, 0, 0, VMM_CPUID_EAX) < leaf)
		return 0;
	for (uint32_t i = 0; i < cpuid->count; i++) {
		if (cpuid->entries[i].function != leaf)
			cpuid->entries[kept++] = cpuid->entries[i];
	}
	cpuid->count = kept;
	if (kept + LEVEL_COUNT > CPU_MAX_CPUID_ENTRIES)
		return error_set(error, E2BIG, "this processor has more than %d CPUID leaves", CPU_MAX_CPUID_ENTRIES);
	for (uint32_t i = 0; i < LEVEL_COUNT; i++) {
		struct kvm_cpuid_entry2 *entry = &cpuid->entries[cpuid->count++];

		*entry = levels[i];
		entry->function = leaf;
		entry->index = i;
		entry->flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
		entry->ecx |= i;
		entry->edx = topology->apic_id;
	}
	return 0;
}

int cpuid_set_topology(struct cpu_id *cpuid, uint32_t vcpu_count, bool smt, uint32_t apic_id, struct vmm_error *error)
{
	struct topology topology = { .apic_id = apic_id, .count = vcpu_count, .thread_bits = smt && vcpu_count > 1 };
	bool amd = cpuid_is_amd(cpuid);
	int result;

	while (1U << topology.package_bits < vcpu_count)
		topology.package_bits++;
	for (uint32_t i = 0; i < cpuid->count; i++)
		describe(&cpuid->entries[i], &topology, amd);
	if (amd)
		cpuid_change(cpuid, 0x80000001, 0, VMM_CPUID_ECX, FEATURE_CMP_LEGACY | FEATURE_TOPOEXT,
			     (vcpu_count > 1 ? FEATURE_CMP_LEGACY : 0) |
				     (cpuid_find(cpuid, 0x8000001e, 0) ? FEATURE_TOPOEXT : 0));
	result = replace_levels(cpuid, 0xb, &topology, error);
	return result ? result : replace_levels(cpuid, 0x1f, &topology, error);
}
