/* The handle behind vmm.h: a configuration and, from the start on, the machine built from it. */
#pragma once

#include "base/log.h"
#include "vm/device.h"

struct machine;

struct image_lock {
	int fd;
	uint32_t holders; /* 0 for a free entry */
	char *owed_path;  /* if another VM held the lock, and it has yet to be taken */
};

struct vmm {
	struct vmm_options *options;
	struct log log;

	/* Our own copies, each in one block for free(). All but the first are NULL until they are set. */
	struct vmm_machine machine_config;
	struct vmm_cpu *cpu;
	struct vmm_boot *boot;
	struct vmm_serial *serial; /* its descriptors are ours */
	struct vmm_mmds *mmds;
	int kernel_fd;
	int initrd_fd;
	void *initrd; /* boot->initrd_data */

	struct vm_device devices[VMM_MAX_DEVICES];
	uint32_t device_count;
	struct image_lock locks[VMM_MAX_DEVICES + 1];
	bool locks_can_wait; /* during a restore that leaves the VM paused */

	bool only_for_show;   /* a draft, or a snapshot's configuration: its settings are checked, and open nothing */
	struct vmm *replaces; /* a draft's VM, with which it shares locks, taps and sockets */
	struct vmm *draft;    /* the other way */
	_Atomic enum vmm_state state;
	struct machine *machine;
	int exit_event;

	/* What vmm_get_config returns. */
	struct vmm_config view;
	const void *view_lists[VMM_MAX_DEVICES + DEVICE_KIND_COUNT]; /* each kind's, with a NULL after it */
};

/* Each fails with a message that says that the call comes too late, or too early. */
int vm_require_new(const struct vmm *vm, const char *what, struct vmm_error *error);
int vm_require_started(const struct vmm *vm, struct vmm_error *error);

/* Refuses to start a draft that is not open, and a VM that shares what it holds with a draft. */
int vm_require_whole(const struct vmm *vm, struct vmm_error *error);

/* Opens the kernel and the initrd that a draft has only named. */
int vm_open_boot(struct vmm *vm, struct vmm_error *error);

/* Drops the kernel, the CPU template, the metadata service and the devices. */
void vm_clear_config(struct vmm *vm);
void vm_clear_serial(struct vmm *vm);

/* For a VM that cannot be closed in the usual way. */
void vm_remove_vsock_socket(struct vmm *vm);

extern const struct state_table machine_config_table, boot_config_table;

/* The saved members of struct vmm_mmds. A restore hands them to vmm_set_mmds once the devices are set. */
extern const struct state_table mmds_config_table;
