/*
 * To stop a vCPU we set immediate_exit and send a signal: the first covers a thread that is about to enter the guest,
 * the second one that is in it. Either way KVM_RUN first completes the access that the vCPU last exited for, and then
 * fails with EINTR. That is the only place where a thread parks, so a parked vCPU's state is always whole.
 *
 * Without ACPI a guest powers off by halting every CPU with interrupts disabled, and the in-kernel irqchip does not
 * tell us. So a timer interrupts the first vCPU once a second, and it looks.
 */
#include "kvm/vcpu.h"

#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "base/clock.h"

/* A signal is lost on a thread that is just about to wait in a device, so it is repeated. */
#define KICK_INTERVAL_NS NS_PER_MS
#define HALT_CHECK_KICKS 100
#define THREAD_ROOM_TRIES 500

static void kick_all(struct vcpu_group *group)
{
	for (uint32_t i = 0; i < group->count; i++) {
		struct vcpu *vcpu = &group->vcpus[i];

		__atomic_store_n(&vcpu->kvm.run->immediate_exit, 1, __ATOMIC_SEQ_CST);
		if (vcpu->thread.ready && thread_name() != vcpu->thread.name)
			thread_kick(&vcpu->thread);
	}
}

/* Kicks until count vCPUs are parked, but at most tries times. */
static bool await_parked(struct vcpu_group *group, uint32_t count, uint64_t tries)
{
	for (uint64_t next_kick = 0;;) {
		uint32_t parked = group->parked;

		if (parked >= count)
			return true;
		if (clock_now() >= next_kick) {
			if (!tries--)
				return false;
			kick_all(group);
			next_kick = clock_now() + KICK_INTERVAL_NS;
		}
		futex_wait(&group->parked, parked, KICK_INTERVAL_NS);
	}
}

static void release(struct vcpu_group *group)
{
	group->holds--;
	futex_wake(&group->holds);
}

/* Returns false if the thread is to end. A thread that is counted as parked cannot leave unseen: it lowers the count
 * before it looks at the holds for the last time, and a holder raises them before it looks at the count. */
static bool park(struct vcpu_group *group)
{
	uint32_t holds;

	do {
		group->parked++;
		futex_wake(&group->parked);
		while ((holds = group->holds) && !group->quitting)
			futex_wait(&group->holds, holds, 0);
		if (group->quitting)
			return false;
		group->parked--;
	} while (group->holds);
	group->entering(group);
	return true;
}

static uint32_t mp_state(const struct vcpu *vcpu)
{
	struct kvm_mp_state state = { KVM_MP_STATE_RUNNABLE };

	ioctl(vcpu->kvm.fd, KVM_GET_MP_STATE, &state);
	return state.mp_state;
}

/* Whether only another vCPU could wake it. */
static bool is_dormant(const struct vcpu *vcpu)
{
	struct kvm_vcpu_events events;
	uint32_t state = mp_state(vcpu);

	if (state == KVM_MP_STATE_UNINITIALIZED || state == KVM_MP_STATE_INIT_RECEIVED)
		return true;
	return state == KVM_MP_STATE_HALTED && !vcpu->kvm.run->if_flag &&
	       !ioctl(vcpu->kvm.fd, KVM_GET_VCPU_EVENTS, &events) && !events.nmi.pending;
}

/* A paravirtual spinlock also halts with interrupts off, so all vCPUs have to be seen dormant at the same moment. */
static void check_for_power_off(struct vcpu *first)
{
	struct vcpu_group *group = first->group;
	bool dormant;

	if (first->kvm.run->if_flag || !is_dormant(first))
		return;
	group->holds++;
	dormant = await_parked(group, group->count - 1, HALT_CHECK_KICKS);
	for (uint32_t i = 0; i < group->count && dormant; i++)
		dormant = is_dormant(&group->vcpus[i]);
	if (dormant)
		group->ended(group, VCPU_END_HALTED, "");
	release(group);
}

