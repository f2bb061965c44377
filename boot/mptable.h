/* Describes the processors and interrupt lines as Intel's MultiProcessor Specification 1.4 asks. */
#pragma once

#include "memory/memory.h"

/* vcpu_count is 1 to VMM_MAX_VCPUS. A vCPU's index is its APIC id. */
void mptable_write(struct memory *memory, uint32_t vcpu_count);
