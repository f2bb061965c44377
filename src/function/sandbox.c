/*
 * The guest runs a stub of ours in ring 3, which waits for a call in the mailbox, runs the function, marks the call as
 * done and, if asked, leaves the VM through the doorbell port. The function can write to the mailbox and need not
 * return to the stub. So the host believes only two words there, "done" and the result, and the function can do no more
 * with those than by returning. The stub clears the data segments' selectors, which PVM leaves to the host's thread and
 * so would carry past a reset, and from one function to another.
 *
 * When a vCPU moves to another thread, Linux 6.12 makes it wait for an RCU grace period: milliseconds. No register
 * outlives a call, so each calling thread simply gets a vCPU of its own, its seat.
 */
#include "function/sandbox.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "function/trap.h"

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

extern const uint8_t sandbox_stub[] __attribute__((visibility("hidden")));
extern const uint8_t sandbox_stub_end[] __attribute__((visibility("hidden")));
_Static_assert(TRAP_DOORBELL_PORT == 0, "the stub knows the port");
__asm__(".pushsection .rodata\n"
	".set .Lmailbox, sandbox_stub + 4096\n"
	"sandbox_stub:\n"
	"	pause\n"
	"1:	cmpl $0, .Lmailbox(%rip)\n"
	"	je sandbox_stub\n"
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
	"sandbox_stub_end:\n"
	".popsection");

int sandbox_create(struct sandbox *sandbox, int fd, const struct vmm_function_options *options, struct vmm_error *error)
{
	struct bare_entry entry;
	int result;

	sandbox->kvm = KVM_CLOSED;
	sandbox->stop_reason = NOT_STOPPED;
	result = space_create(&sandbox->space, fd, options, error);
	if (result < 0)
		return result;
	sandbox->mailbox = space_host(&sandbox->space, AREA_MAILBOX);
	memcpy(space_host(&sandbox->space, AREA_STUB), sandbox_stub, (size_t)(sandbox_stub_end - sandbox_stub));
	entry = trap_install(&sandbox->space);
	sandbox->seats[0] = calloc(1, sizeof(struct seat));
	if (!sandbox->seats[0])
		return error_no_memory(error);
	result = bare_open(&sandbox->kvm, &sandbox->space.memory, &entry, &sandbox->seats[0]->vcpu, error);
	sandbox->seat_count = !result;
	return result;
}

void sandbox_destroy(struct sandbox *sandbox)
{
	for (uint32_t i = 0; i < sandbox->seat_count; i++)
		kvm_vcpu_close(&sandbox->kvm, &sandbox->seats[i]->vcpu.kvm);
	for (size_t i = 0; i < ARRAY_SIZE(sandbox->seats); i++)
		free(sandbox->seats[i]);
	if (sandbox->seat_count)
		kvm_defer_teardown(&sandbox->kvm);
	kvm_close(&sandbox->kvm);
	space_destroy(&sandbox->space);
}

void sandbox_post(struct sandbox *sandbox, const void *input, size_t input_size, size_t output_capacity)
{
	const struct area *areas = sandbox->space.areas;
	struct mailbox *mailbox = sandbox->mailbox;

	if (input_size)
		memcpy(space_host(&sandbox->space, AREA_INPUT), input, input_size);
	sandbox->input_used = max_u64(sandbox->input_used, input_size);
	sandbox->output_capacity = output_capacity;
	mailbox->entry = sandbox->space.entry;
	mailbox->stack = areas[AREA_STACK].end;
	mailbox->arguments[0] = areas[AREA_INPUT].start;
	mailbox->arguments[1] = input_size;
	mailbox->arguments[2] = areas[AREA_OUTPUT].start;
	mailbox->arguments[3] = output_capacity;
	atomic_store_explicit(&mailbox->pending, 1, memory_order_release);
}

bool sandbox_is_pending(const struct sandbox *sandbox)
{
	return sandbox->mailbox->pending;
}

int sandbox_collect(struct sandbox *sandbox, void *output, size_t *output_size, struct vmm_error *error)
{
	int64_t result = sandbox->mailbox->result;

	if (result < 0)
		return error_set(error, ECANCELED, "the function failed: it returned %" PRId64, result);
	if ((uint64_t)result > sandbox->output_capacity)
		return error_set(error, EMSGSIZE, "the function returned %" PRId64 " bytes, with room for %zu", result,
				 sandbox->output_capacity);
	if (result)
		memcpy(output, space_host(&sandbox->space, AREA_OUTPUT), (size_t)result);
	if (output_size)
		*output_size = (size_t)result;
	return 0;
}

static struct seat *add_seat(struct sandbox *sandbox)
{
	struct seat *seat = calloc(1, sizeof(*seat));

	if (seat && !bare_add_vcpu(&sandbox->kvm, &sandbox->seats[0]->vcpu, sandbox->seat_count, &seat->vcpu, NULL))
		return sandbox->seats[sandbox->seat_count++] = seat;
	free(seat);
	return NULL;
}

