/*
 * A stand-in for KVM, loaded with LD_PRELOAD, so that a VMM's devices can be timed on a real processor where there is
 * no /dev/kvm. It isolates nothing and serves only the benchmark guest, with one vCPU, no interrupts and no pause.
 *
 * That guest lives in ring 3 with its memory mapped one to one, so it can run as ordinary code on the vCPU's thread:
 * its RAM is mapped a second time at its physical addresses, and a port or MMIO access becomes a SIGSEGV, which costs
 * about what an exit does on hardware. $VMM_STAND_IN_GUEST holds its guest_enter, guest_start_info and user_stack.
 *
 * Only the constructor makes calls that the VMM's seccomp filters would forbid.
 */
#include <cpuid.h>
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/guests/runtime/pvh.h"

#define RAM_BYTES (128 * MIB)
#define IMAGE_START MIB
#define LOADED_BYTES (4 * MIB) /* all that a VMM writes before the start lies below this */
#define RUN_BYTES (3 * PAGE_BYTES)

enum { OPCODE_STORE = 0x89, OPCODE_LOAD = 0x8b, OPCODE_LOAD_BYTE = 0x0fb6 };

static int ram_file, run_file;
static uint8_t *ram;
static struct kvm_run *run;
static struct kvm_ioeventfd kicks[16];
static size_t kick_count;
static uint64_t start_info_address;
static void *guest_enter, *guest_start_info, *user_stack;
static void *host_context, *guest_context;

/* As swapcontext, which makes a call that a vCPU's filter refuses. A context is six registers and a return address. */
void stand_in_switch(void **from, void *to);
__asm__(".pushsection .text\n"
	"stand_in_switch:\n"
	"	push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
	"	mov %rsp, (%rdi)\n"
	"	mov %rsi, %rsp\n"
	"	pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
	"	ret\n"
	".popsection");

static void *map(void *address, size_t length, int access, int fd, off_t offset)
{
	void *mapped = mmap(address, length, access, MAP_SHARED | (address ? MAP_FIXED : 0), fd, offset);

	if (mapped == MAP_FAILED)
		err(1, "stand-in: mmap");
	return mapped;
}

__attribute__((constructor)) static void prepare(void)
{
	const char *symbols = getenv("VMM_STAND_IN_GUEST");

	if (!symbols || sscanf(symbols, "%p %p %p", &guest_enter, &guest_start_info, &user_stack) != 3)
		errx(1, "stand-in: VMM_STAND_IN_GUEST needs three addresses");
	ram_file = memfd_create("ram", 0);
	run_file = memfd_create("run", 0);
	if (ftruncate(ram_file, RAM_BYTES) < 0 || ftruncate(run_file, RUN_BYTES) < 0)
		err(1, "stand-in: memfd");
	run = map(NULL, RUN_BYTES, PROT_READ | PROT_WRITE, run_file, 0);
	map((void *)IMAGE_START, RAM_BYTES - IMAGE_START, PROT_READ | PROT_WRITE | PROT_EXEC, ram_file, IMAGE_START);
}

static void leave_guest(uint32_t reason)
{
	run->exit_reason = reason;
	stand_in_switch(&guest_context, host_context);
}

/* IN or OUT of one byte. */
static void access_port(greg_t *registers, const uint8_t *code)
{
	uint8_t *data = (uint8_t *)run + PAGE_BYTES;
	bool by_dx = code[0] & 8;

	run->io.direction = code[0] & 2 ? KVM_EXIT_IO_OUT : KVM_EXIT_IO_IN;
	run->io.port = by_dx ? (uint16_t)registers[REG_RDX] : code[1];
	run->io.size = 1;
	run->io.count = 1;
	run->io.data_offset = PAGE_BYTES;
	*data = (uint8_t)registers[REG_RAX];
	registers[REG_RIP] += by_dx ? 1 : 2;
	leave_guest(KVM_EXIT_IO);
	memcpy(&registers[REG_RAX], data, 1);
}

static bool kick(uint64_t address, uint32_t value)
{
	for (const struct kvm_ioeventfd *each = kicks; each < kicks + kick_count; each++)
		if (each->addr == address &&
		    (!(each->flags & KVM_IOEVENTFD_FLAG_DATAMATCH) || each->datamatch == value))
			return write(each->fd, &(uint64_t){ 1 }, sizeof(uint64_t)) > 0;
	return false;
}

/* The three moves that tests/guests/runtime/virtio.c compiles to. */
static void access_mmio(greg_t *registers, const uint8_t *code, uint64_t address)
{
	static const int numbers[] = { REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
				       REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15 };
	static const uint8_t displacement_bytes[] = { 0, 1, 4, 0 };
	uint8_t rex = (code[0] & 0xf0) == 0x40 ? *code++ : 0;
	int opcode = code[0] == 0x0f ? code[0] << 8 | code[1] : code[0];
	const uint8_t *modrm = code + (opcode > 0xff ? 2 : 1);
	greg_t *operand = &registers[numbers[(rex & 4) << 1 | (*modrm >> 3 & 7)]];
	uint32_t length = opcode == OPCODE_LOAD_BYTE ? 1 : 4;

	if (opcode != OPCODE_STORE && opcode != OPCODE_LOAD && opcode != OPCODE_LOAD_BYTE)
		errx(1, "stand-in: cannot emulate the instruction at %#llx", registers[REG_RIP]);
	registers[REG_RIP] = (greg_t)(modrm + 1 + ((*modrm & 7) == 4) + displacement_bytes[*modrm >> 6]);
	if (opcode == OPCODE_STORE && kick(address, (uint32_t)*operand))
		return;
	run->mmio.phys_addr = address;
	run->mmio.len = length;
	run->mmio.is_write = opcode == OPCODE_STORE;
	memcpy(run->mmio.data, operand, sizeof(*operand));
	leave_guest(KVM_EXIT_MMIO);
	if (opcode != OPCODE_STORE) {
		*operand = 0;
		memcpy(operand, run->mmio.data, length);
	}
}

