/* With exits=N it makes that many exits and ends. Otherwise it reloads its FPU's state for ever. */
#include "runtime/guest.h"

enum { PIC_MASK = 0x21 };

void guest_main(void)
{
	uint64_t exits = option_number("exits", 0);
	uint32_t environment[7];

	print("started\n");
	if (!exits)
		for (;;)
			__asm__ volatile("fnstenv %0; fldenv %0" : "=m"(environment));
	while (exits--)
		in8(PIC_MASK);
	print("done\n");
}
