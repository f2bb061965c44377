#include "actor.h"

#include <stdbool.h>
#include <vmm_guest.h>

#define PAGE 4096
#define WORDS(bytes) ((bytes) / sizeof(uint64_t))
#define MARKED_MXCSR 0x7f80

static volatile uint64_t data = 1;
static volatile uint64_t heap[ACTOR_HEAP_PAGES][WORDS(PAGE)];
static const uint64_t constant = 1;

/* The page after the code that calls us. */
#define MAILBOX ((volatile uint64_t *)(((uintptr_t)__builtin_return_address(0) | (PAGE - 1)) + 1))

static long reply(void *output, uint64_t value)
{
	memcpy(output, &value, sizeof(value));
	return sizeof(value);
}

static bool has_avx(void)
{
	__builtin_cpu_init();
	return __builtin_cpu_supports("avx");
}

/* Apart, this and search are too small for the compiler to need R15. */
__attribute__((noinline)) static void mark(uint64_t pages, volatile uint64_t *output, volatile uint64_t *mailbox)
{
	uint32_t mxcsr = MARKED_MXCSR;
	uint64_t value = ACTOR_MARK;

	data = value;
	for (uint64_t i = 0; i < pages; i++)
		heap[i][WORDS(PAGE) - 1] = value;
	output[WORDS(PAGE)] = mailbox[100] = value;
	__asm__ volatile("mov %0, -8192(%%rsp); ldmxcsr %1; mov %0, %%r15" : : "r"(value), "m"(mxcsr));
	__asm__ volatile("mov %%cs, %%eax; mov %%eax, %%gs" : : : "eax");
	if (has_avx())
		__asm__ volatile("vbroadcastsd %0, %%ymm15" : : "m"(value));
	else
		__asm__ volatile("movhps %0, %%xmm15" : : "m"(value));
}

static bool holds_mark(const volatile uint64_t *words, uint64_t bytes)
{
	for (uint64_t i = 0; i < WORDS(bytes); i++) {
		if (words[i] == ACTOR_MARK)
			return true;
	}
	return false;
}

__attribute__((noinline)) static uint64_t search(uint64_t size, const void *input, const void *output,
						 const volatile uint64_t *mailbox)
{
	uint64_t vector[2];
	const char *stack;
	uint64_t integer;
	uint32_t code_selector;
	uint32_t selector;
	uint32_t mxcsr;

	if (has_avx())
		__asm__ volatile("vextractf128 $1, %%ymm15, %0" : "=m"(vector));
	else
		__asm__ volatile("movups %%xmm15, %0" : "=m"(vector));
	__asm__ volatile("stmxcsr %0; mov %%r15, %1; mov %%rsp, %2" : "=m"(mxcsr), "=r"(integer), "=r"(stack));
	__asm__ volatile("mov %%gs, %0; mov %%cs, %1" : "=r"(selector), "=r"(code_selector));
	return (data != 1) * IN_DATA | holds_mark(heap[0], sizeof(heap)) * IN_HEAP |
	       holds_mark((const void *)(stack - 3 * PAGE), 2 * PAGE) * IN_STACK | holds_mark(input, size) * IN_INPUT |
	       holds_mark(output, size) * IN_OUTPUT | holds_mark(mailbox, PAGE) * IN_MAILBOX |
	       (vector[1] == ACTOR_MARK) * IN_VECTORS | (mxcsr == MARKED_MXCSR) * IN_CONTROLS |
	       (integer == ACTOR_MARK) * IN_INTEGERS | (selector == code_selector) * IN_SEGMENTS;
}

static void fault(const struct order *order, char *output, size_t capacity)
{
	struct __attribute__((packed)) {
		uint16_t limit;
		const volatile char *base;
	} gdt;

	switch (order->act) {
	case ACT_READ:
		data = *(volatile uint64_t *)order->argument;
		break;
	case ACT_WRITE_CODE:
		__asm__ volatile("movb $0, (%rip)");
		break;
	case ACT_WRITE_CONSTANT:
		__asm__ volatile("movb $0, (%0)" : : "r"(&constant));
		break;
	case ACT_WRITE_INPUT:
		*(volatile char *)order = 0;
		break;
	case ACT_WRITE_PAST_OUTPUT:
		output[capacity] = 0;
		break;
	case ACT_READ_SYSTEM_PAGE:
		__asm__ volatile("sgdt %0" : "=m"(gdt));
		(void)*gdt.base;
		break;
	case ACT_RUN_DATA:
		data = 0xc3; /* RET */
		__asm__ volatile("call *%0" : : "r"(&data));
		break;
	case ACT_OVERFLOW_STACK:
		__asm__ volatile("1: call 1b");
		break;
	case ACT_DIVIDE:
		__asm__ volatile("div %0" : : "r"(0) : "eax", "edx");
		break;
	case ACT_SINGLE_STEP:
		__asm__ volatile("pushf; orl $0x100, (%rsp); popf; nop");
		break;
	}
}

static void trespass(enum act act, void *output)
{
	switch (act) {
	case ACT_HLT:
		__asm__ volatile("hlt");
		break;
	case ACT_CLI:
		__asm__ volatile("cli");
		break;
	case ACT_SYSCALL:
		__asm__ volatile("syscall" : : "a"(39) : "rcx", "r11");
		break;
	case ACT_INT:
		__asm__ volatile("int $0x80");
		break;
	case ACT_UD2:
		__builtin_trap();
	case ACT_WRMSR:
		__asm__ volatile("wrmsr" : : "c"(0xc0000080));
		break;
	case ACT_SET_CR3:
		__asm__ volatile("mov %r8, %cr3");
		break;
	case ACT_OUT:
		__asm__ volatile("out %al, $0x80");
		break;
	case ACT_IN_DOORBELL:
		__asm__ volatile("mov $5000, %%ecx; rep insb" : "+D"(output) : "d"(0) : "rcx", "memory");
		break;
	default:
		break;
	}
}

long vmm_guest_main(const void *input, size_t input_size, void *output, size_t output_capacity)
{
	const struct order *order = input;

	switch (order->act) {
	case ACT_ECHO:
		memmove(output, input, input_size < output_capacity ? input_size : output_capacity);
		return (long)input_size;
	case ACT_COUNT:
		return reply(output, data++);
	case ACT_RETURN:
		return (long)order->argument;
	case ACT_WORK:
		for (volatile uint64_t turn = 0; turn < order->argument; turn++)
			continue;
		return 0;
	case ACT_MARK:
		mark(order->argument, output, MAILBOX);
		return 0;
	case ACT_LITTER:
		mark(order->argument, output, MAILBOX);
		__builtin_trap();
	case ACT_SEARCH:
		return reply(output, search(order->argument, input, output, MAILBOX));
	case ACT_AMBUSH:
		MAILBOX[0] = MAILBOX[1] = 0;
		__builtin_trap();
	case ACT_DESERT:
		MAILBOX[0] = MAILBOX[1] = 0;
		__attribute__((fallthrough));
	case ACT_SPIN:
		for (;;)
			data++;
	case ACT_RING_FOR_EVER:
		for (;;)
			__asm__ volatile("out %al, $0");
	default:
		fault(order, output, output_capacity);
		trespass((enum act)order->act, output);
		return 0;
	}
}
