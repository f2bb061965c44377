/* A function's address space: its memory, the page tables that confine it, and the way back to how it began. */
#pragma once

#include "boot/elf.h"
#include "memory/memory.h"

struct area {
	uint64_t start; /* of a page, as is end */
	uint64_t end;
	uint32_t flags;    /* PF_W and PF_X; 0 is read-only */
	uint8_t *pristine; /* what a writable segment's first pristine_size bytes held; the rest were zero */
	uint64_t pristine_size;
};

/* What we add above the ELF file's segments, in this order. The function cannot reach the first. */
enum space_area { AREA_SYSTEM, AREA_STACK, AREA_INPUT, AREA_OUTPUT, AREA_STUB, AREA_MAILBOX, AREA_FIRST_SEGMENT };

struct space {
	struct memory memory;
	struct area *areas;
	uint32_t area_count;
	uint64_t entry;
	uint64_t page_tables;
};

/* The options' sizes must not be 0. After a failure too, call space_destroy. */
int space_create(struct space *space, int fd, const struct vmm_function_options *options, struct vmm_error *error);

/* Accepts a zeroed struct. */
void space_destroy(struct space *space);

/* Virtual addresses are also physical ones. */
static inline void *space_host(const struct space *space, enum space_area area)
{
	return space->memory.ram + space->areas[area].start;
}

/* Restores the function's writable pages that are marked in memory.dirty, and returns their number. */
uint64_t space_restore(struct space *space);
