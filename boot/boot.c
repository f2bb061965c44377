/*
 * There are two ways into a kernel. PVH (Xen's docs/misc/pvh.pandoc) starts in 32-bit mode with a start info in EBX.
 * Linux's 64-bit protocol (Documentation/arch/x86/boot.rst) starts in long mode with the zero page in RSI. Both get the
 * same command line, initrd, memory map and MPTable.
 */
#include "boot/boot.h"

#include <asm/e820.h>
#include <inttypes.h>

#include "base/fd.h"
#include "boot/cmdline.h"
#include "boot/kernel.h"
#include "boot/low_memory.h"
#include "boot/mptable.h"

#define MAP_MAX_ENTRIES 4
#define PVH_MAGIC 0x336ec578
#define LOADER_UNREGISTERED 0xff

#define IDENTITY_GIB 4
#define PAGE_PRESENT_WRITABLE 0x3
#define PAGE_HUGE 0x80

/* Linux's protocol fixes the first two selectors. */
enum { CODE_SELECTOR = 0x10, DATA_SELECTOR = 0x18, TASK_SELECTOR = 0x20 };

struct range {
	uint64_t start;
	uint64_t size;
};

struct pvh_info {
	uint32_t magic;
	uint32_t version;
	uint32_t flags;
	uint32_t module_count;
	uint64_t modules_address;
	uint64_t cmdline_address;
	uint64_t rsdp_address;
	uint64_t map_address;
	uint32_t map_count;
	uint32_t reserved;

	/* What the start info above points at. */
	struct {
		struct range range;
		uint64_t cmdline_address;
		uint64_t reserved;
	} module;
	struct {
		struct range range;
		uint32_t type;
		uint32_t reserved;
	} map[MAP_MAX_ENTRIES];
};

static uint8_t fill_memory_map(const struct memory *memory, struct boot_e820_entry *map)
{
	uint8_t count = 0;

	map[count++] = (struct boot_e820_entry){ 0, LOW_BASE_MEMORY_END, E820_RAM };
	map[count++] = (struct boot_e820_entry){ LOW_MP_TABLE, LOW_KERNEL_MIN - LOW_MP_TABLE, E820_RESERVED };
	map[count++] = (struct boot_e820_entry){ LOW_KERNEL_MIN, memory->regions[0].size - LOW_KERNEL_MIN, E820_RAM };
	if (memory->ram_region_count > 1)
		map[count++] =
			(struct boot_e820_entry){ memory->regions[1].start.value, memory->regions[1].size, E820_RAM };
	return count;
}

/* The initrd follows the kernel. A free page stays on each side of it, since FreeBSD takes the page after the images
 * as scratch. Where there is room it starts on a huge page, which loads faster. */
static int place_initrd(const struct memory *memory, const struct kernel *kernel, struct range *initrd,
			struct vmm_error *error)
{
	uint64_t reach = min_u64(MEMORY_HOLE_START, kernel->setup.initrd_addr_max + UINT64_C(1));
	uint64_t limit = min_u64(memory->regions[0].size, reach);
	uint64_t lowest = align_up(kernel->end, PAGE_BYTES) + PAGE_BYTES;
	uint64_t room = align_up(initrd->size, PAGE_BYTES) + PAGE_BYTES;

	if (initrd->size > reach || !range_fits(lowest, room, reach))
		return error_set(error, EFBIG,
				 "its %" PRIu64 " bytes do not fit between the kernel and %" PRIu64 " MiB",
				 initrd->size, reach / MIB);
	if (!range_fits(lowest, room, limit))
		return error_set(error, ENOMEM,
				 "it does not fit in the guest's memory: with the kernel it needs at least %" PRIu64
				 " MiB and there are %" PRIu64 "; raise mem_size_mib",
				 align_up(lowest + room, MIB) / MIB, memory->ram_size / MIB);
	initrd->start = align_up(lowest, HUGE_PAGE_BYTES);
	if (!range_fits(initrd->start, room, limit))
		initrd->start = lowest;
	return 0;
}

static int load_initrd(struct memory *memory, const struct boot_request *request, const struct kernel *kernel,
		       struct range *initrd, struct vmm_error *error)
{
	int result = 0;

	*initrd = (struct range){ .size = request->initrd_size };
	if (request->initrd_fd >= 0)
		result = fd_size(request->initrd_fd, &initrd->size);
	if (result < 0)
		return error_set(error, -result, "cannot measure the file: %s", error_text(-result));
	if (!initrd->size)
		return 0;
	result = place_initrd(memory, kernel, initrd, error);
	if (result < 0)
		return result;
	if (request->initrd_fd >= 0)
		result = memory_load(memory, GPA(initrd->start), initrd->size, request->initrd_fd, 0);
	else if (!memory_write(memory, GPA(initrd->start), request->initrd_data, initrd->size))
		result = -EFAULT;
	return result < 0 ? error_set(error, -result, "cannot read it: %s", error_text(-result)) : 0;
}