static void access_port(struct vcpu *vcpu)
{
	struct kvm_run *run = vcpu->kvm.run;
	uint8_t *data = (uint8_t *)run + run->io.data_offset;
	bool is_write = run->io.direction == KVM_EXIT_IO_OUT;

	(*(is_write ? &vcpu->group->counters.exit_io_out : &vcpu->group->counters.exit_io_in))++;
	for (size_t i = 0; i < run->io.count; i++)
		bus_access(vcpu->group->ports, run->io.port, data + i * run->io.size, run->io.size, is_write);
}

/* A write to read-only memory also comes here, and meets nothing. */
static void access_mmio(struct vcpu *vcpu)
{
	struct kvm_run *run = vcpu->kvm.run;

	(*(run->mmio.is_write ? &vcpu->group->counters.exit_mmio_write : &vcpu->group->counters.exit_mmio_read))++;
	bus_access(vcpu->group->mmio, run->mmio.phys_addr, run->mmio.data, run->mmio.len, run->mmio.is_write);
}

static void end(struct vcpu *vcpu, enum vcpu_end how, const char *what)
{
	struct kvm_regs registers = { 0 };
	char detail[160];

	ioctl(vcpu->kvm.fd, KVM_GET_REGS, &registers);
	snprintf(detail, sizeof(detail), "%s on vCPU %u at %#llx", what, vcpu->kvm.index, registers.rip);
	if (how != VCPU_END_TRIPLE_FAULT)
		vcpu->group->counters.failures++;
	vcpu->group->ended(vcpu->group, how, detail);
}

static void handle_exit(struct vcpu *vcpu)
{
	const struct kvm_run *run = vcpu->kvm.run;

	switch (run->exit_reason) {
	case KVM_EXIT_IO:
		access_port(vcpu);
		break;
	case KVM_EXIT_MMIO:
		access_mmio(vcpu);
		break;
	case KVM_EXIT_SHUTDOWN:
		end(vcpu, VCPU_END_TRIPLE_FAULT, "a triple fault");
		break;
	case KVM_EXIT_INTERNAL_ERROR:
		end(vcpu, VCPU_END_CRASH,
		    run->internal.suberror == KVM_INTERNAL_ERROR_EMULATION ? "an instruction that KVM cannot emulate"
									   : "an event that KVM cannot deliver");
		break;
	case KVM_EXIT_FAIL_ENTRY:
		end(vcpu, VCPU_END_CRASH, "a state that the processor refuses");
		break;
	default:
		end(vcpu, VCPU_END_CRASH, "an unexpected exit from KVM");
	}
}

/* From Linux 6.12 the first KVM_RUN starts a thread in our process, and fails with EAGAIN while there is no room for
 * it. A thread of ours that has just ended may still take up that room. Only the other vCPUs get EAGAIN for another
 * reason: they have been woken from their first sleep. */
static void await_room_for_thread(struct vcpu *vcpu, uint32_t *tries)
{
	_Atomic uint32_t never = 0;

	if (++*tries > THREAD_ROOM_TRIES)
		vcpu->group->ended(vcpu->group, VCPU_END_FAILURE,
				   "it cannot start a thread of its own; " THREAD_LIMIT_CURE);
	else
		futex_wait(&never, 0, NS_PER_MS);
}

static void vcpu_main(struct thread *thread)
{
	struct vcpu *vcpu = CONTAINER_OF(thread, struct vcpu, thread);
	struct vcpu_group *group = vcpu->group;
	uint32_t room_tries = 0;

	for (bool running = park(group); running;) {
		int failure = ioctl(vcpu->kvm.fd, KVM_RUN, 0) ? errno : 0;

		coalesced_deliver(&group->coalesced, group->ports, group->mmio);
		if (!failure) {
			handle_exit(vcpu);
			continue;
		}
		if (failure == EAGAIN && !vcpu->kvm.index)
			await_room_for_thread(vcpu, &room_tries);
		if (failure != EINTR && failure != EAGAIN)
			end(vcpu, VCPU_END_FAILURE,
			    failure == EFAULT ? "guest memory that the host cannot supply" : error_text(failure));
		if (!group->holds && !vcpu->kvm.index)
			check_for_power_off(vcpu);
		/* After the check, which kicks this vCPU too and would start itself again. */
		__atomic_store_n(&vcpu->kvm.run->immediate_exit, 0, __ATOMIC_SEQ_CST);
		if (group->holds)
			running = park(group);
	}
}

