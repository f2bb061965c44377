/* The first MiB of guest memory, which is the loader's. A PVH boot writes to four of its pages. */
#pragma once

#include <string.h>

#include "memory/memory.h"

#define LOW_BASE_MEMORY_KIB 0x413 /* a word of the BIOS data area */
#define LOW_GDT 0x6000
#define LOW_PVH_INFO 0x6040
#define LOW_CMDLINE 0x6800
#define LOW_ZERO_PAGE 0x7000
#define LOW_STACK_TOP 0x9000
#define LOW_PAGE_TABLES 0x9000
#define LOW_MP_POINTER 0x9fc00
#define LOW_BASE_MEMORY_END 0xa0000
#define LOW_MP_TABLE 0xf0000
#define LOW_KERNEL_MIN 0x100000

/* Once a kernel has been loaded above it, the first MiB is known to be RAM. */
static inline void low_memory_write(struct memory *memory, uint64_t address, const void *data, size_t length)
{
	memcpy(memory_translate(memory, GPA(address), length, MEMORY_WRITE), data, length);
}
