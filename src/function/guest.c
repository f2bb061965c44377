/*
 * The guest runs a stub of ours in ring 3, which waits for a call in the mailbox, runs the function, marks the call as
 * done and, if asked, leaves the VM through the doorbell port. The function can write to the mailbox and need not
 * return to the stub. So the host believes only two words there, "done" and the result, and the function can do no more
 * with those than by returning. The stub clears the data segments' selectors, which PVM leaves to the host's thread and
 * so would carry past a reset, and from one function to another.
 *
 * When a vCPU moves to another thread, Linux 6.12 makes it wait for an RCU grace period: milliseconds. No register
 * outlives a call, so each calling thread simply gets a vCPU of its own.
 */
#include "function/guest.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "function/trap.h"
#include "memory/pages.h"

/* Restoring this many pages blindly is cheaper than the faults that would tell which of them a call writes. */
#define HOT_PAGES 32
#define NOT_STOPPED (-1)

/* One cache line. The stub knows these offsets. */
struct mailbox {
	_Atomic uint32_t pending;
	_Atomic uint32_t ring;
	_Atomic int64_t result;
	uint64_t entry;
	uint64_t stack;
	uint64_t arguments[4];
};

extern const uint8_t guest_stub[] __attribute__((visibility("hidden")));
extern const uint8_t guest_stub_end[] __attribute__((visibility("hidden")));
_Static_assert(TRAP_DOORBELL_PORT == 0, "the stub knows the port");
__asm__(".pushsection .rodata\n"
	".set .Lmailbox, guest_stub + 4096\n"
	"guest_stub:\n"
	"	pause\n"
	"1:	cmpl $0, .Lmailbox(%rip)\n"
	"	je guest_stub\n"
	"	xor %eax, %eax\n"
	"	mov %eax, %ds\n"
	"	mov %eax, %es\n"
	"	mov %eax, %fs\n"
	"	mov %eax, %gs\n"
	"	mov .Lmailbox + 24(%rip), %rsp\n"
	"	mov .Lmailbox + 32(%rip), %rdi\n"
	"	mov .Lmailbox + 40(%rip), %rsi\n"
	"	mov .Lmailbox + 48(%rip), %rdx\n"
	"	mov .Lmailbox + 56(%rip), %rcx\n"
	"	call *.Lmailbox + 16(%rip)\n"
	"	mov %rax, .Lmailbox + 8(%rip)\n"
	"	movl $0, .Lmailbox(%rip)\n"
	"	cmpl $0, .Lmailbox + 4(%rip)\n"
	"	je 1b\n"
	"	out %al, $0\n"
	"	jmp 1b\n"
	"guest_stub_end:\n"
	".popsection");

int guest_create(struct function_guest *guest, int fd, const struct vmm_function_options *options,
		 struct vmm_error *error)
{
	struct bare_entry entry;
	int result;

	guest->kvm = KVM_CLOSED;
	guest->stop_reason = NOT_STOPPED;
	result = space_create(&guest->space, fd, options, error);
	if (result < 0)
		return result;
	guest->mailbox = space_host(&guest->space, AREA_MAILBOX);
	memcpy(space_host(&guest->space, AREA_STUB), guest_stub, (size_t)(guest_stub_end - guest_stub));
	entry = trap_install(&guest->space);
	guest->vcpus[0] = calloc(1, sizeof(struct thread_vcpu));
	if (!guest->vcpus[0])
		return error_no_memory(error);
	result = bare_open(&guest->kvm, &guest->space.memory, &entry, &guest->vcpus[0]->bare, error);
	guest->vcpu_count = !result;
	return result;
}

void guest_destroy(struct function_guest *guest)
{
	for (uint32_t i = 0; i < guest->vcpu_count; i++)
		kvm_vcpu_close(&guest->kvm, &guest->vcpus[i]->bare.kvm);
	for (size_t i = 0; i < ARRAY_SIZE(guest->vcpus); i++)
		free(guest->vcpus[i]);
	if (guest->vcpu_count)
		kvm_defer_teardown(&guest->kvm);
	kvm_close(&guest->kvm);
	space_destroy(&guest->space);
}

void guest_submit(struct function_guest *guest, const void *input, size_t input_size, size_t output_capacity)
{
	const struct area *areas = guest->space.areas;
	struct mailbox *mailbox = guest->mailbox;

	if (input_size)
		memcpy(space_host(&guest->space, AREA_INPUT), input, input_size);
	guest->input_used = max_u64(guest->input_used, input_size);
	guest->output_capacity = output_capacity;
	mailbox->entry = guest->space.entry;
	mailbox->stack = areas[AREA_STACK].end;
	mailbox->arguments[0] = areas[AREA_INPUT].start;
	mailbox->arguments[1] = input_size;
	mailbox->arguments[2] = areas[AREA_OUTPUT].start;
	mailbox->arguments[3] = output_capacity;
	atomic_store_explicit(&mailbox->pending, 1, memory_order_release);
}

bool guest_is_pending(const struct function_guest *guest)
{
	return guest->mailbox->pending;
}

