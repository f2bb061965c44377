/*
 * KVM checks what it is given, so a hostile file can only get an error here. The order of the calls matters, and each
 * list of steps says why.
 */
#include "kvm/state.h"

#include <asm/kvm.h>
#include <asm/kvm_para.h>
#include <asm/processor-flags.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/clock.h"
#include "kvm/cpuid.h"

#define MSR_TSC 0x10
#define MSR_TSC_DEADLINE 0x6e0

#define MSI_ADDRESS 0xfee00000
#define MSI_DESTINATION_SHIFT 12
#define MSI_KICK 0x300 /* a reserved delivery mode, which KVM uses for KVM_HC_KICK_CPU */

/* A host's measurement of its own TSC rate differs from boot to boot by about this much. */
#define TSC_TOLERANCE_PPM 250
/* More than a second at any rate. */
#define TSC_FAR_AWAY BIT(40)

struct vcpu_state {
	struct cpu_id cpuid;
	uint32_t tsc_khz;
	struct kvm_mp_state mp_state;
	struct kvm_regs regs;
	struct kvm_sregs sregs;
	uint32_t xsave[1024]; /* struct kvm_xsave, without its flexible array */
	struct kvm_xcrs xcrs;
	struct kvm_debugregs debugregs;
	struct kvm_lapic_state lapic;
	struct kvm_vcpu_events events;
	uint32_t msr_count;
	struct kvm_msr_entry msrs[MSR_LIST_CAPACITY];
};

static const struct state_field vcpu_fields[] = {
	{ STATE_ARRAY("cpuid", struct vcpu_state, cpuid.entries, cpuid.count) },
	{ STATE_BYTES("tsc_khz", struct vcpu_state, tsc_khz) },
	{ STATE_BYTES("mp_state", struct vcpu_state, mp_state) },
	{ STATE_BYTES("regs", struct vcpu_state, regs) },
	{ STATE_BYTES("sregs", struct vcpu_state, sregs) },
	{ STATE_BYTES("xsave", struct vcpu_state, xsave) },
	{ STATE_BYTES("xcrs", struct vcpu_state, xcrs) },
	{ STATE_BYTES("debugregs", struct vcpu_state, debugregs) },
	{ STATE_BYTES("lapic", struct vcpu_state, lapic) },
	{ STATE_BYTES("events", struct vcpu_state, events) },
	{ STATE_ARRAY("msrs", struct vcpu_state, msrs, msr_count) },
	{ 0 },
};
static const struct state_table vcpu_table = { vcpu_fields, NULL };

struct chipset_state {
	struct kvm_irqchip pic_master;
	struct kvm_irqchip pic_slave;
	struct kvm_irqchip ioapic;
	struct kvm_pit_state2 pit;
	uint64_t clock;
	uint64_t realtime;
};

static const struct state_field chipset_fields[] = {
	{ STATE_BYTES("pic_master", struct chipset_state, pic_master.chip.pic) },
	{ STATE_BYTES("pic_slave", struct chipset_state, pic_slave.chip.pic) },
	{ STATE_BYTES("ioapic", struct chipset_state, ioapic.chip.ioapic) },
	{ STATE_BYTES("pit", struct chipset_state, pit) },
	{ STATE_BYTES("clock", struct chipset_state, clock) },
	{ STATE_BYTES("realtime", struct chipset_state, realtime) },
	{ 0 },
};
static const struct state_table chipset_table = { chipset_fields, NULL };

#define CHIPSET_STATE                                                                                                  \
	((struct chipset_state){ .pic_master.chip_id = KVM_IRQCHIP_PIC_MASTER,                                         \
				 .pic_slave.chip_id = KVM_IRQCHIP_PIC_SLAVE,                                           \
				 .ioapic.chip_id = KVM_IRQCHIP_IOAPIC })

/* An ioctl on a part of the state. A list of them ends with a zeroed one. */
struct step {
	unsigned long request;
	const char *name;
	void *argument;
};
#define STEP(request, argument) request, #request, argument

static int run_steps(int fd, const struct step *steps, struct vmm_error *error)
{
	int result = 0;

	for (; steps->name && result >= 0; steps++)
		result = kvm_call(fd, steps->request, (uintptr_t)steps->argument, steps->name, error);
	return result < 0 ? result : 0;
}

