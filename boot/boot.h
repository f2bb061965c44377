/* Puts a kernel, its initrd, its command line and the firmware's tables into fresh guest memory. */
#pragma once

#include "base/entry.h"
#include "memory/memory.h"

/* Where Linux says what kind of reset it is about to ask for, as a 16-bit word. Left alone by the loader. */
#define BOOT_RESET_FLAG GPA(0x472)

/* A page that is RAM but that the guest is not told of, for a snapshot's mark. Left alone by the loader. */
#define BOOT_MARK_PAGE GPA(0xa0000)

struct boot_request {
	int kernel_fd;
	int initrd_fd; /* -1 for none, or for initrd_data */
	const void *initrd_data;
	size_t initrd_size;
	const char *command_line;
	uint32_t vcpu_count;
};

struct boot_result {
	struct cpu_entry entry;
	bool is_linux;
};

/* error->field names the member of struct vmm_boot that is at fault, where one is. */
int boot_load(struct memory *memory, const struct boot_request *request, struct boot_result *result,
	      struct vmm_error *error);
