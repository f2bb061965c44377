/*
 * The address space is mapped one to one, with 4 KiB pages that never change:
 *
 *	the ELF file's segments | system page | stack | input | output | stub, mailbox | page tables
 *
 * Each bar is an unmapped page, and the page tables are not mapped at all. Gaps cost nothing, since memory is allocated
 * as it is touched.
 */
#include "function/space.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#define IMAGE_END GIB
#define MAX_AREA_BYTES (256 * MIB)

#define PAGE_PRESENT BIT(0)
#define PAGE_WRITABLE BIT(1)
#define PAGE_USER BIT(2)
#define PAGE_USED (BIT(5) | BIT(6)) /* accessed and dirty, so that the processor need not write them */
#define PAGE_NO_EXECUTE BIT(63)

/* The tables of each level lie side by side, so an address's entry is found by a shift. These are their first pages. */
enum { TABLE_ROOT, TABLE_POINTERS, TABLE_DIRECTORIES, TABLE_LEAVES = TABLE_DIRECTORIES + 2 };
_Static_assert(IMAGE_END + 3 * MAX_AREA_BYTES + MIB <= (TABLE_LEAVES - TABLE_DIRECTORIES) * GIB, "too few directories");

static int check_size(size_t size, const char *field, struct vmm_error *error)
{
	if (size > MAX_AREA_BYTES)
		return error_field(error, field, EINVAL, "%s is %zu bytes, and the limit is %" PRIu64 " MiB", field,
				   size, MAX_AREA_BYTES / MIB);
	return 0;
}

static int check_static(const struct elf *elf, struct vmm_error *error)
{
	bool dynamic = elf->header.e_type != ET_EXEC;

	for (uint32_t i = 0; i < elf->header.e_phnum; i++) {
		dynamic |= elf->segments[i].p_type == PT_INTERP || elf->segments[i].p_type == PT_DYNAMIC;
		if (elf->segments[i].p_type == PT_TLS)
			return error_set(error, ENOEXEC,
					 "it has thread-local variables; remove them, and link it with -nostdlib");
	}
	return dynamic ? error_set(error, ENOEXEC, "it is linked dynamically; link it with -static -no-pie -nostdlib")
		       : 0;
}

/* Returns the end of the last. */
static int64_t plan_segments(struct space *space, const struct elf *elf, struct vmm_error *error)
{
	bool can_enter = false;
	uint64_t end = PAGE_BYTES;

	space->entry = elf->header.e_entry;
	for (uint32_t i = 0; i < elf->header.e_phnum; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];
		struct area *area = &space->areas[space->area_count];

		if (!elf_is_loaded(segment))
			continue;
		if (segment->p_vaddr < PAGE_BYTES || !range_fits(segment->p_vaddr, segment->p_memsz, IMAGE_END))
			return error_set(error, ENOEXEC, "ELF segment %u does not lie between 4 KiB and 1 GiB", i);
		if (segment->p_vaddr < end)
			return error_set(error, ENOEXEC,
					 "ELF segment %u does not start on a page above those before it, so it cannot "
					 "have permissions of its own",
					 i);
		area->start = align_down(segment->p_vaddr, PAGE_BYTES);
		area->end = end = align_up(segment->p_vaddr + segment->p_memsz, PAGE_BYTES);
		area->flags = segment->p_flags & (PF_W | PF_X);
		space->area_count++;
		can_enter |= (area->flags & PF_X) && space->entry - segment->p_vaddr < segment->p_filesz;
	}
	if (!can_enter)
		return error_set(error, ENOEXEC,
				 "its entry point %#" PRIx64 " is not in its code; link it with -e vmm_guest_main",
				 space->entry);
	return (int64_t)end;
}

/* Returns the size of the whole memory. */
static uint64_t plan_own_areas(struct space *space, uint64_t end, const struct vmm_function_options *options)
{
	const struct {
		uint64_t gap;
		uint64_t size;
		uint32_t flags;
	} plan[AREA_FIRST_SEGMENT] = {
		[AREA_SYSTEM] = { PAGE_BYTES, PAGE_BYTES, PF_W | PF_X },
		[AREA_STACK] = { PAGE_BYTES, options->stack_size, PF_W },
		[AREA_INPUT] = { PAGE_BYTES, options->max_input_size, 0 },
		[AREA_OUTPUT] = { PAGE_BYTES, options->max_output_size, PF_W },
		[AREA_STUB] = { PAGE_BYTES, PAGE_BYTES, PF_X },
		[AREA_MAILBOX] = { 0, PAGE_BYTES, PF_W },
	};

	for (size_t i = 0; i < ARRAY_SIZE(plan); i++) {
		uint64_t start = end + plan[i].gap;

		end = start + align_up(plan[i].size, PAGE_BYTES);
		space->areas[i] = (struct area){ .start = start, .end = end, .flags = plan[i].flags };
	}
	space->page_tables = end + PAGE_BYTES;
	return space->page_tables + (TABLE_LEAVES + align_up(end, HUGE_PAGE_BYTES) / HUGE_PAGE_BYTES) * PAGE_BYTES;
}

static uint64_t *table(const struct space *space, uint64_t first_page)
{
	return (uint64_t *)(void *)(space->memory.ram + space->page_tables + first_page * PAGE_BYTES);
}

