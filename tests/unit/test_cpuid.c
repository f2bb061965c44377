#include "kvm/cpu_template.h"
#include "kvm/cpuid.h"
#include "tests/unit/support/expect.h"

#define ALL UINT32_MAX
#define GET(leaf, subleaf, reg) cpuid_get(&cpuid, leaf, subleaf, VMM_CPUID_##reg)

static struct cpu_id cpuid;
static struct vmm_error error;

static void add(uint32_t leaf, uint32_t subleaf, uint32_t eax, uint32_t others)
{
	cpuid.entries[cpuid.count++] =
		(struct kvm_cpuid_entry2){ leaf, subleaf, 0, eax, others, others, others, { 0 } };
}

/* A host with every feature and a topology of its own. */
static void make_host(const char *vendor)
{
	static const uint32_t leaves[] = { 0x1, 0x7, 0xa, 0xb, 0xd, 0x1f, 0x80000001, 0x80000008, 0x8000001e };
	uint32_t caches = vendor[0] == 'A' ? 0x8000001d : 0x4;

	cpuid.count = 0;
	add(0, 0, 0x1f, 0);
	memcpy(&cpuid.entries[0].ebx, vendor, 4);
	memcpy(&cpuid.entries[0].edx, vendor + 4, 4);
	memcpy(&cpuid.entries[0].ecx, vendor + 8, 4);
	for (size_t i = 0; i < ARRAY_SIZE(leaves); i++)
		add(leaves[i], 0, ALL, ALL);
	add(0xd, 1, ALL, ALL);
	add(0x1f, 3, ALL, ALL);
	for (uint32_t level = 1; level <= 3; level++)
		add(caches, level - 1, 0xffffc003 | level << 5, 0);
	add(caches, 3, 0, 0);
}

static void check_levels(uint32_t leaf, uint32_t count, uint32_t threads, uint32_t ids, uint32_t id)
{
	assert_int_equal(1U << GET(leaf, 0, EAX), threads);
	assert_int_equal(GET(leaf, 0, EBX), threads);
	assert_int_equal(GET(leaf, 0, ECX), 0x100);
	assert_int_equal(1U << GET(leaf, 1, EAX), ids);
	assert_int_equal(GET(leaf, 1, EBX), count);
	assert_int_equal(GET(leaf, 1, ECX), 0x201);
	assert_int_equal(GET(leaf, 2, ECX), 2);
	assert_null(cpuid_find(&cpuid, leaf, 3));
	for (uint32_t level = 0; level < 3; level++)
		assert_int_equal(GET(leaf, level, EDX), id);
}

static void check_topology(const char *vendor, uint32_t count, bool smt, uint32_t ids)
{
	uint32_t threads = smt && count > 1 ? 2 : 1;
	uint32_t id = count - 1;

	make_host(vendor);
	assert_done(cpuid_set_topology(&cpuid, count, smt, id, &error), error);
	assert_int_equal(GET(0x1, 0, EBX) >> 24, id);
	assert_int_equal(GET(0x1, 0, EDX) >> 28 & 1, count > 1);
	check_levels(0xb, count, threads, ids, id);
	check_levels(0x1f, count, threads, ids, id);
	if (vendor[0] == 'A') {
		assert_int_equal(GET(0x1, 0, EBX) >> 16 & 0xff, count);
		assert_int_equal(GET(0x80000008, 0, ECX) & 0xff, count - 1);
		assert_int_equal(1U << (GET(0x80000008, 0, ECX) >> 12), ids);
		assert_int_equal(GET(0x8000001e, 0, EAX), id);
		assert_int_equal(GET(0x8000001e, 0, EBX), (threads - 1) << 8 | id / threads);
		assert_int_equal(GET(0x8000001d, 1, EAX) >> 14 & 0xfff, threads - 1);
		assert_int_equal(GET(0x8000001d, 2, EAX) >> 14 & 0xfff, count - 1);
	} else {
		assert_int_equal(GET(0x1, 0, EBX) >> 16 & 0xff, ids);
		assert_int_equal(GET(0x4, 0, EAX) >> 26, ids / threads - 1);
		assert_int_equal(GET(0x4, 1, EAX) >> 14 & 0xfff, threads - 1);
		assert_int_equal(GET(0x4, 2, EAX) >> 14 & 0xfff, ids - 1);
		assert_int_equal(GET(0x4, 3, EAX), 0);
	}
}

static void all_topology_leaves_agree(UNUSED void **state)
{
	static const uint32_t counts_and_ids[][2] = { { 1, 1 }, { 2, 2 },   { 3, 4 },  { 4, 4 },
						      { 6, 8 }, { 33, 64 }, { 64, 64 } };

	for (size_t i = 0; i < ARRAY_SIZE(counts_and_ids); i++) {
		uint32_t count = counts_and_ids[i][0];

		for (int smt = 0; smt <= (count == 1 || count % 2 == 0); smt++) {
			check_topology("GenuineIntel", count, smt, counts_and_ids[i][1]);
			check_topology("AuthenticAMD", count, smt, counts_and_ids[i][1]);
		}
	}
}

static void what_a_snapshot_cannot_hold_is_hidden(UNUSED void **state)
{
	make_host("GenuineIntel");
	cpuid_restrict(&cpuid);
	assert_false(GET(0x1, 0, ECX) & BIT(5));        /* VMX */
	assert_false(GET(0x80000001, 0, ECX) & BIT(2)); /* SVM */
	assert_false(GET(0xd, 0, EAX) & BIT(18));       /* AMX tiles */
	assert_int_equal(GET(0xa, 0, EAX), 0);          /* the PMU */
	assert_true(GET(0x1, 0, ECX) & BIT(21));        /* x2APIC */
}

