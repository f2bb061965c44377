/* A function in its VM. One thread at a time may run it; another may post, watch and collect a call meanwhile. */
#pragma once

#include <sys/types.h>

#include "function/space.h"
#include "kvm/bare.h"

struct mailbox;

struct seat {
	pid_t thread; /* that ran this vCPU last, or 0 */
	struct bare_vcpu vcpu;
};

struct sandbox {
	struct space space;
	struct mailbox *mailbox;
	size_t input_used; /* since the last reset */
	size_t output_capacity;

	struct kvm kvm;
	struct seat *seats[VMM_FUNCTION_THREADS];
	uint32_t seat_count;
	uint32_t next_victim;
	struct seat *current; /* NULL if no vCPU holds the function's registers */
	int stop_reason;      /* KVM_EXIT_... of a stop from which it cannot go on, or -1 */
	bool needs_reset;     /* a call or a reset has failed, and the guest must not run */
};

/* As space_create. Starts from a zeroed struct. */
int sandbox_create(struct sandbox *sandbox, int fd, const struct vmm_function_options *options,
		   struct vmm_error *error);
void sandbox_destroy(struct sandbox *sandbox);

/* Hands a call to the guest, which starts on it as soon as it runs. The sizes are within the options' limits. */
void sandbox_post(struct sandbox *sandbox, const void *input, size_t input_size, size_t output_capacity);

bool sandbox_is_pending(const struct sandbox *sandbox);

/* Runs the guest on this thread until no call is pending. Fails if it faults or overruns. */
int sandbox_finish(struct sandbox *sandbox, uint64_t budget_ns, struct vmm_error *error);

/* Lets the guest serve calls on this thread until deadline_ns or a signal, at the latest. Returns false if it cannot
 * go on; sandbox_finish then tells why. */
bool sandbox_poll(struct sandbox *sandbox, uint64_t deadline_ns);

/* Takes the result of a call that is no longer pending. */
int sandbox_collect(struct sandbox *sandbox, void *output, size_t *output_size, struct vmm_error *error);

int sandbox_reset(struct sandbox *sandbox, struct vmm_error *error);
