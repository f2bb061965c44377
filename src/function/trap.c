/*
 * The only code that runs in ring 0 is one port write for each exception, so the place where a vCPU stops tells the
 * vector, and the processor has left the faulting address on the stack. Nothing returns from there: the host restarts
 * the vCPU. SYSCALL is not enabled, no gate is open to INT, and the GDT has no 32-bit code and no LDT.
 *
 * HLT would be simpler. But on Intel, some kernels from 6.12 to 6.18 return from it without reading the processor's
 * page-modification log. The function's last writes would then miss the dirty log, and survive the reset.
 */
#include "function/trap.h"

#include <inttypes.h>
#include <string.h>

#define VECTOR_COUNT 32
#define HANDLER_PORT 0x80
#define OPCODE_OUT 0xe6
#define OPCODE_HLT 0xf4
#define OPCODE_ESCAPE 0x0f
#define OPCODE_SYSCALL 0x05
#define SYSCALL_BYTES 2
#define MAX_INSTRUCTION_BYTES 15
#define GATE_INTERRUPT 0x8e00 /* present, for ring 0 */
#define DESCRIPTOR_BUSY_TSS (UINT64_C(0x8b) << 40)

enum { KERNEL_CODE = 0x08, KERNEL_DATA = 0x10, USER_DATA = 0x1b, USER_CODE = 0x23, TASK = 0x28, GDT_END = 0x38 };
enum { DIVIDE_ERROR = 0, INVALID_OPCODE = 6, GENERAL_PROTECTION = 13, PAGE_FAULT = 14 };
enum { FAULT_WRITE = 0x2, FAULT_FETCH = 0x10 };

struct gate {
	uint16_t offset_low;
	uint16_t selector;
	uint16_t flags;
	uint16_t offset_middle;
	uint64_t offset_high;
};

struct __attribute__((packed)) tss {
	uint32_t reserved;
	uint64_t ring0_stack;
	uint8_t unused[90];
	uint16_t ports_offset;
	uint8_t denied_ports[2]; /* those beyond the end are denied too */
};

/* What an exception pushes. Only some have an error code. */
struct frame {
	uint64_t error_code;
	uint64_t rip;
	uint64_t cs;
	uint64_t rflags;
	uint64_t rsp;
	uint64_t ss;
};

struct handler {
	uint8_t out[2];
	uint8_t halt; /* where the vCPU stands after the write; it never runs */
};

struct system_page {
	struct gate idt[VECTOR_COUNT];
	uint64_t gdt[GDT_END / 8];
	struct tss tss;
	struct handler handlers[VECTOR_COUNT];
	_Alignas(16) struct frame stack;
};

#define ADDRESS_OF(space, member) ((space)->areas[AREA_SYSTEM].start + offsetof(struct system_page, member))

struct bare_entry trap_install(struct space *space)
{
	struct system_page *page = space_host(space, AREA_SYSTEM);
	uint64_t tss = ADDRESS_OF(space, tss);

	*page = (struct system_page){
		.gdt[KERNEL_CODE / 8] = 0x00af9b000000ffff,
		.gdt[KERNEL_DATA / 8] = 0x00cf93000000ffff,
		.gdt[USER_DATA / 8] = 0x00cff3000000ffff,
		.gdt[USER_CODE / 8] = 0x00affb000000ffff,
		.gdt[TASK / 8] =
			(sizeof(struct tss) - 1) | (tss & 0xffffff) << 16 | DESCRIPTOR_BUSY_TSS | tss >> 24 << 56,
		.tss.ring0_stack = ADDRESS_OF(space, stack) + sizeof(struct frame),
		.tss.ports_offset = offsetof(struct tss, denied_ports),
		.tss.denied_ports = { (uint8_t)~BIT(TRAP_DOORBELL_PORT), 0xff },
	};
	for (uint32_t vector = 0; vector < VECTOR_COUNT; vector++) {
		uint64_t handler = ADDRESS_OF(space, handlers) + vector * sizeof(struct handler);

		page->handlers[vector] = (struct handler){ { OPCODE_OUT, HANDLER_PORT }, OPCODE_HLT };
		page->idt[vector] =
			(struct gate){ (uint16_t)handler, KERNEL_CODE, GATE_INTERRUPT, (uint16_t)(handler >> 16), 0 };
	}
	return (struct bare_entry){
		.cpu.long_mode = true,
		.cpu.cr3 = space->page_tables,
		.cpu.gdt_base = ADDRESS_OF(space, gdt),
		.cpu.gdt_limit = GDT_END - 1,
		.cpu.code_selector = USER_CODE,
		.cpu.data_selector = USER_DATA,
		.cpu.task_selector = TASK,
		.idt = { .base = ADDRESS_OF(space, idt), .limit = sizeof(page->idt) - 1 },
		.tss = { .base = tss, .limit = sizeof(page->tss) - 1 },
	};
}

