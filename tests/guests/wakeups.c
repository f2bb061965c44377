/* What wakes a vCPU, and is easily lost or doubled. The option test= chooses:
 *
 *	kick	It sends itself a paravirtual spinlock's kick, waits for a byte of input, and halts with interrupts off.
 *		With async=1 it first asks for asynchronous page faults, as Linux does.
 *	timer	It starts the PIT, and after a byte of input waits for its ticks.
 *	once	It sends itself count= interrupts, one at a time, and prints how many arrived.
 */
#include "runtime/guest.h"

#define APIC 0xfee00000

enum { APIC_EOI = 0xb0, APIC_COMMAND = 0x300, TO_SELF = 0x40000, KICK = 0x300, VECTOR = 0x40 };
enum { PIT_LINE = 0, PIT_COUNTER = 0x40, PIT_MODE = 0x43, PIT_PERIODIC = 0x34, PIT_MILLISECOND = 1193 };
enum { MSR_ASYNC_PF_ENABLE = 0x4b564d02, MSR_ASYNC_PF_VECTOR = 0x4b564d06, ASYNC_PF_BY_INTERRUPT = 0x9 };
enum { UNUSED_LINE = 23, TICKS = 20, LINGER_CYCLES = 2000000 };

static void send_to_self(uint32_t command)
{
	*(volatile uint32_t *)physical(APIC + APIC_COMMAND) = TO_SELF | command;
}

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
	send_to_self(KICK);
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

/* Unlike the runtime's handler it leaves the EOI for later, which is an exit. */
__attribute__((interrupt)) static void count_interrupt(void *frame)
{
	(void)frame;
	guest_interrupts++;
}

/* QEMU repeats an interrupt only before the next exit, so this stays a while without one. */
static uint64_t take_and_linger(uint64_t expected)
{
	__asm__ volatile("sti");
	while (guest_interrupts < expected)
		continue;
	__asm__ volatile("cli");
	for (uint64_t began = cycles(); cycles() - began < LINGER_CYCLES;)
		continue;
	return 0;
}

static void count_interrupts(void)
{
	uint64_t count = option_number("count", 0);

	interrupt_enable(UNUSED_LINE);
	interrupt_handle((uintptr_t)count_interrupt);
	for (uint64_t i = 0; i < count; i++) {
		send_to_self(VECTOR);
		in_ring0(take_and_linger, guest_interrupts + 1);
		*(volatile uint32_t *)physical(APIC + APIC_EOI) = 0;
	}
	print("%lu arrived\n", guest_interrupts);
}

void guest_main(void)
{
	if (option_is("test", "kick"))
		halt_after_a_kick();
	else if (option_is("test", "timer"))
		wait_for_ticks();
	else
		count_interrupts();
}