int guest_collect(struct function_guest *guest, void *output, size_t *output_size, struct vmm_error *error)
{
	int64_t result = guest->mailbox->result;

	if (result < 0)
		return error_set(error, ECANCELED, "the function failed: it returned %" PRId64, result);
	if ((uint64_t)result > guest->output_capacity)
		return error_set(error, EMSGSIZE, "the function returned %" PRId64 " bytes, with room for %zu", result,
				 guest->output_capacity);
	if (result)
		memcpy(output, space_host(&guest->space, AREA_OUTPUT), (size_t)result);
	if (output_size)
		*output_size = (size_t)result;
	return 0;
}

static struct thread_vcpu *add_vcpu(struct function_guest *guest)
{
	struct thread_vcpu *vcpu = calloc(1, sizeof(*vcpu));

	if (vcpu && !bare_add_vcpu(&guest->kvm, &guest->vcpus[0]->bare, guest->vcpu_count, &vcpu->bare, NULL))
		return guest->vcpus[guest->vcpu_count++] = vcpu;
	free(vcpu);
	return NULL;
}

/* The thread's own vCPU, an unused one, a new one or, failing all that, another thread's. */
static struct thread_vcpu *choose_vcpu(struct function_guest *guest, pid_t thread)
{
	struct thread_vcpu *vcpu = NULL;

	for (uint32_t i = 0; i < guest->vcpu_count; i++) {
		if (guest->vcpus[i]->thread == thread || !guest->vcpus[i]->thread)
			return guest->vcpus[i];
	}
	if (guest->vcpu_count < VMM_FUNCTION_THREADS)
		vcpu = add_vcpu(guest);
	return vcpu ? vcpu : guest->vcpus[guest->next_victim++ % guest->vcpu_count];
}

/* Makes guest->current a vCPU that this thread can run without delay. */
static int take_vcpu(struct function_guest *guest, struct vmm_error *error)
{
	pid_t thread = gettid();
	struct thread_vcpu *vcpu = choose_vcpu(guest, thread);
	int result = 0;

	if (vcpu->thread != thread)
		result = bare_settle(&vcpu->bare, error);
	if (!result && vcpu != guest->current)
		result = bare_restart(&vcpu->bare, guest->space.areas[AREA_STUB].start, error);
	if (result < 0)
		return result;
	vcpu->thread = thread;
	guest->current = vcpu;
	return 0;
}

static int run(struct function_guest *guest, uint64_t deadline_ns, struct vmm_error *error)
{
	struct bare_vcpu *vcpu = &guest->current->bare;
	int reason = bare_run(vcpu, deadline_ns, error);

	if (reason < 0)
		return reason;
	if (reason == KVM_EXIT_INTR || (reason == KVM_EXIT_IO && vcpu->kvm.run->io.direction == KVM_EXIT_IO_OUT &&
					vcpu->kvm.run->io.port == TRAP_DOORBELL_PORT))
		return 0;
	guest->stop_reason = reason;
	return reason == KVM_EXIT_IO ? bare_settle(vcpu, error) : 0;
}

static int explain_stop(struct function_guest *guest, struct vmm_error *error)
{
	struct bare_stop stop;
	int result = bare_inspect(&guest->current->bare, &stop, error);

	if (result < 0)
		return result;
	if (guest->stop_reason == KVM_EXIT_IO && trap_caught(&guest->space, &stop))
		return trap_explain(&guest->space, &stop, error);
	if (guest->stop_reason == KVM_EXIT_IO)
		return error_set(error, EILSEQ, "the function used an IO port near 0x%" PRIx64, stop.rip);
	return error_set(error, EFAULT, "the function crashed near 0x%" PRIx64 ", with KVM's exit reason %d", stop.rip,
			 guest->stop_reason);
}

static int run_call(struct function_guest *guest, uint64_t budget_ns, struct vmm_error *error)
{
	int result = take_vcpu(guest, error);
	uint64_t deadline_ns = clock_now() + budget_ns;

	guest->mailbox->ring = 1;
	while (!result) {
		if (guest->stop_reason != NOT_STOPPED)
			return explain_stop(guest, error);
		if (!guest_is_pending(guest))
			return 0;
		if (clock_now() >= deadline_ns)
			return error_set(error, ETIMEDOUT, "the function overran its budget");
		result = run(guest, deadline_ns, error);
	}
	return result;
}

int guest_finish(struct function_guest *guest, uint64_t budget_ns, struct vmm_error *error)
{
	int result = run_call(guest, budget_ns, error);

	/* Left to the next call, so that a function cannot delay its own end by writing to many pages. */
	guest->needs_reset = result < 0;
	return result;
}

bool guest_poll(struct function_guest *guest, uint64_t deadline_ns)
{
	guest->mailbox->ring = 0;
	return !take_vcpu(guest, NULL) && !run(guest, deadline_ns, NULL) && guest->stop_reason == NOT_STOPPED;
}

int guest_reset(struct function_guest *guest, struct vmm_error *error)
{
	struct memory *memory = &guest->space.memory;
	int result = kvm_collect_dirty(&guest->kvm, memory, error);

	if (!result && space_restore(&guest->space) > HOT_PAGES) {
		result = bare_forget_dirty(&guest->kvm, memory, error);
		pages_mark_clean(memory);
	}
	/* What we wrote ourselves is in no log. */
	memset(space_host(&guest->space, AREA_INPUT), 0, guest->input_used);
	memset((void *)guest->mailbox, 0, sizeof(*guest->mailbox));
	guest->input_used = 0;
	guest->current = NULL;
	guest->stop_reason = NOT_STOPPED;
	guest->needs_reset = result < 0;
	return result;
}