bool msr_list_add(struct msr_list *list, uint32_t index)
{
	for (uint32_t i = 0; i < list->count; i++)
		if (list->indexes[i] == index)
			return true;
	if (list->count == MSR_LIST_CAPACITY)
		return false;
	list->indexes[list->count++] = index;
	return true;
}

/* These belong to features that the guest is not offered. KVM gives them values of its own, which differ from host to
 * host, so that one host may refuse another's. Older snapshots hold some of them. */
static bool is_hidden_msr(uint32_t index)
{
	static const uint32_t ranges[][2] = {
		{ 0x9e, 0x9e },             /* IA32_SMBASE, which a kernel built without SMM lacks */
		{ 0x345, 0x345 },           /* IA32_PERF_CAPABILITIES */
		{ 0x480, 0x493 },           /* VMX */
		{ 0x40000000, 0x400001ff }, /* Hyper-V */
		{ 0xc0000104, 0xc0000104 }, /* SVM's TSC ratio, which Linux before 5.16 lacks */
	};

	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		if (index >= ranges[i][0] && index <= ranges[i][1])
			return true;
	return false;
}

/* The TSC comes first, and the deadline last, which would otherwise be measured against the wrong TSC. */
static int list_msrs(const struct kvm *kvm, const struct msr_list *more, struct msr_list *list, struct vmm_error *error)
{
	/* The MTRRs, which KVM leaves off its list. */
	static const uint32_t mtrrs[][2] = {
		{ 0x200, 0x20f }, { 0x250, 0x250 }, { 0x258, 0x259 }, { 0x268, 0x26f }, { 0x2ff, 0x2ff },
	};
	struct msr_list known = { .count = MSR_LIST_CAPACITY };
	int result = kvm_ioctl(kvm->system, KVM_GET_MSR_INDEX_LIST, &known, error);

	if (result < 0)
		return result;
	for (uint32_t i = 0; i < more->count; i++)
		msr_list_add(&known, more->indexes[i]);
	for (size_t i = 0; i < ARRAY_SIZE(mtrrs); i++)
		for (uint32_t index = mtrrs[i][0]; index <= mtrrs[i][1]; index++)
			msr_list_add(&known, index);

	*list = (struct msr_list){ 1, { MSR_TSC } };
	for (uint32_t i = 0; i < known.count; i++)
		if (known.indexes[i] != MSR_TSC_DEADLINE && !is_hidden_msr(known.indexes[i]))
			msr_list_add(list, known.indexes[i]);
	if (known.count == MSR_LIST_CAPACITY || !msr_list_add(list, MSR_TSC_DEADLINE))
		return error_set(error, E2BIG, "there are too many MSRs to save");
	return 0;
}

/* KVM takes fewer than 256 at a time, and stops at the first that it refuses. Returns how many it took. */
static int transfer_msrs(int fd, bool set, struct kvm_msr_entry *entries, uint32_t count, struct vmm_error *error)
{
	struct {
		uint32_t count; /* laid out as struct kvm_msrs */
		uint32_t padding;
		struct kvm_msr_entry entries[128];
	} batch;
	uint32_t done = 0;

	while (done < count) {
		int taken;

		batch.count = (uint32_t)min_u64(count - done, ARRAY_SIZE(batch.entries));
		batch.padding = 0;
		memcpy(batch.entries, entries + done, batch.count * sizeof(*entries));
		taken = set ? kvm_ioctl(fd, KVM_SET_MSRS, &batch, error) : kvm_ioctl(fd, KVM_GET_MSRS, &batch, error);
		if (taken < 0)
			return taken;
		memcpy(entries + done, batch.entries, (size_t)taken * sizeof(*entries));
		done += (uint32_t)taken;
		if ((uint32_t)taken < batch.count)
			break;
	}
	return (int)done;
}