static void write_pvh_info(struct memory *memory, struct range initrd)
{
	struct boot_e820_entry map[MAP_MAX_ENTRIES];
	struct pvh_info info = {
		.magic = PVH_MAGIC,
		.version = 1,
		.module_count = initrd.size ? 1 : 0,
		.modules_address = initrd.size ? LOW_PVH_INFO + offsetof(struct pvh_info, module) : 0,
		.cmdline_address = LOW_CMDLINE,
		.map_address = LOW_PVH_INFO + offsetof(struct pvh_info, map),
		.map_count = fill_memory_map(memory, map),
		.module.range = initrd,
	};

	for (uint32_t i = 0; i < info.map_count; i++) {
		info.map[i].range = (struct range){ map[i].addr, map[i].size };
		info.map[i].type = map[i].type;
	}
	low_memory_write(memory, LOW_PVH_INFO, &info, sizeof(info));
}

static void write_zero_page(struct memory *memory, const struct kernel *kernel, struct range initrd)
{
	struct boot_params params = { .hdr = kernel->setup };

	params.hdr.type_of_loader = LOADER_UNREGISTERED;
	params.hdr.cmd_line_ptr = LOW_CMDLINE;
	params.hdr.ramdisk_image = (uint32_t)initrd.start;
	params.hdr.ramdisk_size = (uint32_t)initrd.size;
	params.hdr.setup_data = 0;
	params.e820_entries = fill_memory_map(memory, params.e820_table);
	low_memory_write(memory, LOW_ZERO_PAGE, &params, sizeof(params));
}

static void write_table_entry(struct memory *memory, uint64_t table, uint64_t index, uint64_t target)
{
	uint64_t entry = target | PAGE_PRESENT_WRITABLE;

	low_memory_write(memory, table + index * sizeof(entry), &entry, sizeof(entry));
}

static void write_identity_map(struct memory *memory)
{
	uint64_t pointers = LOW_PAGE_TABLES + PAGE_BYTES;
	uint64_t directories = pointers + PAGE_BYTES;

	write_table_entry(memory, LOW_PAGE_TABLES, 0, pointers);
	for (uint64_t i = 0; i < IDENTITY_GIB; i++)
		write_table_entry(memory, pointers, i, directories + i * PAGE_BYTES);
	for (uint64_t i = 0; i < IDENTITY_GIB * GIB / HUGE_PAGE_BYTES; i++)
		write_table_entry(memory, directories, i, i * HUGE_PAGE_BYTES | PAGE_HUGE);
}

static struct cpu_entry prepare_entry(struct memory *memory, const struct kernel *kernel, struct range initrd)
{
	const uint64_t gdt[] = {
		[CODE_SELECTOR / 8] =
			kernel->is_pvh ? 0x00cf9b000000ffff : 0x00af9b000000ffff, /* flat, 32 or 64 bits */
		[DATA_SELECTOR / 8] = 0x00cf93000000ffff,
		[TASK_SELECTOR / 8] = 0x00008b0000000067, /* busy, at address 0 */
		0,                                        /* its upper half in long mode */
	};
	struct cpu_entry entry = {
		.long_mode = !kernel->is_pvh,
		.rip = kernel->entry,
		.rsp = LOW_STACK_TOP,
		.gdt_base = LOW_GDT,
		.gdt_limit = sizeof(gdt) - 1,
		.code_selector = CODE_SELECTOR,
		.data_selector = DATA_SELECTOR,
		.task_selector = TASK_SELECTOR,
	};

	low_memory_write(memory, LOW_GDT, gdt, sizeof(gdt));
	if (kernel->is_pvh) {
		write_pvh_info(memory, initrd);
		entry.rbx = LOW_PVH_INFO;
	} else {
		write_zero_page(memory, kernel, initrd);
		write_identity_map(memory);
		entry.rsi = LOW_ZERO_PAGE;
		entry.cr3 = LOW_PAGE_TABLES;
	}
	return entry;
}

int boot_load(struct memory *memory, const struct boot_request *request, struct boot_result *result,
	      struct vmm_error *error)
{
	size_t line_length = strlen(request->command_line);
	struct kernel kernel;
	struct range initrd;
	uint64_t line_limit;
	int status = kernel_load(memory, request->kernel_fd, &kernel, error);

	if (status < 0)
		return error_blame(error, error_prefix(error, status, "cannot load the kernel"), "kernel_image_path");
	line_limit = min_u64(kernel.setup.cmdline_size, CMDLINE_BYTES - 1);
	if (line_length > line_limit)
		return error_field(
			error, "boot_args", E2BIG,
			"the kernel command line is too long: it has %zu bytes and this kernel takes %" PRIu64,
			line_length, line_limit);
	status = load_initrd(memory, request, &kernel, &initrd, error);
	if (status < 0)
		return error_blame(error, error_prefix(error, status, "cannot load the initrd"),
				   request->initrd_fd >= 0 ? "initrd_path" : "initrd_data");
	low_memory_write(memory, LOW_CMDLINE, request->command_line, line_length + 1);
	mptable_write(memory, request->vcpu_count);
	*result = (struct boot_result){ .entry = prepare_entry(memory, &kernel, initrd), .is_linux = kernel.is_linux };
	return 0;
}
