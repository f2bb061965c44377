/*
 * The static templates make several generations of server look like one kind of EC2 instance, bit for bit as
 * Firecracker's do. Each lists what it removes, so it keeps its promise only on the processors that it was made for.
 */
#include "kvm/cpu_template.h"

#include "kvm/cpuid.h"

#define SKYLAKE 0x50654
#define CASCADE_LAKE 0x50657
#define ICE_LAKE 0x606a6
#define MILAN 0xa00f11

#define SIGNATURE_BITS 0x0fff3fff
#define MSR_ARCH_CAPABILITIES 0x10a

#define MODIFY(leaf_, subleaf_, reg_, mask_, value_)                                                                   \
	{                                                                                                              \
		.leaf = (leaf_), .subleaf = (subleaf_), .reg = VMM_CPUID_##reg_, .mask = (mask_), .value = (value_)    \
	}

/* No MPX, AVX-512 or PKRU state; no XSAVEC, XGETBV1 or XSAVES. */
#define XSAVE_UP_TO_AVX MODIFY(0xd, 0, EAX, 0x2f8, 0), MODIFY(0xd, 1, EAX, 0xe, 0)

/* The signature and instruction set of Haswell. */
#define HASWELL                                                                                                        \
	MODIFY(0x1, 0, EAX, SIGNATURE_BITS, 0x306f2), MODIFY(0x1, 0, ECX, 0x0004cdfc, 0),                              \
		MODIFY(0x1, 0, EDX, 0xe8641080, 0x1080), MODIFY(0x7, 0, EBX, 0xffefda14, 0x200),                       \
		MODIFY(0x7, 0, ECX, 0x40415f5e, 0), MODIFY(0x7, 0, EDX, 0x0000011c, 0), XSAVE_UP_TO_AVX

static const struct vmm_cpuid_modifier c3_cpuid[] = {
	MODIFY(0x1, 0, EAX, SIGNATURE_BITS, 0x306e4), /* Ivy Bridge */
	MODIFY(0x1, 0, ECX, 0x0040dd3c, 0),           MODIFY(0x1, 0, EDX, 0xa8641080, 0x1080),
	MODIFY(0x7, 0, EBX, 0xffafdd3c, 0),           MODIFY(0x7, 0, ECX, 0x4041481e, 0),
	MODIFY(0x7, 0, EDX, 0x0000000c, 0),           XSAVE_UP_TO_AVX,
	MODIFY(0x80000001, 0, ECX, 0x00000120, 0),    MODIFY(0x80000001, 0, EDX, 0x04000000, 0),
};

static const struct vmm_cpuid_modifier t2_cpuid[] = {
	HASWELL,
	MODIFY(0x80000001, 0, ECX, 0x20000100, 0),
	MODIFY(0x80000001, 0, EDX, 0x04000000, 0),
	MODIFY(0x80000008, 0, EBX, 0x00000200, 0),
};

static const struct vmm_cpuid_modifier t2cl_cpuid[] = {
	HASWELL,
	MODIFY(0x80000001, 0, ECX, 0x200001c0, 0),
	MODIFY(0x80000001, 0, EDX, 0x07c00000, 0),
	MODIFY(0x80000008, 0, EBX, 0x00000200, 0),
};

static const struct vmm_cpuid_modifier t2a_cpuid[] = {
	HASWELL,
	MODIFY(0x80000001, 0, ECX, 0x200001c4, 0),
	MODIFY(0x80000001, 0, EDX, 0x06400000, 0),
	MODIFY(0x80000008, 0, EBX, 0x001c0205, 0x1c0004),
};

/* T2S owns up to Skylake's flaws everywhere, so that a guest which moves there is already mitigating them. */
static const struct vmm_msr_modifier t2s_msrs[] = { { MSR_ARCH_CAPABILITIES, UINT64_MAX, 0x0c0a0c4c } };
static const struct vmm_msr_modifier t2cl_msrs[] = { { MSR_ARCH_CAPABILITIES, 0xffffffffe2f51e00, 0 } };

#define CPUID(list) .cpuid_modifiers = (list), .cpuid_modifier_count = ARRAY_SIZE(list)
#define MSRS(list) .msr_modifiers = (list), .msr_modifier_count = ARRAY_SIZE(list)

static const struct static_cpu_template {
	const char *name;
	const char *hosts;
	uint32_t signatures[3];
	struct vmm_cpu modifiers;
} cpu_templates[] = {
	[VMM_CPU_TEMPLATE_C3] = { "C3",
				  "Intel Skylake, Cascade Lake or Ice Lake",
				  { SKYLAKE, CASCADE_LAKE, ICE_LAKE },
				  { CPUID(c3_cpuid) } },
	[VMM_CPU_TEMPLATE_T2] = { "T2",
				  "Intel Skylake, Cascade Lake or Ice Lake",
				  { SKYLAKE, CASCADE_LAKE, ICE_LAKE },
				  { CPUID(t2_cpuid) } },
	[VMM_CPU_TEMPLATE_T2S] = { "T2S",
				   "Intel Skylake or Cascade Lake",
				   { SKYLAKE, CASCADE_LAKE },
				   { CPUID(t2_cpuid), MSRS(t2s_msrs) } },
	[VMM_CPU_TEMPLATE_T2CL] = { "T2CL",
				    "Intel Cascade Lake or Ice Lake",
				    { CASCADE_LAKE, ICE_LAKE },
				    { CPUID(t2cl_cpuid), MSRS(t2cl_msrs) } },
	[VMM_CPU_TEMPLATE_T2A] = { "T2A", "AMD Milan", { MILAN }, { CPUID(t2a_cpuid) } },
};

int cpu_template_find(enum vmm_cpu_template which, uint32_t signature, const struct vmm_cpu **modifiers,
		      struct vmm_error *error)
{
	const struct static_cpu_template *found;

	if (which == VMM_CPU_TEMPLATE_NONE || (size_t)which >= ARRAY_SIZE(cpu_templates))
		return error_field(error, "cpu_template", EINVAL, "there is no CPU template number %u", which);
	found = &cpu_templates[which];
	for (size_t i = 0; i < ARRAY_SIZE(found->signatures) && found->signatures[i]; i++) {
		if (found->signatures[i] == (signature & SIGNATURE_BITS)) {
			*modifiers = &found->modifiers;
			return 0;
		}
	}
	return error_field(error, "cpu_template", ENOTSUP,
			   "the CPU template %s needs an %s processor, and this host's has the signature %#x; "
			   "use a custom template or none",
			   found->name, found->hosts, signature);
}

int cpu_template_apply(const struct vmm_cpu *modifiers, struct cpu_id *cpuid, struct vmm_error *error)
{
	const struct cpu_id offered = *cpuid;

	for (size_t i = 0; i < modifiers->cpuid_modifier_count; i++) {
		const struct vmm_cpuid_modifier *modifier = &modifiers->cpuid_modifiers[i];

		if ((uint32_t)modifier->reg > VMM_CPUID_EDX)
			return error_field(error, "cpuid_modifiers", EINVAL, "there is no CPUID register number %u",
					   modifier->reg);
		if (!cpuid_change(cpuid, modifier->leaf, modifier->subleaf, modifier->reg, modifier->mask,
				  modifier->value))
			return error_field(error, "cpuid_modifiers", ENOTSUP,
					   "this host's KVM has no CPUID leaf 0x%x with subleaf 0x%x", modifier->leaf,
					   modifier->subleaf);
	}
	return error_blame(error, cpuid_check_features(&offered, cpuid, error), "cpuid_modifiers");
}