/* An MSR that this vCPU's features rule out cannot be read, and is left out. */
static int save_msrs(int fd, const struct msr_list *list, struct vcpu_state *state, struct vmm_error *error)
{
	for (uint32_t next = 0; next < list->count; next++) {
		struct kvm_msr_entry *entries = state->msrs + state->msr_count;
		int taken;

		for (uint32_t i = next; i < list->count; i++)
			entries[i - next] = (struct kvm_msr_entry){ .index = list->indexes[i] };
		taken = transfer_msrs(fd, false, entries, list->count - next, error);
		if (taken < 0)
			return taken;
		state->msr_count += (uint32_t)taken;
		next += (uint32_t)taken;
	}

	/* Zero may mean that the timer has just fired, with its interrupt still inside KVM. A spare one does no harm.
	 */
	for (uint32_t i = 0; i < state->msr_count; i++)
		if (state->msrs[i].index == MSR_TSC_DEADLINE && !state->msrs[i].data)
			state->msrs[i].data = state->msrs[0].data;
	return 0;
}

/* One that this host refuses is no loss if it holds the saved value anyway, or was never used. */
static int load_msrs(int fd, struct vcpu_state *state, struct vmm_error *error)
{
	for (uint32_t next = 0; next < state->msr_count; next++) {
		int taken = transfer_msrs(fd, true, state->msrs + next, state->msr_count - next, error);
		struct kvm_msr_entry now;

		if (taken < 0)
			return taken;
		next += (uint32_t)taken;
		if (next == state->msr_count)
			break;
		now = (struct kvm_msr_entry){ .index = state->msrs[next].index };
		transfer_msrs(fd, false, &now, 1, NULL);
		if (now.data != state->msrs[next].data)
			return error_set(error, ENOTSUP, "this host's processor cannot restore MSR %#x", now.index);
	}
	return 0;
}

uint32_t kvm_state_tsc_khz(const struct kvm_vcpu *vcpu)
{
	int rate = kvm_ioctl(vcpu->fd, KVM_GET_TSC_KHZ, 0, NULL);

	return rate < 0 ? 0 : (uint32_t)rate;
}

static int save_vcpu(const struct kvm *kvm, const struct vcpu *vcpu, const struct msr_list *msrs,
		     struct vcpu_state *state, struct vmm_error *error)
{
	/* Reading the MP state makes KVM act on a pending INIT or SIPI, which changes the rest. The events go last,
	 * since reading anything else may add to them. */
	const struct step steps[] = {
		{ STEP(KVM_GET_MP_STATE, &state->mp_state) },
		{ STEP(KVM_GET_REGS, &state->regs) },
		{ STEP(KVM_GET_SREGS, &state->sregs) },
		{ STEP(KVM_GET_XSAVE, state->xsave) },
		{ STEP(KVM_GET_DEBUGREGS, &state->debugregs) },
		{ STEP(KVM_GET_LAPIC, &state->lapic) },
		{ 0 },
	};
	int fd = vcpu->kvm.fd;
	int result;

	*state = (struct vcpu_state){ .cpuid = vcpu->cpuid, .tsc_khz = kvm_state_tsc_khz(&vcpu->kvm) };
	result = run_steps(fd, steps, error);
	if (!result && kvm_capability(kvm, KVM_CAP_XCRS)) /* absent without XSAVE */
		result = kvm_ioctl(fd, KVM_GET_XCRS, &state->xcrs, error);
	if (!result)
		result = save_msrs(fd, msrs, state, error);
	return result < 0 ? result : kvm_ioctl(fd, KVM_GET_VCPU_EVENTS, &state->events, error);
}

static int match_tsc_rate(const struct kvm *kvm, const struct kvm_vcpu *vcpu, uint32_t wanted, struct vmm_error *error)
{
	int64_t host = kvm_state_tsc_khz(vcpu);

	/* The guest of a host with an unstable TSC never relied on a rate. */
	if (!wanted || llabs(host - wanted) * 1000000 <= host * TSC_TOLERANCE_PPM)
		return 0;
	if (!kvm_capability(kvm, KVM_CAP_TSC_CONTROL) || kvm_ioctl(vcpu->fd, KVM_SET_TSC_KHZ, wanted, error) < 0)
		return error_set(error, ENOTSUP,
				 "the guest's TSC runs at %u kHz, and this host cannot scale its %d kHz", wanted,
				 (int)host);
	return 0;
}

/* Drops the hidden MSRs, and moves the TSC on. */
static void revise_msrs(struct vcpu_state *state, uint64_t missed_ms)
{
	uint32_t kept = 0;

	for (uint32_t i = 0; i < state->msr_count; i++) {
		struct kvm_msr_entry entry = state->msrs[i];

		if (entry.index == MSR_TSC)
			entry.data += missed_ms * state->tsc_khz;
		if (!is_hidden_msr(entry.index))
			state->msrs[kept++] = entry;
	}
	state->msr_count = kept;
}

