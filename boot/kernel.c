#include "boot/kernel.h"

#include <inttypes.h>

#include "base/fd.h"
#include "boot/cmdline.h"
#include "boot/elf.h"
#include "boot/low_memory.h"

/* From Linux's Documentation/arch/x86/boot.rst. */
#define SETUP_BOOT_FLAG 0xaa55
#define SETUP_MAGIC 0x53726448 /* "HdrS" */
#define SETUP_VERSION 0x020c   /* the first that tells whether there is a 64-bit entry */
#define SETUP_JUMP_END 0x202
#define SECTOR_BYTES 512
#define ENTRY_64_OFFSET 0x200

/* Makes [start, start + size) the kernel's. */
static int claim(struct memory *memory, uint64_t start, uint64_t size, struct kernel *kernel, struct vmm_error *error)
{
	if (start < LOW_KERNEL_MIN || !range_fits(start, size, MEMORY_HOLE_START))
		return error_set(error, ENOEXEC,
				 "it asks for %" PRIu64 " bytes at %#" PRIx64 ", but must lie between 1 MiB and 3 GiB",
				 size, start);
	if (start + size > memory->regions[0].size)
		return error_set(error, ENOMEM,
				 "it does not fit in the guest's memory: it needs at least %" PRIu64
				 " MiB and there are %" PRIu64 "; raise mem_size_mib",
				 align_up(start + size, MIB) / MIB, memory->ram_size / MIB);
	kernel->end = max_u64(kernel->end, start + size);
	memory_expect_use(memory, GPA(start), size);
	return 0;
}

static int copy_in(struct memory *memory, uint64_t start, uint64_t size, int fd, uint64_t offset,
		   struct vmm_error *error)
{
	int result = size ? memory_load(memory, GPA(start), size, fd, offset) : 0;

	if (result == -ENODATA)
		return error_set(error, ENOEXEC, "the file is truncated");
	return result < 0 ? error_set(error, -result, "cannot read the file: %s", error_text(-result)) : 0;
}

/* Linux gives its entry as a physical address, and most linkers as a virtual one. */
static int find_entry(const struct elf *elf, struct kernel *kernel, struct vmm_error *error)
{
	const Elf64_Phdr *virtual = NULL;

	for (uint32_t i = 0; i < elf->header.e_phnum; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];

		if (!elf_is_loaded(segment))
			continue;
		if (kernel->entry - segment->p_paddr < segment->p_filesz)
			return 0;
		if (kernel->entry - segment->p_vaddr < segment->p_filesz)
			virtual = segment;
	}
	if (!virtual || kernel->is_pvh)
		return error_set(error, ENOEXEC, "its entry point %#" PRIx64 " is in none of its segments",
				 kernel->entry);
	kernel->entry += virtual->p_paddr - virtual->p_vaddr;
	return 0;
}

/* All at once, so that a guest with too little memory is told all that it needs. */
static int claim_segments(struct memory *memory, const struct elf *elf, struct kernel *kernel, struct vmm_error *error)
{
	uint64_t start = UINT64_MAX;
	uint64_t end = 0;

	for (uint32_t i = 0; i < elf->header.e_phnum; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];

		if (elf_is_loaded(segment)) {
			start = min_u64(start, segment->p_paddr);
			end = max_u64(end, segment->p_paddr + segment->p_memsz);
		}
	}
	return claim(memory, start, end - start, kernel, error);
}

static int load_elf(struct memory *memory, int fd, struct kernel *kernel, struct vmm_error *error)
{
	struct elf_notes notes;
	struct elf elf;
	int result = elf_parse(&elf, fd, error);

	if (!result)
		result = elf_read_notes(&elf, &notes, error);
	if (result)
		return result;
	kernel->is_linux = notes.is_linux;
	kernel->is_pvh = notes.has_pvh_entry;
	kernel->entry = notes.has_pvh_entry ? notes.pvh_entry : elf.header.e_entry;
	kernel->setup = (struct setup_header){
		.boot_flag = SETUP_BOOT_FLAG,
		.header = SETUP_MAGIC,
		.version = SETUP_VERSION,
		.loadflags = LOADED_HIGH,
		.initrd_addr_max = UINT32_MAX,
		.kernel_alignment = 16 * MIB,
		.cmdline_size = CMDLINE_BYTES - 1,
	};
	result = claim_segments(memory, &elf, kernel, error);
	if (!result)
		result = find_entry(&elf, kernel, error);
	for (uint32_t i = 0; i < elf.header.e_phnum && !result; i++) {
		const Elf64_Phdr *segment = &elf.segments[i];

		if (elf_is_loaded(segment))
			result = copy_in(memory, segment->p_paddr, segment->p_filesz, fd, segment->p_offset, error);
	}
	return result;
}

static int load_bzimage(struct memory *memory, int fd, uint64_t file_size, const struct setup_header *setup,
			struct kernel *kernel, struct vmm_error *error)
{
	/* The header ends where the jump at its start lands. */
	size_t setup_size = SETUP_JUMP_END + (setup->jump >> 8) - offsetof(struct boot_params, hdr);
	uint64_t offset = ((setup->setup_sects ? setup->setup_sects : 4) + UINT64_C(1)) * SECTOR_BYTES;
	uint64_t size = file_size - offset;
	int result;

	memcpy(&kernel->setup, setup, min_u64(setup_size, sizeof(*setup)));
	setup = &kernel->setup;
	if (setup->version < SETUP_VERSION || !(setup->xloadflags & XLF_KERNEL_64))
		return error_set(error, ENOEXEC,
				 "the bzImage has no 64-bit entry; use an x86-64 Linux of 3.8 or later");
	/* syssize is rounded up to 16 bytes. */
	if (file_size <= offset + ENTRY_64_OFFSET || align_up(size, 16) / 16 < setup->syssize)
		return error_set(error, ENOEXEC, "the file is truncated: it is shorter than its bzImage header says");
	kernel->is_linux = true;
	kernel->entry = setup->pref_address + ENTRY_64_OFFSET;
	result = claim(memory, setup->pref_address, max_u64(size, setup->init_size), kernel, error);
	return result ? result : copy_in(memory, setup->pref_address, size, fd, offset, error);
}

int kernel_load(struct memory *memory, int fd, struct kernel *kernel, struct vmm_error *error)
{
	struct boot_params start = { 0 }; /* a bzImage begins as the zero page does */
	uint64_t size;
	int result = fd_size(fd, &size);

	if (!result)
		result = fd_read_at(fd, &start, min_u64(size, sizeof(start)), 0);
	if (result < 0)
		return error_set(error, -result, "cannot read the file: %s", error_text(-result));
	*kernel = (struct kernel){ 0 };
	if (!memcmp(&start, ELFMAG, SELFMAG))
		return load_elf(memory, fd, kernel, error);
	if (start.hdr.boot_flag == SETUP_BOOT_FLAG && start.hdr.header == SETUP_MAGIC)
		return load_bzimage(memory, fd, size, &start.hdr, kernel, error);
	if (!size)
		return error_set(error, ENOEXEC, "the file is empty");
	return error_set(error, ENOEXEC,
			 "the file is neither an ELF kernel nor a bzImage; if it is compressed, unpack it");
}
