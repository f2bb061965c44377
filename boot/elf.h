/* Reads an x86-64 ELF executable that nobody vouches for. Where its segments go is the caller's business. */
#pragma once

#include <elf.h>

#include "base/error.h"

#define ELF_MAX_HEADERS 64

struct elf {
	int fd;
	uint64_t file_size;
	Elf64_Ehdr header;
	/* header.e_phnum of them. Every PT_LOAD lies within the file, and its addresses do not wrap. */
	Elf64_Phdr segments[ELF_MAX_HEADERS];
};

struct elf_notes {
	bool is_linux;
	bool has_pvh_entry;
	uint32_t pvh_entry;
};

/* fd stays the caller's. Messages speak of "the file". */
int elf_parse(struct elf *elf, int fd, struct vmm_error *error);

static inline bool elf_is_loaded(const Elf64_Phdr *segment)
{
	return segment->p_type == PT_LOAD && segment->p_memsz;
}

/* Looks in the note segments and, unless they hold a PVH entry, in the note sections. */
int elf_read_notes(const struct elf *elf, struct elf_notes *notes, struct vmm_error *error);
