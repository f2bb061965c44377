/* What a PVH guest is handed: Xen's public/arch-x86/hvm/start_info.h. */
#pragma once

#include <stdint.h>

struct pvh_start_info {
	uint32_t magic, version, flags, module_count;
	uint64_t modules, command_line, rsdp, memory_map;
	uint32_t memory_map_count, reserved;
};

struct pvh_module {
	uint64_t address, size, command_line, reserved;
};

struct pvh_memory_range {
	uint64_t address, size;
	uint32_t type, reserved;
};
