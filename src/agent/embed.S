/* The agent as the guest's initrd: a "newc" cpio archive that holds /init and the console that the kernel opens for it. */

.macro hex value
	.irp shift, 28, 24, 20, 16, 12, 8, 4, 0
	.byte 48 + ((\value) >> \shift & 15) + (((\value) >> \shift & 15) + 6) / 16 * 39
	.endr
.endm

.macro entry name, mode, size = 0, major = 0, minor = 0
	.ascii "070701"
	/* inode, mode, owner, group, links, time, size, its device, the device that it is, the name's size, checksum */
	.irp field, 0, \mode, 0, 0, 1, 0, \size, 0, 0, \major, \minor, (2f-1f), 0
	hex \field
	.endr
1:	.asciz "\name"
2:	.balign 4, 0
.endm

	.section .rodata.agent_initrd, "a"
	.globl agent_initrd, agent_initrd_end
	.hidden agent_initrd, agent_initrd_end
	.balign 4
agent_initrd:
#ifdef AGENT
	entry "dev", 040755
	entry "dev/console", 020600, 0, 5, 1
	entry "init", 0100755, (.Lend-.Lstart)
.Lstart:
	.incbin AGENT
.Lend:
	.balign 4, 0
	entry "TRAILER!!!", 0
#endif
agent_initrd_end:

	.section .note.GNU-stack, "", @progbits