static void on_fault(UNUSED int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	const uint8_t *code = (const uint8_t *)registers[REG_RIP];

	if ((uintptr_t)code >= RAM_BYTES)
		errx(1, "stand-in: the VMM faulted at %p", (const void *)code);
	if ((code[0] & ~0xa) == 0xe4)
		access_port(registers, code);
	else
		access_mmio(registers, code, (uintptr_t)info->si_addr);
}

static void adopt_ram(const struct kvm_userspace_memory_region *slot)
{
	if (ram || slot->memory_size != RAM_BYTES)
		errx(1, "stand-in: the guest must have 128 MiB");
	ram = (uint8_t *)slot->userspace_addr;
	if (pwrite(ram_file, ram, LOADED_BYTES, 0) != LOADED_BYTES)
		err(1, "stand-in: pwrite");
	map(ram, RAM_BYTES, PROT_READ | PROT_WRITE, ram_file, 0);
}

/* The start info lies too low for the second mapping, so the guest reaches it through the first. */
static void *first_context(void)
{
	struct pvh_start_info *info = (struct pvh_start_info *)(ram + start_info_address);
	void **context = (void **)user_stack - 8;

	info->command_line += (uintptr_t)ram;
	*(void **)guest_start_info = info;
	context[6] = guest_enter;
	return context;
}

static void describe_processor(struct kvm_cpuid2 *cpuid)
{
	static const uint32_t leaves[] = { 0,          1,          4,          6,          7,          0xa,
					   0xb,        0xd,        0x80000000, 0x80000001, 0x80000002, 0x80000003,
					   0x80000004, 0x80000005, 0x80000006, 0x80000008, 0x8000001d, 0x8000001e };

	for (cpuid->nent = 0; cpuid->nent < ARRAY_SIZE(leaves); cpuid->nent++) {
		struct kvm_cpuid_entry2 *entry = &cpuid->entries[cpuid->nent];
		uint32_t leaf = leaves[cpuid->nent];
		bool indexed = leaf == 4 || leaf == 7 || leaf == 0xb || leaf == 0xd || leaf == 0x8000001d;

		*entry = (struct kvm_cpuid_entry2){ .function = leaf, .flags = indexed };
		__cpuid_count(leaf, 0, entry->eax, entry->ebx, entry->ecx, entry->edx);
	}
}

static int capability(uintptr_t number)
{
	if (number == KVM_CAP_COALESCED_MMIO)
		return 0;
	return number == KVM_CAP_XSAVE2 ? (int)sizeof(struct kvm_xsave) : 64;
}

/* Whatever is not named here succeeds and does nothing. */
static int serve(uint32_t request, void *argument)
{
	switch (request) {
	case KVM_GET_API_VERSION:
		return KVM_API_VERSION;
	case KVM_CHECK_EXTENSION:
		return capability((uintptr_t)argument);
	case KVM_GET_VCPU_MMAP_SIZE:
		return RUN_BYTES;
	case KVM_CREATE_VM:
		sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO }, NULL);
		return fcntl(run_file, F_DUPFD_CLOEXEC, 0);
	case KVM_CREATE_VCPU:
		return fcntl(run_file, F_DUPFD_CLOEXEC, 0);
	case KVM_GET_SUPPORTED_CPUID:
		describe_processor(argument);
		return 0;
	case KVM_GET_MSR_INDEX_LIST:
		((struct kvm_msr_list *)argument)->nmsrs = 0;
		return 0;
	case KVM_GET_MSRS:
	case KVM_SET_MSRS:
		return (int)((struct kvm_msrs *)argument)->nmsrs;
	case KVM_SET_USER_MEMORY_REGION:
		adopt_ram(argument);
		return 0;
	case KVM_IOEVENTFD:
		if (kick_count == ARRAY_SIZE(kicks))
			errx(1, "stand-in: too many queues");
		kicks[kick_count++] = *(struct kvm_ioeventfd *)argument;
		return 0;
	case KVM_SET_REGS:
		start_info_address = ((struct kvm_regs *)argument)->rbx;
		return 0;
	case KVM_RUN:
		stand_in_switch(&host_context, guest_context ? guest_context : first_context());
		return 0;
	default:
		return 0;
	}
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	void *argument;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);
	return _IOC_TYPE(request) == KVMIO ? serve((uint32_t)request, argument)
					   : (int)syscall(SYS_ioctl, fd, request, argument);
}

int open(const char *file, int oflag, ...)
{
	va_list rest;
	mode_t mode;

	va_start(rest, oflag);
	mode = va_arg(rest, mode_t);
	va_end(rest);
	return openat(AT_FDCWD, strcmp(file, "/dev/kvm") != 0 ? file : "/dev/null", oflag, mode);
}

int open64(const char *file, int oflag, ...) __attribute__((alias("open")));
