#include "tests/unit/support/elf_file.h"

#include <sys/mman.h>

#include "base/fd.h"

static Elf64_Phdr loaded(uint32_t flags, uint64_t offset, uint64_t address, uint64_t size)
{
	return (Elf64_Phdr){ PT_LOAD, flags, offset, address, address, 16, size, PAGE_BYTES };
}

struct elf_file elf_file_make(void)
{
	struct elf_file file = {
		.header.e_ident = { ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT },
		.header.e_type = ET_EXEC,
		.header.e_machine = EM_X86_64,
		.header.e_entry = ELF_FILE_ADDRESS,
		.header.e_phoff = offsetof(struct elf_file, segments),
		.header.e_phentsize = sizeof(Elf64_Phdr),
		.header.e_phnum = ARRAY_SIZE(file.segments),
		.header.e_shoff = offsetof(struct elf_file, note_section),
		.header.e_shentsize = sizeof(Elf64_Shdr),
		.header.e_shnum = 1,
		.note_section.sh_type = SHT_NOTE,
		.note_section.sh_offset = offsetof(struct elf_file, notes),
		.note_section.sh_size = sizeof(file.notes),
		.notes = { { sizeof("Linux"), 0, 0x100 },
			   "Linux",
			   { sizeof("Xen"), 4, 18 },
			   "Xen",
			   ELF_FILE_PVH_ENTRY },
		.code = "the code",
		.data = "the data",
	};

	file.segments[ELF_FILE_CODE] = loaded(PF_R | PF_X, offsetof(struct elf_file, code), ELF_FILE_ADDRESS, 16);
	file.segments[ELF_FILE_DATA] =
		loaded(PF_R | PF_W, offsetof(struct elf_file, data), ELF_FILE_ADDRESS + PAGE_BYTES, ELF_FILE_BSS);
	file.segments[ELF_FILE_NOTES] = (Elf64_Phdr){ .p_type = PT_NOTE,
						      .p_offset = offsetof(struct elf_file, notes),
						      .p_filesz = sizeof(file.notes) };
	return file;
}

struct bzimage bzimage_make(void)
{
	struct bzimage image = { .payload = "the payload" };

	image.setup.hdr = (struct setup_header){
		.setup_sects = sizeof(image.setup) / 512 - 1,
		.syssize = sizeof(image.payload) / 16,
		.boot_flag = 0xaa55,
		.jump = 0x6aeb,
		.header = 0x53726448,
		.version = 0x20f,
		.initrd_addr_max = 0x7fffffff,
		.xloadflags = XLF_KERNEL_64,
		.cmdline_size = 255,
		.pref_address = 16 * MIB,
		.init_size = 8 * MIB,
	};
	return image;
}

int memory_file(const void *contents, size_t size)
{
	int fd = memfd_create("file", MFD_CLOEXEC);

	if (fd < 0 || fd_write_all(fd, contents, size) < 0)
		abort();
	return fd;
}
