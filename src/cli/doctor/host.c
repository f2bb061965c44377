/* What every VM needs. Each check tries the thing itself where it can, since a container or a policy may forbid
 * what the kernel has. */
#include <cpuid.h>
#include <elf.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/landlock.h"
#include "cli/doctor/internal.h"

#define CPUID_VMX BIT(5) /* leaf 1, ECX */
#define CPUID_SVM BIT(2) /* leaf 0x80000001, ECX */
#define GUEST_ADDRESS (2 * MIB)
#define GUEST_WAIT_MS 10000

/* Returns a file that holds the least of kernels: it resets the machine. */
static int make_kernel(struct vmm_error *error)
{
	struct image {
		Elf64_Ehdr header;
		Elf64_Phdr segment;
		uint8_t code[8];
	};
	static const struct image image = {
		.header = {
			.e_ident = { ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT },
			.e_type = ET_EXEC,
			.e_machine = EM_X86_64,
			.e_version = EV_CURRENT,
			.e_entry = GUEST_ADDRESS,
			.e_phoff = offsetof(struct image, segment),
			.e_ehsize = sizeof(image.header),
			.e_phentsize = sizeof(image.segment),
			.e_phnum = 1,
		},
		.segment = {
			.p_type = PT_LOAD,
			.p_flags = PF_R | PF_X,
			.p_offset = offsetof(struct image, code),
			.p_vaddr = GUEST_ADDRESS,
			.p_paddr = GUEST_ADDRESS,
			.p_filesz = sizeof(image.code),
			.p_memsz = sizeof(image.code),
		},
		.code = { 0xb0, 0xfe, 0xe6, 0x64, 0xf4 }, /* mov $0xfe, %al; out %al, $0x64; hlt */
	};
	AUTO_CLOSE int fd = memfd_create("kernel", MFD_CLOEXEC);

	if (fd < 0 || fd_write_all(fd, &image, sizeof(image)) < 0)
		return error_errno(error, "cannot make a guest to try");
	return fd_take(&fd);
}

static int check_kvm(struct vmm_error *error)
{
	AUTO_CLOSE int kernel = make_kernel(error);
	char path[32];
	struct vmm_boot boot = { .size = sizeof(boot), .kernel_image_path = path };
	struct vmm_exit end;
	struct vmm *vm = NULL;
	int result = kernel < 0 ? kernel : vmm_create(NULL, &vm, error);

	snprintf(path, sizeof(path), "/proc/self/fd/%d", kernel);
	if (!result)
		result = vmm_set_boot(vm, &boot, error);
	if (!result)
		result = vmm_start(vm, error);
	if (!result && vmm_wait(vm, GUEST_WAIT_MS, &end) < 0)
		result = error_set(error, ETIMEDOUT, "a guest of two instructions did not finish");
	if (!result && end.reason != VMM_EXIT_REBOOT)
		result = error_set(error, EIO, "a guest of two instructions failed: %.400s", end.message);
	vmm_destroy(vm);
	return result;
}

static bool cpu_has(unsigned int leaf, uint64_t ecx_bit)
{
	unsigned int eax, ebx, ecx, edx;

	return __get_cpuid(leaf, &eax, &ebx, &ecx, &edx) && (ecx & ecx_bit);
}

bool cpu_has_vmx(void)
{
	return cpu_has(1, CPUID_VMX);
}

bool cpu_has_svm(void)
{
	return cpu_has(0x80000001, CPUID_SVM);
}

static int check_processor(struct vmm_error *error)
{
	if (cpu_has_vmx() || cpu_has_svm())
		return 0;
	return error_set(
		error, ENODEV,
		"the processor shows neither VT-x nor AMD-V, and a software-only KVM cannot boot Linux; "
		"turn virtualisation on in the firmware or, if this is a VM, nested virtualisation on its host");
}

static int check_seccomp(struct vmm_error *error)
{
	if (syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(uint32_t){ SECCOMP_RET_TRAP }) == 0)
		return 0;
	return error_set(error, ENOSYS, "use a host kernel with CONFIG_SECCOMP_FILTER=y, or pass --no-seccomp");
}

static int check_io_uring(struct vmm_error *error)
{
	AUTO_CLOSE int ring = (int)syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ 0 });

	if (ring >= 0)
		return 0;
	return error_set(error, ENOSYS,
			 "%s, so disks are slower; run: sudo sysctl kernel.io_uring_disabled=0, "
			 "and in a container allow io_uring in its seccomp profile",
			 error_text(error_number()));
}

static int check_tun(struct vmm_error *error)
{
	if (access("/dev/net/tun", R_OK | W_OK) == 0)
		return 0;
	return error_set(error, ENODEV, "/dev/net/tun: %s, so guests can have no tap; run: sudo modprobe tun",
			 error_text(error_number()));
}

static int check_userfaultfd(struct vmm_error *error)
{
	AUTO_CLOSE int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC);

	if (fd >= 0 || access("/dev/userfaultfd", R_OK | W_OK) == 0)
		return 0;
	return error_set(error, EPERM,
			 "snapshots cannot use the Uffd backend; run: sudo setfacl -m u:$USER:rw /dev/userfaultfd");
}

/* Until 6.12 KVM moves a new thread of its own into each VM's cgroups, and from 6.0 on such a move waits for RCU. */
static int check_cgroup_moves(struct vmm_error *error)
{
	struct utsname host;

	if (uname(&host) < 0 || strverscmp(host.release, "6.0") < 0 || strverscmp(host.release, "6.12") >= 0 ||
	    file_holds("/sys/module/kvm/parameters/nx_huge_pages", "never") ||
	    file_holds("/proc/self/mounts", "favordynmods"))
		return 0;
	return error_set(error, ENOTSUP,
			 "on this kernel each VM waits milliseconds while KVM moves a thread into its cgroup; "
			 "run: sudo mount -o remount,favordynmods /sys/fs/cgroup");
}

static int check_huge_pages(struct vmm_error *error)
{
	static const char path[] = "/sys/kernel/mm/transparent_hugepage/enabled";

	if (file_holds(path, "[always]") || file_holds(path, "[madvise]"))
		return 0;
	return error_set(error, ENOTSUP, "they are off, so guests boot more slowly; run: echo madvise | sudo tee %s",
			 path);
}

static int check_landlock(struct vmm_error *error)
{
	if (landlock_version())
		return 0;
	return error_set(error, ENOSYS,
			 "a --no-api VM keeps its access to files; add landlock to the host kernel's lsm= argument");
}

bool examine_host(void)
{
	const struct check checks[] = {
		{ "hardware virtualisation", check_processor, true },
		{ "KVM", check_kvm, true },
		{ "seccomp", check_seccomp, true },
		{ "io_uring", check_io_uring, false },
		{ "tap devices", check_tun, false },
		{ "userfaultfd", check_userfaultfd, false },
		{ "transparent huge pages", check_huge_pages, false },
		{ "Landlock", check_landlock, false },
		{ "cgroups", check_cgroup_moves, false },
	};

	return report_checks(checks, ARRAY_SIZE(checks));
}