static int apply(struct vmm_cpuid_modifier modifier)
{
	return cpu_template_apply(&(struct vmm_cpu){ .cpuid_modifiers = &modifier, .cpuid_modifier_count = 1 }, &cpuid,
				  &error);
}

static void a_modifier_changes_only_its_bits_and_invents_no_feature(UNUSED void **state)
{
	make_host("AuthenticAMD");
	assert_done(apply((struct vmm_cpuid_modifier){ .leaf = 7, .reg = VMM_CPUID_EBX, .mask = 0xff, .value = 0x10f }),
		    error);
	assert_int_equal(GET(0x7, 0, EBX), 0xffffff0f);
	assert_int_equal(GET(0x7, 0, ECX), ALL);
	assert_refused(
		apply((struct vmm_cpuid_modifier){ .leaf = 7, .reg = VMM_CPUID_EBX, .mask = 0x20, .value = 0x20 }),
		ENOTSUP, error, "CPUID 0x7.0 ebx bit 5");
	assert_refused(apply((struct vmm_cpuid_modifier){ .leaf = 7, .subleaf = 9 }), ENOTSUP, error,
		       "leaf 0x7 with subleaf 0x9");
	assert_refused(apply((struct vmm_cpuid_modifier){ .leaf = 7, .reg = 4 }), EINVAL, error, "register");
}

static void missing_features_are_named(UNUSED void **state)
{
	struct cpu_id rich;

	make_host("GenuineIntel");
	rich = cpuid;
	cpuid_change(&cpuid, 0x1, 0, VMM_CPUID_ECX, BIT(27), 0); /* OSXSAVE only mirrors CR4 */
	assert_done(cpuid_check_features(&cpuid, &rich, &error), error);
	cpuid_change(&cpuid, 0x1, 0, VMM_CPUID_ECX, BIT(28), 0);
	cpuid_change(&cpuid, 0xd, 1, VMM_CPUID_EAX, BIT(3), 0);
	assert_refused(cpuid_check_features(&cpuid, &rich, &error), ENOTSUP, error,
		       "0x1.0 ecx bit 28, CPUID 0xd.1 eax bit 3");
	assert_done(cpuid_check_features(&rich, &cpuid, &error), error);
	cpuid.count = 0;
	assert_refused(cpuid_check_features(&cpuid, &rich, &error), ENOTSUP, error, "...");
}

static void an_invariant_tsc_and_address_bits_are_features(UNUSED void **state)
{
	static const struct cpu_id rich = { 2, .entries = { { 0x80000007, .edx = 0x100 }, { 0x80000008, .eax = 52 } } };
	static const struct cpu_id poor = { 2, .entries = { { 0x80000007, .edx = 0x1 }, { 0x80000008, .eax = 46 } } };

	assert_done(cpuid_check_features(&rich, &poor, &error), error);
	assert_refused(cpuid_check_features(&poor, &rich, &error), ENOTSUP, error,
		       "52 physical address bits (it has 46), CPUID 0x80000007.0 edx bit 8 (an invariant TSC)");
}

static void static_templates_suit_only_their_hosts(UNUSED void **state)
{
	static const uint32_t hosts[] = { 0x50654, 0x50657, 0x606a6, 0xa00f11, 0x806f8, 0 };
	static const char *const suits[] = {
		[VMM_CPU_TEMPLATE_C3] = "yyy---",  [VMM_CPU_TEMPLATE_T2] = "yyy---",
		[VMM_CPU_TEMPLATE_T2S] = "yy----", [VMM_CPU_TEMPLATE_T2CL] = "-yy---",
		[VMM_CPU_TEMPLATE_T2A] = "---y--",
	};
	const struct vmm_cpu *modifiers;

	for (enum vmm_cpu_template which = VMM_CPU_TEMPLATE_C3; which <= VMM_CPU_TEMPLATE_T2A; which++) {
		for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
			assert_int_equal(cpu_template_find(which, hosts[i], &modifiers, NULL),
					 suits[which][i] == 'y' ? 0 : -ENOTSUP);
		make_host("GenuineIntel");
		assert_done(cpu_template_apply(modifiers, &cpuid, &error), error);
		assert_int_equal(GET(0x1, 0, EAX) & 0x0fff3fff, which == VMM_CPU_TEMPLATE_C3 ? 0x306e4 : 0x306f2);
		assert_int_equal(GET(0x7, 0, EBX) >> 5 & 1, which != VMM_CPU_TEMPLATE_C3); /* AVX2 */
		assert_false(GET(0x7, 0, EBX) & BIT(16));                                  /* AVX-512 */
	}
	assert_refused(cpu_template_find(VMM_CPU_TEMPLATE_T2A, 0x50654, &modifiers, &error), ENOTSUP, error,
		       "AMD Milan");
	assert_refused(cpu_template_find(99, 0x50654, &modifiers, &error), EINVAL, error, "99");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(all_topology_leaves_agree),
		cmocka_unit_test(what_a_snapshot_cannot_hold_is_hidden),
		cmocka_unit_test(a_modifier_changes_only_its_bits_and_invents_no_feature),
		cmocka_unit_test(missing_features_are_named),
		cmocka_unit_test(an_invariant_tsc_and_address_bits_are_features),
		cmocka_unit_test(static_templates_suit_only_their_hosts),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
