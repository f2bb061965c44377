/* A guest that costs almost nothing. It prints "UP", and then by mode=
 *   exit   resets (the default)          idle   halts with interrupts on
 *   off    halts with interrupts off     crash  triple-faults
 *   tick   prints "TICK n" for ever      spin   loops in silence
 *   echo   sends the console's input back until Ctrl-D
 */
#include "runtime/guest.h"

/* Halting needs ring 0, and doing it here spares a software KVM the way back from ring 3. */
void guest_early(void)
{
	bool idle = option_is("mode", "idle");

	if (!idle && !option_is("mode", "off"))
		return;
	print("UP\n");
	if (idle) {
		out8(0x21, 0xff); /* every line of the PIC masked */
		__asm__ volatile("sti");
	}
	for (;;)
		__asm__ volatile("hlt");
}

void guest_main(void)
{
	print("UP\n");
	if (option_is("mode", "crash"))
		__builtin_trap();
	if (option_is("mode", "spin"))
		for (;;)
			fence();
	if (option_is("mode", "tick"))
		for (uint64_t tick = 0;; tick++)
			print("TICK %lu\n", tick);
	if (option_is("mode", "echo"))
		for (char c; (c = read_char()) != '\4';)
			print("%c", c);
}
