/* A restore sets the saved configuration (snapshot_config.c), and then builds the machine with its saved state. */
#pragma once

#include "memory/layout.h"
#include "vm/snapshot_file.h"
#include "vm/vm.h"

/* What a restore takes from a fork, in place of a snapshot's two files. */
struct fork_source {
	struct state_reader records;
	struct layout layout; /* but for its page_count, and not yet checked */
	struct file_range images[VMM_MAX_DEVICES];
};

/* As vmm_snapshot_load. fork may be NULL. */
int snapshot_restore(struct vmm *vm, const struct vmm_load_request *request, const struct fork_source *fork,
		     struct vmm_error *error);

struct restore {
	struct vmm *vm;
	struct vmm_load_request request;
	const struct fork_source *fork; /* or NULL */
	struct snapshot_file file;
	int memory_fd; /* with the File backend, the one that goes with file */
};

/* Gives the VM the configuration in file, with the request's overrides and added devices. */
int restore_configure(struct restore *restore, struct vmm_error *error);

/* The record of the VM's index-th device. */
struct state_reader restore_device_section(const struct restore *restore, uint32_t index);
