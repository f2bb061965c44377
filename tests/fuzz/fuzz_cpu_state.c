/*
 * A snapshot's vCPU and chipset state: saved from one made-up KVM, damaged, and loaded into another. Both read or write
 * all that an ioctl's argument says it holds, as the real one would, and now and then they refuse.
 */
#include <sys/ioctl.h>

#include "kvm/state.h"
#include "tests/fuzz/support/input.h"

#define MAX_DAMAGE 8
#define MAX_VCPUS 3
#define KVM_MAX_MSRS 255 /* in one call */

static struct input input;
static bool may_refuse;

int __wrap_ioctl(int fd, unsigned long request, void *argument);

static void read_all(const void *bytes, size_t length)
{
	static uint8_t sink[sizeof(struct cpu_id)];

	FUZZ_CHECK(length <= sizeof(sink));
	memcpy(sink, bytes, length);
}

static void make_cpuid(struct cpu_id *cpuid)
{
	static const uint32_t leaves[][2] = {
		{ 0, 0 }, { 1, 0 }, { 7, 0 }, { 7, 1 }, { 0xd, 0 }, { 0xd, 1 }, { 0x40000001, 0 }, { 0x80000001, 0 },
	};

	for (cpuid->count = 0; cpuid->count < ARRAY_SIZE(leaves); cpuid->count++) {
		const uint32_t *leaf = leaves[cpuid->count];

		cpuid->entries[cpuid->count] =
			(struct kvm_cpuid_entry2){ leaf[0], leaf[1], KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
						   .ecx = (uint32_t)input_mostly(&input, 0) };
	}
}

static int list_msrs(struct kvm_msr_list *list)
{
	uint32_t first = (uint32_t)input_mostly(&input, 0x470);

	list->nmsrs = input_below(&input, list->nmsrs + 1);
	for (uint32_t i = 0; i < list->nmsrs; i++)
		list->indices[i] = first + i;
	return 0;
}

static int transfer_msrs(struct kvm_msrs *msrs, bool set)
{
	uint32_t taken = input_one_in(&input, 4) ? input_below(&input, msrs->nmsrs + 1) : msrs->nmsrs;

	FUZZ_CHECK(msrs->nmsrs <= KVM_MAX_MSRS);
	read_all(msrs->entries, msrs->nmsrs * sizeof(*msrs->entries));
	if (!set && taken)
		msrs->entries[0].data = input_mostly(&input, 0);
	return (int)taken;
}

int __wrap_ioctl(UNUSED int fd, unsigned long request, void *argument)
{
	if (may_refuse && input_one_in(&input, 64)) {
		errno = EINVAL;
		return -1;
	}
	if (_IOC_DIR(request) == _IOC_READ && request != KVM_SET_IRQCHIP) /* whose number has the wrong direction */
		memset(argument, 0, _IOC_SIZE(request));
	else if (_IOC_SIZE(request))
		read_all(argument, _IOC_SIZE(request));

	switch (request) {
	case KVM_GET_SUPPORTED_CPUID:
		make_cpuid(argument);
		return 0;
	case KVM_SET_CPUID2:
		read_all(argument, sizeof(struct kvm_cpuid2) +
					   ((struct kvm_cpuid2 *)argument)->nent * sizeof(struct kvm_cpuid_entry2));
		return 0;
	case KVM_GET_MSR_INDEX_LIST:
		return list_msrs(argument);
	case KVM_GET_MSRS:
	case KVM_SET_MSRS:
		return transfer_msrs(argument, request == KVM_SET_MSRS);
	case KVM_GET_TSC_KHZ:
		return (int)(input_mostly(&input, 2000000) & INT32_MAX);
	case KVM_CHECK_EXTENSION:
		return !input_one_in(&input, 4);
	default:
		return 0;
	}
}

/* Numbers of an edgy kind, since a count or a length is what is worth hitting. */
static void damage(struct state_writer *writer)
{
	uint32_t place = input_below(&input, (uint32_t)writer->length);
	size_t length = min_u64(1 + input_below(&input, sizeof(uint64_t)), writer->length - place);

	memcpy(writer->bytes + place, &(uint64_t){ input_edge(&input) }, length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct vcpu vcpus[MAX_VCPUS];
	const struct kvm kvm = KVM_CLOSED;
	struct vcpu_group group = { .vcpus = vcpus };
	struct state_writer writer = { 0 };
	struct vmm_error error = { 0 };
	struct msr_list msrs = { 0 };
	int result;

	input = (struct input){ data, size };
	may_refuse = input_one_in(&input, 4);
	group.count = 1 + input_below(&input, MAX_VCPUS);
	for (uint32_t i = 0; i < group.count; i++)
		make_cpuid(&vcpus[i].cpuid);

	result = kvm_state_save(&kvm, &group, &msrs, &writer, &error);
	if (!result) {
		for (uint32_t count = input_below(&input, MAX_DAMAGE); count; count--)
			damage(&writer);
		group.count = input_one_in(&input, 16) ? MAX_VCPUS : group.count;
		result = kvm_state_load(&kvm, &group, (struct state_reader){ writer.bytes, writer.length },
					input_one_in(&input, 2), &msrs, &error);
	}
	FUZZ_CHECK(!result || (result < 0 && *error.message));
	FUZZ_CHECK(msrs.count <= MSR_LIST_CAPACITY && vcpus[0].cpuid.count <= CPU_MAX_CPUID_ENTRIES);
	free(writer.bytes);
	return 0;
}
