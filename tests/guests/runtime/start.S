/* The PVH entry: long mode, the first 4 GiB mapped one to one, then guest_main() in ring 3.
 * A software KVM interprets ring 0, so as little as possible happens there. */
#define KERNEL_CODE 0x08
#define USER_DATA 0x1b
#define USER_CODE 0x23
#define TASK 0x28
#define TASK_SIZE (104 + 8192 + 1)	/* with a bitmap that opens every port */
#define LAPIC_EOI 0xfee000b0

	.section .note.pvh, "a", @note
	.balign 4
	.long 4, 4, 18			/* XEN_ELFNOTE_PHYS32_ENTRY */
	.asciz "Xen"
	.long start

	.text
	.code32
	.globl start
start:	movl %ebx, guest_start_info
	movl $task, %eax
	movw %ax, gdt + TASK + 2
	shrl $16, %eax
	movb %al, gdt + TASK + 4
	lgdt gdt_pointer
	movl $0x20, %eax		/* PAE */
	movl %eax, %cr4
	movl $pml4, %eax
	movl %eax, %cr3
	movl $0xc0000080, %ecx		/* EFER */
	rdmsr
	orl $0x100, %eax		/* long mode */
	wrmsr
	movl $0x80000031, %eax		/* paging */
	movl %eax, %cr0
	ljmp $KERNEL_CODE, $long_mode

	.code64
long_mode:
	movl $kernel_stack, %esp
	movl $TASK, %eax
	ltr %ax
	lidt idt_pointer
	call guest_early
	pushq $USER_DATA
	pushq $user_stack - 8
	pushq $0x3002			/* IOPL 3, interrupts off */
	pushq $USER_CODE
	pushq $guest_enter
	iretq

/* Calls %rsi with the argument %rdi in ring 0. It gets there by dividing by zero, since PVM has no INT. */
	.globl guest_call
guest_call:
	xorl %ecx, %ecx
knock:	divl %ecx
back:	ret

	.globl guest_call_gate
guest_call_gate:
	cmpq $knock, (%rsp)
	je 1f
	ud2
1:	movq $back, (%rsp)
	pushq %rax			/* aligns the stack */
	call *%rsi
	addq $8, %rsp
	iretq

	.globl guest_interrupt_gate
guest_interrupt_gate:
	incq guest_interrupts
	pushq %rax
	movl $LAPIC_EOI, %eax
	movl $0, (%rax)
	movq 8(%rsp), %rax		/* an emulator may let it in between STI and HLT, which would then sleep on */
	cmpb $0xf4, (%rax)
	jne 1f
	incq 8(%rsp)
1:	popq %rax
	iretq

	.data
	.balign 4096
pml4:	.quad guest_pdpt + 7
	.balign 4096
	.globl guest_pdpt
guest_pdpt:
	.quad pd + 7, pd + 0x1007, pd + 0x2007, pd + 0x3007
	.balign 4096
pd:	.set page, 0
	.rept 2048
	.quad page << 21 | 0xe7
	.set page, page + 1
	.endr
gdt:	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cff3000000ffff, 0x00affb000000ffff
	.quad 0x0000890000000000 + TASK_SIZE - 1, 0
gdt_pointer:
	.word . - gdt - 1
	.long gdt
idt_pointer:
	.word 4095
	.quad guest_idt
	.balign 128
task:	.long 0
	.quad kernel_stack
	.org task + 102
	.word 104
	.org task + TASK_SIZE - 1
	.byte 0xff

	.bss
	.balign 16
	.skip 8192
kernel_stack:
	.skip 65536
user_stack:

	.section .note.GNU-stack, "", @progbits
