/* Interrupts and privileged instructions. The gates are in start.S. */
#include "runtime/guest.h"

enum { DIVIDE_ERROR = 0, GUEST_VECTOR = 0x40, KERNEL_CODE = 0x08, INTERRUPT_GATE = 0x8e00 };
enum { PIC_MASTER_MASK = 0x21, PIC_SLAVE_MASK = 0xa1 };

#define LAPIC_SPURIOUS ((volatile uint32_t *)0xfee000f0)
#define IOAPIC_SELECT ((volatile uint32_t *)0xfec00000)
#define IOAPIC_WINDOW ((volatile uint32_t *)0xfec00010)

struct gate {
	uint16_t low, selector, type, middle;
	uint64_t high;
};

struct gate guest_idt[256];
volatile uint64_t guest_interrupts;

uint64_t guest_call(uint64_t argument, uint64_t (*function)(uint64_t));
void guest_call_gate(void);
void guest_interrupt_gate(void);

static void set_gate(unsigned vector, void (*handler)(void))
{
	uintptr_t address = (uintptr_t)handler;

	guest_idt[vector] =
		(struct gate){ (uint16_t)address, KERNEL_CODE, INTERRUPT_GATE, (uint16_t)(address >> 16), 0 };
}

uint64_t in_ring0(uint64_t (*function)(uint64_t), uint64_t argument)
{
	set_gate(DIVIDE_ERROR, guest_call_gate);
	return guest_call(argument, function);
}

void interrupt_enable(unsigned line)
{
	set_gate(GUEST_VECTOR, guest_interrupt_gate);
	out8(PIC_MASTER_MASK, 0xff);
	out8(PIC_SLAVE_MASK, 0xff);
	*LAPIC_SPURIOUS = 0x1ff;
	*IOAPIC_SELECT = 0x10 + 2 * line;
	*IOAPIC_WINDOW = GUEST_VECTOR;
}

static uint64_t admit_interrupts(uint64_t wait)
{
	if (wait)
		__asm__ volatile("sti; hlt; cli" : : : "memory");
	else /* The port access is an exit, on whose return KVM delivers what is pending. */
		__asm__ volatile("sti; nop; inb %0, %%al; cli" : : "N"(PIC_MASTER_MASK) : "rax", "memory");
	return 0;
}

void interrupt_wait(void)
{
	in_ring0(admit_interrupts, true);
}

void interrupt_poll(void)
{
	in_ring0(admit_interrupts, false);
}