int vcpu_group_create(struct vcpu_group *group, uint32_t count, struct thread_hook hook, struct vmm_error *error)
{
	int result = thread_catch_kicks(error);

	if (result < 0)
		return result;
	group->holds = 1;
	group->vcpus = malloc(count * sizeof(*group->vcpus));
	if (!group->vcpus)
		return error_no_memory(error);
	for (; group->count < count && !result; group->count++) {
		struct vcpu *vcpu = &group->vcpus[group->count];

		vcpu->kvm = (struct kvm_vcpu){ .fd = -1 };
		vcpu->group = group;
		vcpu->thread = (struct thread){ .role = VMM_THREAD_VCPU, .run = vcpu_main };
		snprintf(vcpu->thread.name, sizeof(vcpu->thread.name), "fc_vcpu %u", (uint8_t)group->count);
		result = thread_prepare(&vcpu->thread, hook, error);
	}
	return result;
}

int vcpu_group_open(struct vcpu_group *group, const struct kvm *kvm, struct vmm_error *error)
{
	int result = 0;

	for (uint32_t i = 0; i < group->count && !result; i++)
		result = kvm_vcpu_open(kvm, i, &group->vcpus[i].kvm, error);
	if (!result)
		coalesced_open(&group->coalesced, kvm, &group->vcpus[0].kvm);
	return result;
}

static int start_tick(struct vcpu_group *group, struct vmm_error *error)
{
	struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = VMM_SIGNAL };
	const struct itimerspec every_second = { .it_interval.tv_sec = 1, .it_value.tv_sec = 1 };

	event._sigev_un._tid = group->vcpus[0].thread.tid;
	group->ticking = !timer_create(CLOCK_MONOTONIC, &event, &group->tick);
	if (!group->ticking || timer_settime(group->tick, 0, &every_second, NULL) < 0)
		return error_errno(error, "cannot start the timer that watches for a power-off");
	return 0;
}

int vcpu_group_start(struct vcpu_group *group, struct vmm_error *error)
{
	int result = 0;

	for (uint32_t i = 0; i < group->count && !result; i++) {
		thread_release(&group->vcpus[i].thread);
		result = thread_await(&group->vcpus[i].thread, error);
	}
	return result < 0 ? result : start_tick(group, error);
}

void vcpu_group_pause(struct vcpu_group *group)
{
	group->holds++;
	group->stop_waiting = true;
	await_parked(group, group->count, UINT64_MAX);

	/* Or the guest's watchdog takes the gap for a lockup. It fails for a guest without kvmclock. */
	for (uint32_t i = 0; i < group->count; i++)
		ioctl(group->vcpus[i].kvm.fd, KVM_KVMCLOCK_CTRL, 0);
}

void vcpu_group_resume(struct vcpu_group *group)
{
	group->stop_waiting = false;
	release(group);
}

void vcpu_group_halt(struct vcpu_group *group)
{
	group->holds++;
	kick_all(group);
}

void vcpu_group_destroy(struct vcpu_group *group, const struct kvm *kvm)
{
	uint32_t running = 0;

	if (group->ticking)
		timer_delete(group->tick);
	for (uint32_t i = 0; i < group->count; i++)
		running += thread_runs(&group->vcpus[i].thread);
	group->holds++;
	group->stop_waiting = true;
	await_parked(group, running, UINT64_MAX);

	group->quitting = true;
	group->holds++; /* a change, for a thread that is just about to sleep on it */
	futex_wake(&group->holds);
	for (uint32_t i = 0; i < group->count; i++) {
		thread_join(&group->vcpus[i].thread);
		if (group->vcpus[i].kvm.run)
			kvm_vcpu_close(kvm, &group->vcpus[i].kvm);
	}
	free(group->vcpus);
}

struct counters vcpu_group_counters(const struct vcpu_group *group)
{
	static const char *const names[] = { VCPU_COUNTERS(COUNTER_NAME) NULL };

	return (struct counters){ "vcpu", names, &group->counters };
}