static bool is_prefix(uint8_t byte)
{
	static const uint8_t legacy[] = { 0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3 };

	return (byte & 0xf0) == 0x40 || memchr(legacy, byte, sizeof(legacy));
}

/* A general protection fault is raised both by privileged instructions and by wild or misaligned pointers. */
static bool is_privileged(struct space *space, uint64_t rip)
{
	/* INS, OUTS, INT, IN, OUT, HLT, CLI and STI. */
	static const uint8_t plain[] = { 0x6c, 0x6d, 0x6e, 0x6f, 0xcc, 0xcd, 0xe4, 0xe5, 0xe6,
					 0xe7, 0xec, 0xed, 0xee, 0xef, 0xf4, 0xfa, 0xfb };
	/* Descriptor tables, caches, control and debug registers, MSRs and system calls. */
	static const uint8_t escaped[] = { 0x00, 0x01, 0x06, 0x07, 0x08, 0x09, 0x20, 0x21,
					   0x22, 0x23, 0x30, 0x32, 0x33, 0x34, 0x35 };
	uint8_t code[MAX_INSTRUCTION_BYTES + 1];
	size_t at = 0;

	if (!memory_read(&space->memory, GPA(rip), code, sizeof(code)))
		return false;
	while (at < MAX_INSTRUCTION_BYTES - 1 && is_prefix(code[at]))
		at++;
	if (code[at] == OPCODE_ESCAPE)
		return memchr(escaped, code[at + 1], sizeof(escaped));
	return memchr(plain, code[at], sizeof(plain));
}

static int explain_page_fault(const struct space *space, const struct frame *frame, uint64_t address,
			      struct vmm_error *error)
{
	const char *verb = frame->error_code & FAULT_FETCH ? "run" : frame->error_code & FAULT_WRITE ? "write" : "read";

	if (align_down(address, PAGE_BYTES) == space->areas[AREA_STACK].start - PAGE_BYTES)
		return error_set(error, EFAULT, "the function overflowed its stack at 0x%" PRIx64 "; raise stack_size",
				 frame->rip);
	return error_set(error, EFAULT, "the function may not %s address 0x%" PRIx64 ", as it tried to at 0x%" PRIx64,
			 verb, address, frame->rip);
}

/* PVM carries out a SYSCALL that is not enabled, as a jump to address 0 in ring 3. RCX then points behind it. */
static bool follows_system_call(struct space *space, uint64_t rcx)
{
	uint8_t code[SYSCALL_BYTES];

	return memory_read(&space->memory, GPA(rcx - sizeof(code)), code, sizeof(code)) && code[0] == OPCODE_ESCAPE &&
	       code[1] == OPCODE_SYSCALL;
}

static uint64_t vector_of(const struct space *space, const struct bare_stop *stop)
{
	return (stop->rip - ADDRESS_OF(space, handlers)) / sizeof(struct handler);
}

bool trap_caught(const struct space *space, const struct bare_stop *stop)
{
	return vector_of(space, stop) < VECTOR_COUNT;
}

int trap_explain(struct space *space, const struct bare_stop *stop, struct vmm_error *error)
{
	struct system_page *page = space_host(space, AREA_SYSTEM);
	uint64_t vector = vector_of(space, stop);
	struct frame frame = page->stack;

	page->stack = (struct frame){ 0 };
	if (vector == PAGE_FAULT && !frame.rip && follows_system_call(space, stop->rcx)) {
		vector = INVALID_OPCODE;
		frame.rip = stop->rcx - SYSCALL_BYTES;
	}
	if (vector == INVALID_OPCODE || (vector == GENERAL_PROTECTION && is_privileged(space, frame.rip)))
		return error_set(error, EILSEQ, "the function ran a forbidden instruction at 0x%" PRIx64, frame.rip);
	if (vector == PAGE_FAULT)
		return explain_page_fault(space, &frame, stop->fault_address, error);
	if (vector == GENERAL_PROTECTION)
		return error_set(error, EFAULT, "the function used a wild or misaligned address at 0x%" PRIx64,
				 frame.rip);
	if (vector == DIVIDE_ERROR)
		return error_set(error, EFAULT, "the function divided by zero, or overflowed a quotient, at 0x%" PRIx64,
				 frame.rip);
	return error_set(error, EFAULT, "the function raised exception %" PRIu64 " at 0x%" PRIx64, vector, frame.rip);
}
