/* Tells the kinds of kernel file apart and copies one into the RAM between 1 MiB and the hole. */
#pragma once

#include <asm/bootparam.h>

#include "memory/memory.h"

struct kernel {
	bool is_pvh; /* else it is entered by Linux's 64-bit boot protocol */
	bool is_linux;
	uint64_t entry;
	uint64_t end; /* of the memory that it needs before it has read the memory map */
	/* A bzImage's own, or what one would say of an ELF kernel. Its limits hold for PVH too. */
	struct setup_header setup;
};

int kernel_load(struct memory *memory, int fd, struct kernel *kernel, struct vmm_error *error);
