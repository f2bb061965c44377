/*
 * A deadline is a timer that sends VMM_SIGNAL to the running thread. The signal is blocked everywhere but inside
 * KVM_RUN, so one that comes early stays pending and ends the run at once instead of being lost. The timer lasts for
 * one run: a kept one would go on pointing at a thread that has ended, even when a new thread has its id.
 */
#include "kvm/bare.h"

#include <asm/processor-flags.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "kvm/cpuid.h"

#define EFER_NO_EXECUTE BIT(11)
#define SEGMENT_AVAILABLE_TSS 0x9
#define FEATURE_XSAVE BIT(26)
#define XCR0_UP_TO_AVX512 0xe7
#define SYNCED_STATE (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS | KVM_SYNC_X86_EVENTS)
#define NO_SIGNAL_MASK UINT64_MAX /* no real one, since those let VMM_SIGNAL through */

/* Indexes of 32-bit words in the XSAVE area. */
enum { XSAVE_X87_CONTROL = 0, XSAVE_MXCSR = 6, XSAVE_COMPONENTS = 128 };

static bool has_xsave(const struct cpu_id *cpuid)
{
	return cpuid_get(cpuid, 0x1, 0, VMM_CPUID_ECX) & FEATURE_XSAVE;
}

static int open_vcpu(const struct kvm *kvm, uint32_t index, const struct cpu_id *cpuid, struct bare_vcpu *vcpu,
		     struct vmm_error *error)
{
	struct kvm_xcrs xcrs = {
		.nr_xcrs = 1,
		.xcrs[0].value = cpuid_get(cpuid, 0xd, 0, VMM_CPUID_EAX) & XCR0_UP_TO_AVX512,
	};
	int result = kvm_vcpu_open(kvm, index, &vcpu->kvm, error);

	if (result < 0)
		return result;
	vcpu->signal_mask = NO_SIGNAL_MASK;
	result = kvm_ioctl(vcpu->kvm.fd, KVM_SET_CPUID2, cpuid, error);
	if (!result && has_xsave(cpuid))
		result = kvm_ioctl(vcpu->kvm.fd, KVM_SET_XCRS, &xcrs, error);
	if (result < 0)
		kvm_vcpu_close(kvm, &vcpu->kvm);
	return result;
}

static struct kvm_sregs start_state(const struct bare_entry *entry, const struct cpu_id *cpuid)
{
	struct kvm_sregs sregs = { .ldt.unusable = 1 };

	cpu_entry_sregs(&entry->cpu, &sregs);
	sregs.idt = entry->idt;
	sregs.tr.base = entry->tss.base;
	sregs.tr.limit = entry->tss.limit;
	/* VT-x demands a busy TSS. AMD-V takes either, but as QEMU emulates it, ignores a busy one's port permissions.
	 */
	if (cpuid_is_amd(cpuid))
		sregs.tr.type = SEGMENT_AVAILABLE_TSS;
	sregs.cr0 |= X86_CR0_MP | X86_CR0_NE | X86_CR0_WP;
	sregs.cr4 |= X86_CR4_OSFXSR | X86_CR4_OSXMMEXCPT | (has_xsave(cpuid) ? X86_CR4_OSXSAVE : 0);
	sregs.efer |= EFER_NO_EXECUTE;
	return sregs;
}

static int build(struct kvm *kvm, const struct memory *memory, const struct bare_entry *entry, struct bare_vcpu *first,
		 struct vmm_error *error)
{
	struct kvm_enable_cap manual = {
		.cap = KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
		.args[0] = KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE,
	};
	struct cpu_model model;
	int result;

	if ((kvm_capability(kvm, KVM_CAP_SYNC_REGS) & SYNCED_STATE) != SYNCED_STATE || !kvm_capability(kvm, manual.cap))
		return error_set(error, ENOTSUP, "this host's KVM is too old for function guests; they need Linux 5.3");
	result = kvm_ioctl(kvm->vm, KVM_ENABLE_CAP, &manual, error);
	if (!result)
		result = kvm_set_memory(kvm, memory, true, error);
	if (!result)
		result = cpu_model_init(&model, kvm, &(struct vmm_machine){ .vcpu_count = 1 }, NULL, error);
	if (result < 0)
		return result;
	first->start = start_state(entry, &model.cpuid);
	return open_vcpu(kvm, 0, &model.cpuid, first, error);
}

int bare_open(struct kvm *kvm, const struct memory *memory, const struct bare_entry *entry, struct bare_vcpu *first,
	      struct vmm_error *error)
{
	int result = kvm_open(kvm, error);

	if (!result)
		result = build(kvm, memory, entry, first, error);
	if (result < 0)
		kvm_close(kvm);
	fd_close(&kvm->system); /* descriptors are what limits the number of these VMs in a process */
	return result;
}

int bare_add_vcpu(const struct kvm *kvm, const struct bare_vcpu *first, uint32_t index, struct bare_vcpu *vcpu,
		  struct vmm_error *error)
{
	struct cpu_id cpuid = { .count = CPU_MAX_CPUID_ENTRIES };
	int result = kvm_ioctl(first->kvm.fd, KVM_GET_CPUID2, &cpuid, error);

	vcpu->start = first->start;
	return result ? result : open_vcpu(kvm, index, &cpuid, vcpu, error);
}

