/* The state in which a loaded kernel wants its first instruction run, as plain data. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct cpu_entry {
	bool long_mode; /* else flat 32-bit protected mode without paging, as PVH asks */
	uint64_t rip;
	uint64_t rsp;
	uint64_t rbx;
	uint64_t rsi;
	uint64_t cr3;
	uint64_t gdt_base;
	uint16_t gdt_limit;
	uint16_t code_selector;
	uint16_t data_selector;
	uint16_t task_selector;
};
