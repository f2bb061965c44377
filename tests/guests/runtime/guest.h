/* What a small guest has instead of an operating system. It defines guest_main(), which runs on the first vCPU in
 * ring 3 with interrupts off, every port open and the first 4 GiB mapped one to one. Returning resets the machine,
 * so the VMM ends with 0. Any exception is a triple fault, which the VMM reports as a crash. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h> /* only memcpy, memset, memcmp, strlen and strstr exist */

#include "runtime/pvh.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PAGE_ALIGNED __attribute__((aligned(4096)))

extern const struct pvh_start_info *guest_start_info;
extern char guest_end[]; /* the first page after the image */

void guest_main(void);
/* Optional. Runs first, in ring 0. */
void guest_early(void);

/* Writes to the serial port. Knows %s, %c, %u, %x, %lu and %lx. */
void print(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Waits for a byte from the serial port. */
char read_char(void);

/* Prints "FAILED file:line: condition" and resets, unless the condition holds. */
#define CHECK(condition) ((condition) ? (void)0 : guest_fail(__FILE_NAME__, __LINE__, #condition))
_Noreturn void guest_fail(const char *file, unsigned line, const char *condition);

const char *command_line(void);
/* These look at the command line's word NAME=VALUE. Numbers are decimal, or hexadecimal after 0x. */
bool option_is(const char *name, const char *value);
uint64_t option_number(const char *name, uint64_t otherwise);
/* Reads the number at *text and steps past it. */
uint64_t parse_number(const char **text);

/* A pointer to a physical address. One above 4 GiB has its GiB mapped first. */
void *physical(uint64_t address);

/* Calls function(argument) in ring 0. */
uint64_t in_ring0(uint64_t (*function)(uint64_t), uint64_t argument);

/* Interrupts are only counted, and arrive only inside the last two functions here. */
extern volatile uint64_t guest_interrupts;
/* Turns the local APIC on and the PIC off, and has one of the IOAPIC's lines counted. */
void interrupt_enable(unsigned line);
/* Halts until an interrupt arrives. */
void interrupt_wait(void);
/* Takes the interrupts that are pending, without waiting. */
void interrupt_poll(void);

static inline void out8(uint16_t port, uint8_t value)
{
	__asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port) : "memory");
}

static inline uint8_t in8(uint16_t port)
{
	uint8_t value;

	__asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port) : "memory");
	return value;
}

static inline uint64_t cycles(void)
{
	return __builtin_ia32_rdtsc();
}

static inline void fence(void)
{
	__asm__ volatile("lock; addl $0, (%%rsp)" : : : "memory", "cc");
}
