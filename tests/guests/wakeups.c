/* What wakes a vCPU, and is easily lost. The option test= chooses:
 *
 *	kick	It sends itself a paravirtual spinlock's kick, waits for a byte of input, and halts with interrupts off.
 *		With async=1 it first asks for asynchronous page faults, as Linux does.
 *	timer	It starts the PIT, and after a byte of input waits for its ticks.
 */
#include "runtime/guest.h"

enum { APIC_COMMAND = 0x300, TO_SELF = 0x40000, KICK = 0x300, VECTOR = 0x40 };
enum { PIT_LINE = 0, PIT_COUNTER = 0x40, PIT_MODE = 0x43, PIT_PERIODIC = 0x34, PIT_MILLISECOND = 1193 };
enum { MSR_ASYNC_PF_ENABLE = 0x4b564d02, MSR_ASYNC_PF_VECTOR = 0x4b564d06, ASYNC_PF_BY_INTERRUPT = 0x9 };
enum { UNUSED_LINE = 23, TICKS = 20 };

static uint64_t enable_async_faults(uint64_t area)
{
	__asm__ volatile("wrmsr" : : "c"(MSR_ASYNC_PF_VECTOR), "a"(VECTOR), "d"(0));
	__asm__ volatile("wrmsr" : : "c"(MSR_ASYNC_PF_ENABLE), "a"(area | ASYNC_PF_BY_INTERRUPT), "d"(0) : "memory");
	return 0;
}

static uint64_t halt(uint64_t unused)
{
	__asm__ volatile("hlt");
	return unused;
}

static void halt_after_a_kick(void)
{
	static volatile uint32_t area[16] PAGE_ALIGNED;

	interrupt_enable(UNUSED_LINE);
	if (option_number("async", 0)) {
		in_ring0(enable_async_faults, (uintptr_t)area);
		print("enabled\n");
		area[1] = 0; /* the token of the first notice, which says that every page is there */
	}
	*(volatile uint32_t *)physical(0xfee00000 + APIC_COMMAND) = TO_SELF | KICK;
	print("ready\n");
	read_char();
	in_ring0(halt, 0);
	print("woken\n");
}

static void wait_for_ticks(void)
{
	interrupt_enable(PIT_LINE);
	out8(PIT_MODE, PIT_PERIODIC);
	out8(PIT_COUNTER, PIT_MILLISECOND & 0xff);
	out8(PIT_COUNTER, PIT_MILLISECOND >> 8);
	print("ready\n");
	read_char();
	while (guest_interrupts < TICKS)
		interrupt_wait();
	print("woken\n");
}

void guest_main(void)
{
	if (option_is("test", "kick"))
		halt_after_a_kick();
	else
		wait_for_ticks();
}
