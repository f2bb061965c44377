/* Reads the CMOS clock as a unikernel does, after trying to set it, and then a port and an address that hold nothing.
 * With wait=1 it stops for a byte of input between choosing the year's register and reading it. */
#include "runtime/guest.h"

enum { INDEX = 0x70, DATA = 0x71, NO_NMI = 0x80, ABSENT_PORT = 0x2f8 };
enum { SECOND = 0, MINUTE = 2, HOUR = 4, WEEKDAY = 6, DAY, MONTH, YEAR, A, B, C, D, CENTURY = 0x32 };

static uint8_t get(uint8_t index)
{
	out8(INDEX, NO_NMI | index);
	return in8(DATA);
}

void guest_main(void)
{
	static const uint8_t order[] = { CENTURY, YEAR, MONTH, DAY, HOUR, MINUTE, SECOND, WEEKDAY };
	uint8_t date[COUNT_OF(order)];

	out8(INDEX, YEAR);
	out8(DATA, 0x99);
	if (option_number("wait", 0)) {
		print("chosen\n");
		read_char();
		print("year %x\n", in8(DATA));
	}
	do {
		while (get(A) & 0x80)
			continue;
		for (size_t i = 0; i < COUNT_OF(order); i++)
			date[i] = get(order[i]);
	} while (date[6] != get(SECOND));
	CHECK(get(B) == 0x02 && get(C) == 0 && get(D) == 0x80);
	print("date");
	for (size_t i = 0; i < COUNT_OF(order); i++)
		print(" %x", date[i]);
	print("\nabsent %x %x\n", in8(ABSENT_PORT), *(volatile uint32_t *)physical(0xd0000000));
}
