/* A function in its VM. One thread at a time may run it; another may submit, watch and collect a call meanwhile. */
#pragma once

#include <sys/types.h>

#include "function/space.h"
#include "kvm/bare.h"

struct mailbox;

struct thread_vcpu {
	pid_t thread; /* that ran this vCPU last, or 0 */
	struct bare_vcpu bare;
};

struct function_guest {
	struct space space;
	struct mailbox *mailbox;
	size_t input_used; /* since the last reset */
	size_t output_capacity;

	struct kvm kvm;
	struct thread_vcpu *vcpus[VMM_FUNCTION_THREADS];
	uint32_t vcpu_count;
	uint32_t next_victim;
	struct thread_vcpu *current; /* NULL if no vCPU holds the function's registers */
	int stop_reason;             /* KVM_EXIT_... of a stop from which it cannot go on, or -1 */
	bool needs_reset;            /* a call or a reset has failed, and the guest must not run */
};

/* As space_create. Starts from a zeroed struct. */
int guest_create(struct function_guest *guest, int fd, const struct vmm_function_options *options,
		 struct vmm_error *error);
void guest_destroy(struct function_guest *guest);

/* Hands a call to the guest, which starts on it as soon as it runs. The sizes are within the options' limits. */
void guest_submit(struct function_guest *guest, const void *input, size_t input_size, size_t output_capacity);

bool guest_is_pending(const struct function_guest *guest);

/* Runs the guest on this thread until no call is pending. Fails if it faults or overruns. */
int guest_finish(struct function_guest *guest, uint64_t budget_ns, struct vmm_error *error);

/* Lets the guest serve calls on this thread until deadline_ns or a signal, at the latest. Returns false if it cannot
 * go on; guest_finish then tells why. */
bool guest_poll(struct function_guest *guest, uint64_t deadline_ns);

/* Takes the result of a call that is no longer pending. */
int guest_collect(struct function_guest *guest, void *output, size_t *output_size, struct vmm_error *error);

int guest_reset(struct function_guest *guest, struct vmm_error *error);
