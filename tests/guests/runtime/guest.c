#include "runtime/guest.h"

#include <linux/serial_reg.h>
#include <stdarg.h>

enum { SERIAL = 0x3f8, I8042_COMMAND = 0x64, I8042_RESET = 0xfe };

const struct pvh_start_info *guest_start_info;

__attribute__((weak)) void guest_early(void)
{
}

static _Noreturn void guest_reset(void)
{
	for (;;)
		out8(I8042_COMMAND, I8042_RESET);
}

/* start.S drops to ring 3 here. */
void guest_enter(void);
void guest_enter(void)
{
	guest_main();
	guest_reset();
}

void guest_fail(const char *file, unsigned line, const char *condition)
{
	print("FAILED %s:%u: %s\n", file, line, condition);
	guest_reset();
}

static void print_char(char c)
{
	out8(SERIAL + UART_TX, (uint8_t)c);
}

static void print_number(uint64_t number, unsigned base)
{
	if (number >= base)
		print_number(number / base, base);
	print_char("0123456789abcdef"[number % base]);
}

void print(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	for (; *format; format++) {
		if (*format != '%') {
			print_char(*format);
			continue;
		}
		bool wide = *++format == 'l';

		format += wide;
		if (*format == 's') {
			for (const char *text = va_arg(values, const char *); *text; text++)
				print_char(*text);
		} else if (*format == 'c') {
			print_char((char)va_arg(values, int));
		} else {
			print_number(wide ? va_arg(values, uint64_t) : va_arg(values, unsigned),
				     *format == 'x' ? 16 : 10);
		}
	}
	va_end(values);
}

char read_char(void)
{
	while (!(in8(SERIAL + UART_LSR) & UART_LSR_DR))
		continue;
	return (char)in8(SERIAL + UART_RX);
}

const char *command_line(void)
{
	return (const char *)guest_start_info->command_line;
}

static const char *option(const char *name)
{
	const char *line = command_line();
	size_t length = strlen(name);

	for (const char *word = line; (word = strstr(word, name)); word++)
		if ((word == line || word[-1] == ' ') && word[length] == '=')
			return word + length + 1;
	return NULL;
}

bool option_is(const char *name, const char *value)
{
	const char *found = option(name);
	size_t length = strlen(value);

	return found && memcmp(found, value, length) == 0 && (found[length] == ' ' || found[length] == '\0');
}

uint64_t option_number(const char *name, uint64_t otherwise)
{
	const char *found = option(name);

	return found ? parse_number(&found) : otherwise;
}

uint64_t parse_number(const char **text)
{
	bool hexadecimal = memcmp(*text, "0x", 2) == 0;
	uint64_t number = 0;

	for (*text += hexadecimal ? 2 : 0;; ++*text) {
		char c = **text;

		if (c >= '0' && c <= '9')
			number = number * (hexadecimal ? 16 : 10) + (uint64_t)(c - '0');
		else if (hexadecimal && c >= 'a' && c <= 'f')
			number = number * 16 + (uint64_t)(c - 'a' + 10);
		else
			return number;
	}
}

void *physical(uint64_t address)
{
	extern volatile uint64_t guest_pdpt[512];
	static volatile uint64_t directories[8][512] PAGE_ALIGNED;
	static size_t used;
	uint64_t gib = address >> 30;

	CHECK(gib < COUNT_OF(guest_pdpt));
	if (!guest_pdpt[gib]) {
		CHECK(used < COUNT_OF(directories));
		for (uint64_t page = 0; page < 512; page++)
			directories[used][page] = gib << 30 | page << 21 | 0xe7;
		guest_pdpt[gib] = (uintptr_t)directories[used++] | 7;
		fence();
	}
	return (void *)address;
}