int bare_forget_dirty(const struct kvm *kvm, const struct memory *memory, struct vmm_error *error)
{
	struct kvm_clear_dirty_log log = {
		.num_pages = (uint32_t)(memory->ram_size / PAGE_BYTES),
		.dirty_bitmap = (void *)memory->dirty,
	};

	return kvm_ioctl(kvm->vm, KVM_CLEAR_DIRTY_LOG, &log, error);
}

static int run(const struct bare_vcpu *vcpu, struct vmm_error *error)
{
	if (ioctl(vcpu->kvm.fd, KVM_RUN, 0) == 0)
		return (int)vcpu->kvm.run->exit_reason;
	if (errno == EINTR)
		return KVM_EXIT_INTR;
	/* KVM's own errno could be taken for one of the guest's faults. */
	return error_set(error, EIO, "KVM cannot run the guest: %s", error_text(errno));
}

int bare_settle(struct bare_vcpu *vcpu, struct vmm_error *error)
{
	int reason;

	vcpu->kvm.run->immediate_exit = 1;
	/* KVM hands over a string instruction in pieces, at most 1024 before it would enter the guest again. */
	do
		reason = run(vcpu, error);
	while (reason == KVM_EXIT_IO);
	vcpu->kvm.run->immediate_exit = 0;
	return reason < 0 ? reason : 0;
}

int bare_restart(struct bare_vcpu *vcpu, uint64_t rip, struct vmm_error *error)
{
	/* Components beyond x87 and SSE are left out, which puts them in their initial state. */
	struct kvm_xsave xsave = {
		.region = { [XSAVE_X87_CONTROL] = 0x37f, [XSAVE_MXCSR] = 0x1f80, [XSAVE_COMPONENTS] = 0x3 }
	};

	/* The next KVM_RUN takes these, which saves three calls. */
	vcpu->kvm.run->s.regs = (struct kvm_sync_regs){
		.regs = { .rip = rip, .rflags = X86_EFLAGS_FIXED },
		.sregs = vcpu->start,
		.events.flags = KVM_VCPUEVENT_VALID_SHADOW,
	};
	vcpu->kvm.run->kvm_dirty_regs = SYNCED_STATE;
	return kvm_ioctl(vcpu->kvm.fd, KVM_SET_XSAVE, &xsave, error);
}

/* While the guest runs, the thread takes the signals that it took before, and ours. */
static int set_signal_mask(struct bare_vcpu *vcpu, const sigset_t *blocked, struct vmm_error *error)
{
	struct __attribute__((packed)) {
		uint32_t length; /* laid out as struct kvm_signal_mask */
		uint64_t bits;
	} mask = { .length = sizeof(mask.bits) };
	uint64_t bits;
	int result;

	memcpy(&bits, blocked, sizeof(bits));
	mask.bits = bits & ~BIT(VMM_SIGNAL - 1);
	if (mask.bits == vcpu->signal_mask)
		return 0;
	result = kvm_ioctl(vcpu->kvm.fd, KVM_SET_SIGNAL_MASK, &mask, error);
	if (!result)
		vcpu->signal_mask = mask.bits;
	return result;
}

static int run_timed(const struct bare_vcpu *vcpu, uint64_t deadline_ns, struct vmm_error *error)
{
	struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID,
				  .sigev_signo = VMM_SIGNAL,
				  ._sigev_un._tid = gettid() };
	struct itimerspec when = { .it_value = clock_timespec(deadline_ns) };
	timer_t timer;
	int result;

	if (timer_create(CLOCK_MONOTONIC, &event, &timer) < 0)
		return error_errno(error, "cannot create the timer for the guest's budget");
	if (timer_settime(timer, TIMER_ABSTIME, &when, NULL) < 0)
		result = error_errno(error, "cannot set the timer for the guest's budget");
	else
		result = run(vcpu, error);
	timer_delete(timer);
	return result;
}

int bare_run(struct bare_vcpu *vcpu, uint64_t deadline_ns, struct vmm_error *error)
{
	sigset_t blocked;
	sigset_t ours;
	int result;

	sigemptyset(&ours);
	sigaddset(&ours, VMM_SIGNAL);
	pthread_sigmask(SIG_BLOCK, &ours, &blocked);
	result = set_signal_mask(vcpu, &blocked, error);
	if (!result)
		result = run_timed(vcpu, deadline_ns, error);
	if (result == KVM_EXIT_INTR || clock_now() >= deadline_ns) {
		while (sigtimedwait(&ours, NULL, &(struct timespec){ 0 }) == VMM_SIGNAL)
			continue;
	}
	pthread_sigmask(SIG_SETMASK, &blocked, NULL);
	return result;
}

int bare_inspect(const struct bare_vcpu *vcpu, struct bare_stop *stop, struct vmm_error *error)
{
	struct kvm_sregs sregs = { 0 };
	struct kvm_regs regs = { 0 };
	int result = kvm_ioctl(vcpu->kvm.fd, KVM_GET_REGS, &regs, error);

	if (!result)
		result = kvm_ioctl(vcpu->kvm.fd, KVM_GET_SREGS, &sregs, error);
	*stop = (struct bare_stop){ .rip = regs.rip, .rcx = regs.rcx, .fault_address = sregs.cr2 };
	return result;
}