/* KVM takes a TSC within a second of the last one written as a wish to be in step with that one. This keeps the vCPUs
 * together. But before Linux 6.7 the zero of a new vCPU counts as written, and a young guest's clock would run back. */
static int forget_new_tsc(int fd, const struct vcpu_state *state, struct vmm_error *error)
{
	struct kvm_msr_entry distant = { .index = MSR_TSC, .data = state->msrs[0].data + TSC_FAR_AWAY };
	int taken = transfer_msrs(fd, true, &distant, 1, error);

	return taken < 0 ? taken : 0;
}

/* A paravirtual spinlock's waiter turns interrupts off and halts until another vCPU kicks it. KVM remembers a kick that
 * comes just before the halt, but does not show it to us. So a vCPU that may have had one gets one. A spare one only
 * makes the waiter look at its lock again. */
static int repeat_kick(const struct kvm *kvm, const struct kvm_vcpu *vcpu, const struct vcpu_state *state,
		       struct vmm_error *error)
{
	struct kvm_msr_entry acknowledge = { .index = MSR_KVM_ASYNC_PF_ACK, .data = 1 };
	struct kvm_msi kick = { .address_lo = MSI_ADDRESS | vcpu->index << MSI_DESTINATION_SHIFT, .data = MSI_KICK };
	int result;

	if (state->mp_state.mp_state != KVM_MP_STATE_RUNNABLE || (state->regs.rflags & X86_EFLAGS_IF) ||
	    !(cpuid_get(&state->cpuid, KVM_CPUID_FEATURES, 0, VMM_CPUID_EAX) & BIT(KVM_FEATURE_PV_UNHALT)))
		return 0;
	/* Restoring asynchronous page faults queues a notice for the guest, whose delivery erases the kick on
	 * Linux 6.18. This delivers it now. KVM takes no such MSR if the guest is not offered them. */
	result = transfer_msrs(vcpu->fd, true, &acknowledge, 1, error);
	if (result < 0)
		return result;
	result = kvm_ioctl(kvm->vm, KVM_SIGNAL_MSI, &kick, error);
	return result < 0 && result != -EPERM ? result : 0; /* EPERM: its local APIC is off */
}

static int load_vcpu(const struct kvm *kvm, struct vcpu *vcpu, struct vcpu_state *state, struct vmm_error *error)
{
	/* The registers clear pending exceptions, so the events follow them. The special registers place the local
	 * APIC, whose timer mode decides whether the deadline MSR is taken. */
	const struct step steps[] = {
		{ STEP(KVM_SET_CPUID2, &state->cpuid) }, { STEP(KVM_SET_MP_STATE, &state->mp_state) },
		{ STEP(KVM_SET_REGS, &state->regs) },    { STEP(KVM_SET_SREGS, &state->sregs) },
		{ STEP(KVM_SET_XSAVE, state->xsave) },   { STEP(KVM_SET_DEBUGREGS, &state->debugregs) },
		{ STEP(KVM_SET_LAPIC, &state->lapic) },  { 0 },
	};
	int fd = vcpu->kvm.fd;
	int result = match_tsc_rate(kvm, &vcpu->kvm, state->tsc_khz, error);

	vcpu->cpuid.count = state->cpuid.count;
	memcpy(vcpu->cpuid.entries, state->cpuid.entries, state->cpuid.count * sizeof(state->cpuid.entries[0]));
	if (!result)
		result = run_steps(fd, steps, error);
	if (!result && kvm_capability(kvm, KVM_CAP_XCRS))
		result = kvm_ioctl(fd, KVM_SET_XCRS, &state->xcrs, error);
	if (!result && !vcpu->kvm.index)
		result = forget_new_tsc(fd, state, error);
	if (!result)
		result = load_msrs(fd, state, error);
	if (!result)
		result = kvm_ioctl(fd, KVM_SET_VCPU_EVENTS, &state->events, error);
	ioctl(fd, KVM_KVMCLOCK_CTRL, 0); /* as after a pause */
	return result;
}