static uint64_t link_to(const struct space *space, uint64_t page)
{
	return (space->page_tables + page * PAGE_BYTES) | PAGE_PRESENT | PAGE_WRITABLE | PAGE_USER | PAGE_USED;
}

static void map_area(struct space *space, const struct area *area)
{
	uint64_t bits = PAGE_PRESENT | PAGE_USED | (area->flags & PF_W ? PAGE_WRITABLE : 0) |
			(area->flags & PF_X ? 0 : PAGE_NO_EXECUTE) |
			(area == &space->areas[AREA_SYSTEM] ? 0 : PAGE_USER);

	table(space, TABLE_ROOT)[0] = link_to(space, TABLE_POINTERS);
	for (uint64_t at = area->start; at < area->end; at += PAGE_BYTES) {
		table(space, TABLE_POINTERS)[at / GIB] = link_to(space, TABLE_DIRECTORIES + at / GIB);
		table(space, TABLE_DIRECTORIES)[at / HUGE_PAGE_BYTES] =
			link_to(space, TABLE_LEAVES + at / HUGE_PAGE_BYTES);
		table(space, TABLE_LEAVES)[at / PAGE_BYTES] = at | bits;
	}
}

static int load_segment(struct space *space, struct area *area, int fd, const Elf64_Phdr *segment,
			struct vmm_error *error)
{
	int result = memory_load(&space->memory, GPA(segment->p_vaddr), segment->p_filesz, fd, segment->p_offset);

	if (result < 0)
		return error_set(error, EIO, "cannot read the file: %s", error_text(-result));
	if (!(area->flags & PF_W))
		return 0;
	area->pristine_size = segment->p_vaddr + segment->p_filesz - area->start;
	area->pristine = malloc(area->pristine_size);
	if (!area->pristine)
		return error_no_memory(error);
	memcpy(area->pristine, space->memory.ram + area->start, area->pristine_size);
	return 0;
}

static int load(struct space *space, const struct elf *elf, struct vmm_error *error)
{
	struct area *area = &space->areas[AREA_FIRST_SEGMENT];
	int result = 0;

	for (uint32_t i = 0; i < elf->header.e_phnum && !result; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];

		if (elf_is_loaded(segment) && segment->p_filesz)
			result = load_segment(space, area, elf->fd, segment, error);
		area += elf_is_loaded(segment);
	}
	for (uint32_t i = 0; i < space->area_count; i++)
		map_area(space, &space->areas[i]);
	return result;
}

int space_create(struct space *space, int fd, const struct vmm_function_options *options, struct vmm_error *error)
{
	struct elf elf;
	int64_t end;
	int result = check_size(options->max_input_size, "max_input_size", error);

	if (!result)
		result = check_size(options->max_output_size, "max_output_size", error);
	if (!result)
		result = check_size(options->stack_size, "stack_size", error);
	if (!result)
		result = error_blame(error, elf_parse(&elf, fd, error), "path");
	if (!result)
		result = error_blame(error, check_static(&elf, error), "path");
	if (result)
		return result;
	space->areas = calloc(AREA_FIRST_SEGMENT + elf.header.e_phnum, sizeof(*space->areas));
	if (!space->areas)
		return error_no_memory(error);
	space->area_count = AREA_FIRST_SEGMENT;
	end = plan_segments(space, &elf, error);
	if (end < 0)
		return error_blame(error, (int)end, "path");
	result = memory_create(&space->memory, plan_own_areas(space, (uint64_t)end, options), VMM_HUGE_PAGES_NONE,
			       error);
	if (result < 0)
		return result;
	/* Or a host that gives huge pages unasked would spend 2 MiB on the smallest function. */
	madvise(space->memory.ram, space->memory.ram_size, MADV_NOHUGEPAGE);
	return load(space, &elf, error);
}

void space_destroy(struct space *space)
{
	for (uint32_t i = 0; i < space->area_count; i++)
		free(space->areas[i].pristine);
	free(space->areas);
	memory_destroy(&space->memory);
}

static void restore_page(struct space *space, const struct area *area, uint64_t address)
{
	uint64_t offset = address - area->start;
	uint64_t kept = offset < area->pristine_size ? min_u64(area->pristine_size - offset, PAGE_BYTES) : 0;

	if (kept)
		memcpy(space->memory.ram + address, area->pristine + offset, kept);
	memset(space->memory.ram + address + kept, 0, PAGE_BYTES - kept);
}

static uint64_t restore_area(struct space *space, const struct area *area)
{
	uint64_t count = 0;

	for (uint64_t page = area->start / PAGE_BYTES; page < area->end / PAGE_BYTES; page++) {
		uint64_t from_here = space->memory.dirty[page / 64] >> page % 64;

		if (from_here & 1) {
			restore_page(space, area, page * PAGE_BYTES);
			count++;
		} else if (!from_here) {
			page |= 63;
		}
	}
	return count;
}

uint64_t space_restore(struct space *space)
{
	uint64_t count = 0;

	for (uint32_t i = 0; i < space->area_count; i++) {
		if (i != AREA_SYSTEM && (space->areas[i].flags & PF_W))
			count += restore_area(space, &space->areas[i]);
	}
	return count;
}
