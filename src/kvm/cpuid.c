#include "kvm/cpuid.h"

#include <stdio.h>
#include <string.h>

#define LEAF_INVARIANT_TSC 0x80000007

struct cpuid_bits {
	uint32_t leaf;
	uint32_t subleaf;
	enum vmm_cpuid_register reg;
	uint32_t bits;
};

static const struct cpuid_bits hidden[] = {
	/* Nested virtualisation: VMX, SMX and SVM. */
	{ 0x1, 0, VMM_CPUID_ECX, BIT(5) | BIT(6) },
	{ 0x80000001, 0, VMM_CPUID_ECX, BIT(2) },
	/* Performance counters and tracing: DTES64, DS-CPL, PDCM, DS, PT, LBR, IBS and AMD's counters. */
	{ 0x1, 0, VMM_CPUID_ECX, BIT(2) | BIT(4) | BIT(15) },
	{ 0x1, 0, VMM_CPUID_EDX, BIT(21) },
	{ 0x7, 0, VMM_CPUID_EBX, BIT(25) },
	{ 0x7, 0, VMM_CPUID_EDX, BIT(19) },
	{ 0x80000001, 0, VMM_CPUID_ECX, BIT(10) | BIT(23) | BIT(24) | BIT(28) },
	/* SGX. */
	{ 0x7, 0, VMM_CPUID_EBX, BIT(2) },
	{ 0x7, 0, VMM_CPUID_ECX, BIT(30) },
	/* CET, whose shadow stack pointer is in none of the usual register sets. */
	{ 0x7, 0, VMM_CPUID_ECX, BIT(7) },
	{ 0x7, 0, VMM_CPUID_EDX, BIT(20) },
	{ 0xd, 1, VMM_CPUID_ECX, BIT(11) | BIT(12) },
	/* AMX, whose tiles need a permission for the whole process and outgrow struct kvm_xsave. */
	{ 0x7, 0, VMM_CPUID_EDX, BIT(22) | BIT(24) | BIT(25) },
	{ 0x7, 1, VMM_CPUID_EAX, BIT(21) },
	{ 0xd, 0, VMM_CPUID_EAX, BIT(17) | BIT(18) },
	/* MONITOR and WAITPKG, with which an idle guest would keep a host processor busy. */
	{ 0x1, 0, VMM_CPUID_ECX, BIT(3) },
	{ 0x7, 0, VMM_CPUID_ECX, BIT(5) },
};

/* The leaves that give the details of those features. */
static const uint32_t hidden_leaves[] = { 0xa, 0x12, 0x14, 0x1c, 0x1d, 0x1e, 0x8000000a, 0x80000022 };

/* The registers whose bits promise features, each with those that promise nothing: they mirror a control register,
 * describe the topology or are hints. */
static const struct cpuid_bits feature_words[] = {
	{ 0x1, 0, VMM_CPUID_ECX, BIT(27) },
	{ 0x1, 0, VMM_CPUID_EDX, BIT(28) },
	{ 0x7, 0, VMM_CPUID_EBX, BIT(6) | BIT(9) | BIT(13) },
	{ 0x7, 0, VMM_CPUID_ECX, BIT(4) },
	{ 0x7, 0, VMM_CPUID_EDX, 0 },
	{ 0x7, 1, VMM_CPUID_EAX, 0 },
	{ 0x7, 1, VMM_CPUID_EDX, 0 },
	{ 0x7, 2, VMM_CPUID_EDX, 0 },
	{ 0xd, 0, VMM_CPUID_EAX, 0 },
	{ 0xd, 1, VMM_CPUID_EAX, 0 },
	{ 0xd, 1, VMM_CPUID_ECX, 0 },
	{ 0x40000001, 0, VMM_CPUID_EAX, 0 },
	{ 0x80000001, 0, VMM_CPUID_ECX, BIT(1) | BIT(22) },
	{ 0x80000001, 0, VMM_CPUID_EDX, 0 },
	{ LEAF_INVARIANT_TSC, 0, VMM_CPUID_EDX, (uint32_t)~BIT(8) },
	{ 0x80000008, 0, VMM_CPUID_EBX, BIT(2) | BIT(18) | BIT(19) | BIT(20) },
	{ 0x80000021, 0, VMM_CPUID_EAX, 0 },
};

static const char register_names[][4] = { "eax", "ebx", "ecx", "edx" };

