/*
 * The machine that a start or a restore builds from the configuration. Both take the same steps, and fill the memory
 * before machine_add_vcpus:
 *
 *	machine_create, machine_connect, machine_add_vcpus, (set their state), machine_launch, machine_resume
 *
 * After a failure in any of them, machine_destroy leaves the VM as it was before.
 */
#pragma once

#include "devices/cmos.h"
#include "devices/i8042.h"
#include "devices/serial.h"
#include "kvm/state.h"
#include "memory/userfault.h"
#include "vm/boot_timer.h"
#include "vm/snapshot_memory.h"
#include "vm/vm.h"

/* What Linux leaves at BOOT_RESET_FLAG, and what we put there first. */
#define RESET_FLAG_COLD 0
#define RESET_FLAG_WARM 0x1234
#define RESET_FLAG_UNTOUCHED 0xffff

struct machine {
	struct vmm *vm;
	struct memory memory;
	struct userfault userfault;
	struct loop loop;
	struct thread_hook hook;
	struct serial serial;
	int serial_file; /* opened from serial_out_path */
	struct i8042 i8042;
	struct cmos cmos;
	struct boot_timer boot_timer;
	struct bus ports;
	struct bus mmio;
	struct kvm kvm;
	_Atomic uint32_t kvm_was_tried; /* until then kvm is the IO thread's */
	struct cpu_id *supported;       /* that thread fills it in before the hook; freed at the launch */
	struct vcpu_group vcpus;
	bool has_loop;
	bool has_serial;
	bool has_i8042;
	bool made_serial_file; /* so a failed start removes it again */

	/* What follows from the guest's command line. Snapshots keep it. */
	bool pic_only;       /* it uses no IOAPIC, so devices have fewer lines */
	uint16_t panic_flag; /* what it leaves at BOOT_RESET_FLAG after a panic */

	atomic_bool ending;
	atomic_bool ended; /* exit is filled in */
	struct vmm_exit exit;

	struct snapshot_id last_snapshot; /* the one last written or loaded, or zeros */
	struct snapshot_id next_snapshot; /* the id of memory as it is now; zeros once the guest has run */
	struct msr_list msrs;             /* to save, beside those that KVM lists */
};

/* Sets vm->machine, with memory, devices and threads that wait. Needs no KVM. */
int machine_create(struct vmm *vm, struct vmm_error *error);

/* Sets up the KVM VM around them. */
int machine_connect(struct machine *machine, struct vmm_error *error);
int machine_add_vcpus(struct machine *machine, struct vmm_error *error);

/* Lets the threads run. The vCPUs stay paused. */
int machine_launch(struct machine *machine, struct vmm_error *error);

void machine_pause(struct machine *machine);
void machine_resume(struct machine *machine);

/* Does nothing if the VM has no machine. */
void machine_destroy(struct vmm *vm);

/* Where the index-th device is. */
struct device_place machine_device_place(const struct machine *machine, uint32_t index);

/* The ways in which a guest ends (exit.c). Only the first counts. */
void machine_on_reset(struct i8042 *i8042);
void machine_on_vcpu_end(struct vcpu_group *group, enum vcpu_end how, const char *detail);
void machine_on_memory_gap(struct machine *machine);
void machine_on_memory_lost(struct userfault *userfault);
