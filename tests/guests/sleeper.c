/* The first vCPU starts the second, which writes to the console for ever, and halts with interrupts off. */
#include "runtime/guest.h"

enum { APIC_COMMAND = 0x300, APIC_DESTINATION = 0x310, INIT = 0x4500, STARTUP = 0x4600, START_PAGE = 0x10 };

static uint64_t halt(uint64_t unused)
{
	__asm__ volatile("1: cli; hlt; jmp 1b");
	return unused;
}

static void send_to_second(uint32_t command)
{
	*(volatile uint32_t *)physical(0xfee00000 + APIC_DESTINATION) = 1 << 24;
	*(volatile uint32_t *)physical(0xfee00000 + APIC_COMMAND) = command;
}

void guest_main(void)
{
	static const uint8_t chatter[] = { 0xba, 0xf8, 0x03, 0xee, 0xeb, 0xfd }; /* mov $0x3f8, %dx; 1: out; jmp 1b */

	memcpy(physical(START_PAGE << 12), chatter, sizeof(chatter));
	send_to_second(INIT);
	send_to_second(STARTUP | START_PAGE);
	in_ring0(halt, 0);
}