const struct kvm_cpuid_entry2 *cpuid_find(const struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf)
{
	for (uint32_t i = 0; i < cpuid->count; i++) {
		if (cpuid->entries[i].function == leaf && cpuid->entries[i].index == subleaf)
			return &cpuid->entries[i];
	}
	return NULL;
}

uint32_t cpuid_get(const struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf, enum vmm_cpuid_register reg)
{
	const struct kvm_cpuid_entry2 *entry = cpuid_find(cpuid, leaf, subleaf);

	return entry ? (uint32_t[]){ entry->eax, entry->ebx, entry->ecx, entry->edx }[reg] : 0;
}

bool cpuid_change(struct cpu_id *cpuid, uint32_t leaf, uint32_t subleaf, enum vmm_cpuid_register reg, uint32_t mask,
		  uint32_t value)
{
	const struct kvm_cpuid_entry2 *found = cpuid_find(cpuid, leaf, subleaf);
	struct kvm_cpuid_entry2 *entry;
	uint32_t *word;

	if (!found)
		return false;
	entry = &cpuid->entries[found - cpuid->entries];
	word = (uint32_t *[]){ &entry->eax, &entry->ebx, &entry->ecx, &entry->edx }[reg];
	*word = (*word & ~mask) | (value & mask);
	return true;
}

void cpuid_vendor(const struct cpu_id *cpuid, char vendor[CPUID_VENDOR_BYTES])
{
	const uint32_t words[] = { cpuid_get(cpuid, 0, 0, VMM_CPUID_EBX), cpuid_get(cpuid, 0, 0, VMM_CPUID_EDX),
				   cpuid_get(cpuid, 0, 0, VMM_CPUID_ECX) };

	memcpy(vendor, words, sizeof(words));
	vendor[sizeof(words)] = '\0';
}

bool cpuid_is_amd(const struct cpu_id *cpuid)
{
	char vendor[CPUID_VENDOR_BYTES];

	cpuid_vendor(cpuid, vendor);
	return !strcmp(vendor, "AuthenticAMD") || !strcmp(vendor, "HygonGenuine");
}

void cpuid_restrict(struct cpu_id *cpuid)
{
	for (size_t i = 0; i < ARRAY_SIZE(hidden); i++)
		cpuid_change(cpuid, hidden[i].leaf, hidden[i].subleaf, hidden[i].reg, hidden[i].bits, 0);
	for (uint32_t i = 0; i < cpuid->count; i++) {
		struct kvm_cpuid_entry2 *entry = &cpuid->entries[i];

		for (size_t j = 0; j < ARRAY_SIZE(hidden_leaves); j++) {
			if (entry->function == hidden_leaves[j])
				entry->eax = entry->ebx = entry->ecx = entry->edx = 0;
		}
	}
}

static uint32_t address_bits(const struct cpu_id *cpuid)
{
	return cpuid_get(cpuid, 0x80000008, 0, VMM_CPUID_EAX) & 0xff;
}

int cpuid_check_features(const struct cpu_id *offered, const struct cpu_id *wanted, struct vmm_error *error)
{
	char list[256];
	size_t length = 0;

	/* The guest may have put any address that it was promised into its page tables. */
	if (address_bits(wanted) > address_bits(offered))
		length = (size_t)snprintf(list, sizeof(list), "%u physical address bits (it has %u)",
					  address_bits(wanted), address_bits(offered));
	for (size_t i = 0; i < ARRAY_SIZE(feature_words); i++) {
		const struct cpuid_bits *word = &feature_words[i];
		uint32_t missing = cpuid_get(wanted, word->leaf, word->subleaf, word->reg) &
				   ~cpuid_get(offered, word->leaf, word->subleaf, word->reg) & ~word->bits;

		for (; missing && length < sizeof(list); missing &= missing - 1)
			length += (size_t)snprintf(list + length, sizeof(list) - length, "%sCPUID 0x%x.%u %s bit %d%s",
						   length ? ", " : "", word->leaf, word->subleaf,
						   register_names[word->reg], __builtin_ctz(missing),
						   word->leaf == LEAF_INVARIANT_TSC ? " (an invariant TSC)" : "");
	}
	if (!length)
		return 0;
	return error_set(error, ENOTSUP, "this host lacks processor features: %s%s", list,
			 length < sizeof(list) ? "" : "...");
}