/* The thread's own seat, an unused one, a new one or, failing all that, another thread's. */
static struct seat *choose_seat(struct sandbox *sandbox, pid_t thread)
{
	struct seat *seat = NULL;

	for (uint32_t i = 0; i < sandbox->seat_count; i++) {
		if (sandbox->seats[i]->thread == thread || !sandbox->seats[i]->thread)
			return sandbox->seats[i];
	}
	if (sandbox->seat_count < VMM_FUNCTION_THREADS)
		seat = add_seat(sandbox);
	return seat ? seat : sandbox->seats[sandbox->next_victim++ % sandbox->seat_count];
}

/* Makes sandbox->current a vCPU that this thread can run without delay. */
static int take_seat(struct sandbox *sandbox, struct vmm_error *error)
{
	pid_t thread = gettid();
	struct seat *seat = choose_seat(sandbox, thread);
	int result = 0;

	if (seat->thread != thread)
		result = bare_settle(&seat->vcpu, error);
	if (!result && seat != sandbox->current)
		result = bare_restart(&seat->vcpu, sandbox->space.areas[AREA_STUB].start, error);
	if (result < 0)
		return result;
	seat->thread = thread;
	sandbox->current = seat;
	return 0;
}

static int run(struct sandbox *sandbox, uint64_t deadline_ns, struct vmm_error *error)
{
	struct bare_vcpu *vcpu = &sandbox->current->vcpu;
	int reason = bare_run(vcpu, deadline_ns, error);

	if (reason < 0)
		return reason;
	if (reason == KVM_EXIT_INTR || (reason == KVM_EXIT_IO && vcpu->kvm.run->io.direction == KVM_EXIT_IO_OUT &&
					vcpu->kvm.run->io.port == TRAP_DOORBELL_PORT))
		return 0;
	sandbox->stop_reason = reason;
	return reason == KVM_EXIT_IO ? bare_settle(vcpu, error) : 0;
}

static int explain_stop(struct sandbox *sandbox, struct vmm_error *error)
{
	struct bare_stop stop;
	int result = bare_inspect(&sandbox->current->vcpu, &stop, error);

	if (result < 0)
		return result;
	if (sandbox->stop_reason == KVM_EXIT_IO && trap_caught(&sandbox->space, &stop))
		return trap_explain(&sandbox->space, &stop, error);
	if (sandbox->stop_reason == KVM_EXIT_IO)
		return error_set(error, EILSEQ, "the function used an IO port near 0x%" PRIx64, stop.rip);
	return error_set(error, EFAULT, "the function crashed near 0x%" PRIx64 ", with KVM's exit reason %d", stop.rip,
			 sandbox->stop_reason);
}

static int run_call(struct sandbox *sandbox, uint64_t budget_ns, struct vmm_error *error)
{
	int result = take_seat(sandbox, error);
	uint64_t deadline_ns = clock_now() + budget_ns;

	sandbox->mailbox->ring = 1;
	while (!result) {
		if (sandbox->stop_reason != NOT_STOPPED)
			return explain_stop(sandbox, error);
		if (!sandbox_is_pending(sandbox))
			return 0;
		if (clock_now() >= deadline_ns)
			return error_set(error, ETIMEDOUT, "the function overran its budget");
		result = run(sandbox, deadline_ns, error);
	}
	return result;
}

int sandbox_finish(struct sandbox *sandbox, uint64_t budget_ns, struct vmm_error *error)
{
	int result = run_call(sandbox, budget_ns, error);

	/* Left to the next call, so that a function cannot delay its own end by writing to many pages. */
	sandbox->needs_reset = result < 0;
	return result;
}

bool sandbox_poll(struct sandbox *sandbox, uint64_t deadline_ns)
{
	sandbox->mailbox->ring = 0;
	return !take_seat(sandbox, NULL) && !run(sandbox, deadline_ns, NULL) && sandbox->stop_reason == NOT_STOPPED;
}

int sandbox_reset(struct sandbox *sandbox, struct vmm_error *error)
{
	struct memory *memory = &sandbox->space.memory;
	int result = kvm_collect_dirty(&sandbox->kvm, memory, error);

	if (!result && space_restore(&sandbox->space) > HOT_PAGES) {
		result = bare_forget_dirty(&sandbox->kvm, memory, error);
		for (uint64_t i = 0; i < align_up(memory->ram_size / PAGE_BYTES, 64) / 64; i++)
			atomic_store_explicit(&memory->dirty[i], 0, memory_order_relaxed);
	}
	/* What we wrote ourselves is in no log. */
	memset(space_host(&sandbox->space, AREA_INPUT), 0, sandbox->input_used);
	memset((void *)sandbox->mailbox, 0, sizeof(*sandbox->mailbox));
	sandbox->input_used = 0;
	sandbox->current = NULL;
	sandbox->stop_reason = NOT_STOPPED;
	sandbox->needs_reset = result < 0;
	return result;
}
