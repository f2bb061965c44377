/*
 * usage: bench_bare_kvm KERNEL ARGUMENTS
 *
 * The least that can start a small guest: the host's own limit, beside which a VMM's start is measured. It trusts
 * its kernel, and has no API, no filter and no device but a port for output and one for reset.
 */
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RAM_SIZE = 128 << 20, HUGE_PAGE = 2 << 20, START_INFO = 0x6000, ARGUMENTS = 0x7000, CPUID_ENTRIES = 256 };
enum { SERIAL = 0x3f8, I8042_COMMAND = 0x64 };

#define MUST(call) must((long)(call), #call)

static long must(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static char *map(size_t size, int flags, int fd)
{
	char *address = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);

	if (address == MAP_FAILED)
		err(1, "mmap");
	return address;
}

/* Returns the entry point. */
static uint64_t load(char *ram, const char *path)
{
	int fd = (int)MUST(open(path, O_RDONLY));
	struct {
		Elf64_Ehdr file;
		Elf64_Phdr segment;
	} head;

	MUST(read(fd, &head, sizeof(head)));
	if (head.segment.p_filesz >= HUGE_PAGE)
		madvise(ram, RAM_SIZE, MADV_HUGEPAGE);
	MUST(pread(fd, ram + head.segment.p_paddr, head.segment.p_filesz, (off_t)head.segment.p_offset));
	return head.file.e_entry;
}

static void set_up_vcpu(int kvm, int vcpu, uint64_t entry)
{
	static union {
		struct kvm_cpuid2 list;
		char room[sizeof(struct kvm_cpuid2) + CPUID_ENTRIES * sizeof(struct kvm_cpuid_entry2)];
	} cpuid = { .list.nent = CPUID_ENTRIES };
	struct kvm_segment flat = { .limit = UINT32_MAX, .type = 3, .present = 1, .db = 1, .s = 1, .g = 1 };
	struct kvm_regs regs = { .rip = entry, .rbx = START_INFO, .rflags = 2 };
	struct kvm_sregs sregs;

	MUST(ioctl(kvm, KVM_GET_SUPPORTED_CPUID, &cpuid));
	MUST(ioctl(vcpu, KVM_SET_CPUID2, &cpuid));
	MUST(ioctl(vcpu, KVM_GET_SREGS, &sregs));
	sregs.cs = sregs.ds = sregs.es = sregs.ss = flat;
	sregs.cs.type = 11;
	sregs.cr0 = 1;
	MUST(ioctl(vcpu, KVM_SET_SREGS, &sregs));
	MUST(ioctl(vcpu, KVM_SET_REGS, &regs));
}

/* What a ring holds, the kernel frees after the process has gone. */
static void defer_teardown(int vm, int vcpu)
{
	struct io_uring ring;

	if (io_uring_queue_init(1, &ring, 0) == 0)
		io_uring_register_files(&ring, (int[]){ vm, vcpu }, 2);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: %s KERNEL ARGUMENTS", argv[0]);
	char *ram = map(RAM_SIZE + HUGE_PAGE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);

	ram += -(uintptr_t)ram % HUGE_PAGE;
	struct kvm_userspace_memory_region region = { .memory_size = RAM_SIZE, .userspace_addr = (uintptr_t)ram };
	int kvm = (int)MUST(open("/dev/kvm", O_RDWR));
	int vm = (int)MUST(ioctl(kvm, KVM_CREATE_VM, 0));

	MUST(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region));
	MUST(ioctl(vm, KVM_CREATE_IRQCHIP, 0));
	int vcpu = (int)MUST(ioctl(vm, KVM_CREATE_VCPU, 0));
	char *shared = map((size_t)MUST(ioctl(kvm, KVM_GET_VCPU_MMAP_SIZE, 0)), MAP_SHARED, vcpu);
	const struct kvm_run *run = (const struct kvm_run *)shared;

	set_up_vcpu(kvm, vcpu, load(ram, argv[1]));
	((uint64_t *)(ram + START_INFO))[3] = ARGUMENTS;
	snprintf(ram + ARGUMENTS, 4096, "%s", argv[2]);
	for (;;) {
		MUST(ioctl(vcpu, KVM_RUN, 0));
		if (run->exit_reason != KVM_EXIT_IO)
			errx(1, "the guest stopped for reason %u", run->exit_reason);
		if (run->io.port == I8042_COMMAND)
			break;
		if (run->io.port == SERIAL)
			MUST(write(STDOUT_FILENO, shared + run->io.data_offset, 1));
	}
	defer_teardown(vm, vcpu);
	return 0;
}
