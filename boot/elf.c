#include "boot/elf.h"

#include <string.h>

#include "base/fd.h"

#define XEN_ELFNOTE_PHYS32_ENTRY 18
#define MAX_NOTES 1024 /* in the whole file; Linux has about twenty */

static int read_part(const struct elf *elf, void *buffer, size_t length, uint64_t offset, const char *what,
		     struct vmm_error *error)
{
	int result =
		range_fits(offset, length, elf->file_size) ? fd_read_at(elf->fd, buffer, length, offset) : -ENODATA;

	if (result == -ENODATA)
		return error_set(error, ENOEXEC, "the file is truncated: it ends before its %s", what);
	if (result < 0)
		return error_set(error, -result, "cannot read the file: %s", error_text(-result));
	return 0;
}

static int check_header(const Elf64_Ehdr *header, struct vmm_error *error)
{
	if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
		return error_set(error, ENOEXEC, "the file is not in the ELF format");
	if (header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_ident[EI_DATA] != ELFDATA2LSB ||
	    header->e_machine != EM_X86_64)
		return error_set(error, ENOEXEC, "the ELF file is not built for x86-64");
	if (header->e_type != ET_EXEC && header->e_type != ET_DYN)
		return error_set(error, ENOEXEC, "the ELF file is not an executable");
	if (header->e_phentsize != sizeof(Elf64_Phdr) || header->e_phnum > ELF_MAX_HEADERS)
		return error_set(error, ENOEXEC,
				 "the ELF file has %u program headers of %u bytes; at most %d of %zu fit",
				 header->e_phnum, header->e_phentsize, ELF_MAX_HEADERS, sizeof(Elf64_Phdr));
	return 0;
}

static int check_segments(const struct elf *elf, struct vmm_error *error)
{
	bool any = false;

	for (uint32_t i = 0; i < elf->header.e_phnum; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];

		if (!elf_is_loaded(segment))
			continue;
		if (segment->p_filesz && !range_fits(segment->p_offset, segment->p_filesz, elf->file_size))
			return error_set(error, ENOEXEC, "the file is truncated: it ends before ELF segment %u does",
					 i);
		if (segment->p_filesz > segment->p_memsz ||
		    !range_fits(segment->p_paddr, segment->p_memsz, UINT64_MAX) ||
		    !range_fits(segment->p_vaddr, segment->p_memsz, UINT64_MAX))
			return error_set(error, ENOEXEC, "ELF segment %u has an impossible size", i);
		any = true;
	}
	return any ? 0 : error_set(error, ENOEXEC, "the ELF file has no segment to load");
}

int elf_parse(struct elf *elf, int fd, struct vmm_error *error)
{
	int result = fd_size(fd, &elf->file_size);

	if (result < 0)
		return error_set(error, -result, "cannot measure the file: %s", error_text(-result));
	elf->fd = fd;
	result = read_part(elf, &elf->header, sizeof(elf->header), 0, "ELF header", error);
	if (!result)
		result = check_header(&elf->header, error);
	if (!result)
		result = read_part(elf, elf->segments, elf->header.e_phnum * sizeof(Elf64_Phdr), elf->header.e_phoff,
				   "ELF program headers", error);
	return result ? result : check_segments(elf, error);
}

struct note_search {
	const struct elf *elf;
	struct elf_notes *notes;
	uint32_t seen;
};

/* Enough of a note's start for those that we know: "Linux", and "Xen" with an address of 32 or 64 bits. */
struct note {
	Elf64_Nhdr header;
	char body[8];
};

static void take_note(const struct note *note, struct elf_notes *notes)
{
	if (note->header.n_namesz == sizeof("Linux") && !memcmp(note->body, "Linux", sizeof("Linux")))
		notes->is_linux = true;
	if (note->header.n_namesz == sizeof("Xen") && !memcmp(note->body, "Xen", sizeof("Xen")) &&
	    note->header.n_type == XEN_ELFNOTE_PHYS32_ENTRY && note->header.n_descsz >= sizeof(notes->pvh_entry)) {
		memcpy(&notes->pvh_entry, note->body + sizeof("Xen"), sizeof(notes->pvh_entry));
		notes->has_pvh_entry = true;
	}
}

static int search_area(struct note_search *search, uint64_t offset, uint64_t size, uint64_t alignment,
		       struct vmm_error *error)
{
	alignment = alignment == 8 ? 8 : 4;
	for (uint64_t at = 0; range_fits(at, sizeof(struct note), size);) {
		struct note note;
		int result;

		if (++search->seen > MAX_NOTES)
			return error_set(error, ENOEXEC, "the ELF file has more than %d notes", MAX_NOTES);
		result = read_part(search->elf, &note, sizeof(note), offset + at, "ELF notes", error);
		if (result < 0)
			return result;
		take_note(&note, search->notes);
		at = align_up(at + sizeof(note.header) + note.header.n_namesz, alignment);
		at = align_up(at + note.header.n_descsz, alignment);
	}
	return 0;
}

static int search_sections(struct note_search *search, struct vmm_error *error)
{
	const Elf64_Ehdr *header = &search->elf->header;
	int result = 0;

	if (header->e_shentsize != sizeof(Elf64_Shdr))
		return 0;
	for (uint32_t i = 0; i < header->e_shnum && !result; i++) {
		Elf64_Shdr section;

		result = read_part(search->elf, &section, sizeof(section), header->e_shoff + i * sizeof(section),
				   "ELF section headers", error);
		if (!result && section.sh_type == SHT_NOTE)
			result = search_area(search, section.sh_offset, section.sh_size, section.sh_addralign, error);
	}
	return result;
}

int elf_read_notes(const struct elf *elf, struct elf_notes *notes, struct vmm_error *error)
{
	struct note_search search = { .elf = elf, .notes = notes };
	int result = 0;

	*notes = (struct elf_notes){ 0 };
	for (uint32_t i = 0; i < elf->header.e_phnum && !result; i++) {
		const Elf64_Phdr *segment = &elf->segments[i];

		if (segment->p_type == PT_NOTE)
			result = search_area(&search, segment->p_offset, segment->p_filesz, segment->p_align, error);
	}
	/* FreeBSD's note is in no segment. */
	return result || notes->has_pvh_entry ? result : search_sections(&search, error);
}
