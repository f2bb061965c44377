/*
 * The boot sector of the machine on Bochs. The kernel, its initrd and its arguments are in memory already, so this only
 * describes them and enters the kernel as the PVH boot protocol asks. emulated-host-bochs.sh defines the capitals.
 */
	.globl _start
	.code16
_start:	cli
	xor %ax, %ax
	mov %ax, %ds
	mov $2, %al		/* opens the A20 gate */
	out %al, $0x92
	lgdtl gdt_pointer
	mov $1, %eax
	mov %eax, %cr0
	ljmpl $0x08, $1f

	.code32
1:	mov $0x10, %eax
	mov %eax, %ds
	mov %eax, %es
	mov %eax, %ss
	mov $start_info, %ebx
	mov $ENTRY, %eax
	jmp *%eax

	.balign 8
gdt:	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
start_info:
	.long 0x336ec578, 1, 0, 1	/* magic, version, flags, number of modules */
	.long initrd, 0, ARGUMENTS, 0, 0, 0, memory_map, 0
	.long 2, 0
initrd:	.quad INITRD, INITRD_SIZE, 0, 0
memory_map:				/* the last MiB holds the BIOS's ACPI tables */
	.quad 0, 0x9f000, 1
	.quad 0x100000, (MEMORY_MIB - 2) << 20, 1
gdt_pointer:
	.word 3 * 8 - 1
	.long gdt

	.org 510
	.word 0xaa55