static int save_chipset(const struct kvm *kvm, struct state_writer *writer, struct vmm_error *error)
{
	struct chipset_state state = CHIPSET_STATE;
	struct kvm_clock_data clock = { 0 };
	const struct step steps[] = {
		{ STEP(KVM_GET_IRQCHIP, &state.pic_master) },
		{ STEP(KVM_GET_IRQCHIP, &state.pic_slave) },
		{ STEP(KVM_GET_IRQCHIP, &state.ioapic) },
		{ STEP(KVM_GET_PIT2, &state.pit) },
		{ STEP(KVM_GET_CLOCK, &clock) },
		{ 0 },
	};
	int result = run_steps(kvm->vm, steps, error);

	state.clock = clock.clock;
	state.realtime = clock_read(CLOCK_REALTIME);
	state_save(writer, "chipset", &chipset_table, &state);
	return result;
}

static int load_chipset(const struct kvm *kvm, struct chipset_state *state, uint64_t missed_ms, struct vmm_error *error)
{
	struct kvm_clock_data clock = { .clock = state->clock + missed_ms * NS_PER_MS };
	/* The PIT goes last. It holds back each tick until the guest has taken the one before, so a tick that met a
	 * controller still masked would be its last. */
	const struct step steps[] = {
		{ STEP(KVM_SET_CLOCK, &clock) },
		{ STEP(KVM_SET_IRQCHIP, &state->pic_master) },
		{ STEP(KVM_SET_IRQCHIP, &state->pic_slave) },
		{ STEP(KVM_SET_IRQCHIP, &state->ioapic) },
		{ STEP(KVM_SET_PIT2, &state->pit) },
		{ 0 },
	};

	return run_steps(kvm->vm, steps, error);
}

/* The vCPUs go first. An interrupt that arrives meanwhile is then missing from them, and devices raise it again. */
int kvm_state_save(const struct kvm *kvm, const struct vcpu_group *group, const struct msr_list *more_msrs,
		   struct state_writer *writer, struct vmm_error *error)
{
	AUTO_FREE struct vcpu_state *state = malloc(sizeof(*state));
	struct msr_list msrs;
	int result = state ? list_msrs(kvm, more_msrs, &msrs, error) : error_no_memory(error);

	if (result < 0)
		return result;
	for (uint32_t i = 0; i < group->count; i++) {
		size_t section = state_begin(writer, "vcpu");

		result = save_vcpu(kvm, &group->vcpus[i], &msrs, state, error);
		if (result < 0)
			return result;
		state_save(writer, "state", &vcpu_table, state);
		state_end(writer, section);
	}
	return save_chipset(kvm, writer, error);
}

int kvm_state_load(const struct kvm *kvm, struct vcpu_group *group, struct state_reader reader, bool catch_up,
		   struct msr_list *msrs, struct vmm_error *error)
{
	AUTO_FREE struct vcpu_state *state = calloc(1, sizeof(*state));
	struct chipset_state chipset = CHIPSET_STATE;
	uint64_t missed_ms = 0;
	int result = state ? state_load(reader, "chipset", &chipset_table, &chipset, error) : error_no_memory(error);

	if (result < 0)
		return result;
	/* A guest tells the time by kvm-clock or by the TSC, and checks one against the other, so both move. */
	if (catch_up)
		missed_ms = (max_u64(clock_read(CLOCK_REALTIME), chipset.realtime) - chipset.realtime) / NS_PER_MS;
	for (uint32_t i = 0; i < group->count; i++) {
		struct state_reader section;

		if (!state_find(reader, "vcpu", i, &section))
			return error_set(error, EBADMSG, "the saved state lacks vCPU %u", i);
		result = state_load(section, "state", &vcpu_table, state, error);
		if (!result && !i)
			result = cpu_check_compatible(kvm, &state->cpuid, error);
		if (!result) {
			revise_msrs(state, missed_ms);
			result = load_vcpu(kvm, &group->vcpus[i], state, error);
		}
		if (!result && group->count > 1)
			result = repeat_kick(kvm, &group->vcpus[i].kvm, state, error);
		if (result < 0)
			return error_prefix(error, result, "vCPU %u", i);
	}
	for (uint32_t i = 0; i < state->msr_count; i++)
		msr_list_add(msrs, state->msrs[i].index);
	return load_chipset(kvm, &chipset, missed_ms, error);
}
