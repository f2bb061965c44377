/* Small ELF executables and bzImages, made in memory so that a test can spoil any part. */
#pragma once

#include <asm/bootparam.h>
#include <elf.h>
#include <stddef.h>
#include <stdint.h>

#define ELF_FILE_ADDRESS 0x1000000
#define ELF_FILE_BSS 0x3000
#define ELF_FILE_PVH_ENTRY (ELF_FILE_ADDRESS + 8)

enum { ELF_FILE_CODE, ELF_FILE_DATA, ELF_FILE_NOTES };

struct elf_file {
	Elf64_Ehdr header;
	Elf64_Phdr segments[3];
	Elf64_Shdr note_section;
	struct {
		Elf64_Nhdr linux_header;
		char linux_name[8];
		Elf64_Nhdr pvh_header;
		char pvh_name[4];
		uint32_t pvh_entry;
	} notes;
	char code[16]; /* at ELF_FILE_ADDRESS, which is the entry */
	char data[16]; /* on the next page, followed by zeros up to ELF_FILE_BSS bytes */
};

/* A Linux kernel with a PVH note, which is also a valid function guest. */
struct elf_file elf_file_make(void);

struct bzimage {
	struct boot_params setup;
	char payload[1024];
};

/* Its payload goes to 16 MiB, and needs 8 MiB to unpack. */
struct bzimage bzimage_make(void);

/* Returns a descriptor of a file in memory with these contents. */
int memory_file(const void *contents, size_t size);
