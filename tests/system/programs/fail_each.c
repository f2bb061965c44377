/*
 * usage: fail_each boot|snapshot|restore KERNEL
 *
 * Builds a VM with every device again and again, and each time fails the next of its allocations and system calls.
 * After each round the process must hold exactly what it held before. It prints a line for each round: "refused CALL"
 * if the failure gave an error, and "survived CALL" if the library could do without.
 *
 * Allocations fail in our own malloc. System calls fail in the parent, which traces only the thread that builds. The
 * working folder holds the images "disk", "direct" and "pmem", and the network namespace has the tap "tap0".
 */
#include <err.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "jail/seccomp.h"
#include "tests/library/process.h"

#define SETTLE_NS (30 * NS_PER_S)
#define SYSCALL_STOP (SIGTRAP | 0x80)

/* Shared with the parent. */
static volatile struct {
	long countdown; /* the step at which this reaches 0 fails */
	char failed[48];
} * plan;

static _Thread_local bool building;
static atomic_long live_blocks;
static const char *kernel;

/* ---- Failing allocations ---- */

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

static bool step_fails(const char *name, unsigned long detail)
{
	if (plan->countdown <= 0 || --plan->countdown)
		return false;
	snprintf((char *)plan->failed, sizeof(plan->failed), detail ? "%s:%#lx" : "%s", name, detail);
	errno = ENOMEM;
	return true;
}

static bool allocation_fails(void)
{
	return building && step_fails("malloc", 0);
}

static void *counted(void *block)
{
	live_blocks += block != NULL;
	return block;
}

void *malloc(size_t size)
{
	return allocation_fails() ? NULL : counted(__libc_malloc(size));
}

void *calloc(size_t nmemb, size_t size)
{
	return allocation_fails() ? NULL : counted(__libc_calloc(nmemb, size));
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return allocation_fails() ? NULL : counted(__libc_memalign(alignment, size));
}

void *realloc(void *ptr, size_t size)
{
	if (!ptr)
		return malloc(size);
	return allocation_fails() ? NULL : __libc_realloc(ptr, size);
}

void free(void *ptr)
{
	live_blocks -= ptr != NULL;
	__libc_free(ptr);
}

/* ---- Failing system calls ---- */

/* The others cannot fail as we use them, or only give something back. write is only ever made to an eventfd. */
static bool can_fail(unsigned long number)
{
	static const unsigned long certain[] = { SYS_close,   SYS_munmap,        SYS_brk,          SYS_futex,
						 SYS_getpid,  SYS_gettid,        SYS_tgkill,       SYS_rt_sigprocmask,
						 SYS_write,   SYS_clock_gettime, SYS_timer_delete, SYS_unlink,
						 SYS_unlinkat };

	for (size_t i = 0; i < ARRAY_SIZE(certain); i++) {
		if (certain[i] == number)
			return false;
	}
	return true;
}

/* A call with the number -1 is skipped, and returns what is in rax. */
static void intercept(pid_t child)
{
	struct user_regs_struct registers;

	if (ptrace(PTRACE_GETREGS, child, NULL, &registers) < 0)
		err(EXIT_FAILURE, "cannot read the registers");
	if (registers.rax != (unsigned long)-ENOSYS || !can_fail(registers.orig_rax) ||
	    !step_fails(seccomp_call_name((int)registers.orig_rax),
			registers.orig_rax == SYS_ioctl ? (uint32_t)registers.rsi : 0))
		return;
	registers.orig_rax = (unsigned long)-1;
	registers.rax = (unsigned long)-ENOMEM;
	if (ptrace(PTRACE_SETREGS, child, NULL, &registers) < 0)
		err(EXIT_FAILURE, "cannot fail a call");
}

/* The child stops itself when it has set a countdown. Returns its exit status. */
static int trace(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
		long signal = WSTOPSIG(status);

		if (signal == SIGSTOP)
			ptrace(PTRACE_SETOPTIONS, child, NULL, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
		if (signal == SYSCALL_STOP)
			intercept(child);
		if (signal == SIGSTOP || signal == SYSCALL_STOP)
			signal = 0;
		ptrace(plan->countdown > 0 ? PTRACE_SYSCALL : PTRACE_CONT, child, NULL, signal);
	}
	if (!WIFEXITED(status))
		errx(EXIT_FAILURE, "signal %d after a failed %s", WTERMSIG(status), plan->failed);
	return WEXITSTATUS(status);
}

/* ---- What is built ---- */

#define TRY(call)                                                                                                      \
	do {                                                                                                           \
		int result_ = (call);                                                                                  \
		if (result_ < 0)                                                                                       \
			return result_;                                                                                \
	} while (0)
#define SIZED(type, ...) (&(struct type){ .size = sizeof(struct type), __VA_ARGS__ })

static int boot(struct vmm **vm, struct vmm_error *error)
{
	TRY(vmm_create(NULL, vm, error));
	TRY(vmm_set_machine(*vm, SIZED(vmm_machine, .mem_size_mib = 32, .vcpu_count = 2, .track_dirty_pages = true),
			    error));
	TRY(vmm_set_boot(*vm,
			 SIZED(vmm_boot, .kernel_image_path = kernel, .initrd_path = "disk", .boot_args = "mode=idle"),
			 error));
	TRY(vmm_set_serial(*vm, SIZED(vmm_serial, .serial_out_path = "console", .output_fd = -1, .input_fd = 0),
			   error));
	TRY(vmm_set_drive(*vm, SIZED(vmm_drive, .drive_id = "a", .path_on_host = "disk", .ephemeral = true), error));
	TRY(vmm_set_drive(
		*vm,
		SIZED(vmm_drive, .drive_id = "b", .path_on_host = "direct", .direct = true, .io_engine = VMM_IO_SYNC),
		error));
	TRY(vmm_set_net(*vm, SIZED(vmm_net, .iface_id = "n", .host_dev_name = "tap0"), error));
	TRY(vmm_set_mmds(*vm, SIZED(vmm_mmds, .network_interfaces = "n", .ipv4_address = "169.254.77.77", .version = 2),
			 error));
	TRY(vmm_set_vsock(*vm, SIZED(vmm_vsock, .uds_path = "vsock", .guest_cid = 3), error));
	TRY(vmm_set_entropy(*vm, SIZED(vmm_entropy), error));
	TRY(vmm_set_balloon(*vm, SIZED(vmm_balloon), error));
	TRY(vmm_set_pmem(*vm, SIZED(vmm_pmem, .id = "p", .path_on_host = "pmem"), error));
	return vmm_start(*vm, error);
}

static struct vmm *paused;

static int snapshot(UNUSED struct vmm **vm, struct vmm_error *error)
{
	return vmm_snapshot_create(paused, SIZED(vmm_save_request, .snapshot_path = "state", .mem_file_path = "memory"),
				   error);
}

static int restore(struct vmm **vm, struct vmm_error *error)
{
	TRY(vmm_create(NULL, vm, error));
	return vmm_snapshot_load(
		*vm, SIZED(vmm_load_request, .snapshot_path = "state", .backend_path = "memory", .resume_vm = true),
		error);
}

/* ---- What is held ---- */

struct holdings {
	long blocks, mapped_kib, descriptors, threads, files;
};

static struct holdings holdings(void)
{
	struct holdings held = { .descriptors = proc_entries("/proc/self/fd"),
				 .threads = proc_entries("/proc/self/task"),
				 .files = proc_entries(".") };
	FILE *sizes = fopen("/proc/self/statm", "re");
	char line[128];

	if (!sizes || !fgets(line, sizeof(line), sizes))
		err(EXIT_FAILURE, "/proc/self/statm");
	fclose(sizes);
	/* All but the heap, whose blocks are counted. */
	held.mapped_kib = 4 * strtol(line, NULL, 10) - (long)(align_up(mallinfo2().arena, PAGE_BYTES) / KIB);
	held.blocks = live_blocks;
	return held;
}

/* A thread that has been joined stays in /proc a little longer. */
static void expect_holdings(struct holdings before)
{
	uint64_t deadline = clock_now() + SETTLE_NS;
	struct holdings now;

	while ((now = holdings()).threads != before.threads && clock_now() < deadline)
		usleep(1000);
	if (memcmp(&now, &before, sizeof(now)) != 0)
		errx(EXIT_FAILURE, "a failed %s leaked %ld blocks, %ld KiB, %ld descriptors, %ld threads and %ld files",
		     plan->failed, now.blocks - before.blocks, now.mapped_kib - before.mapped_kib,
		     now.descriptors - before.descriptors, now.threads - before.threads, now.files - before.files);
}

/* ---- The rounds ---- */

typedef int scenario_t(struct vmm **vm, struct vmm_error *error);

/* Returns false if the scenario has fewer steps. Step 0 fails nothing. */
static bool run_round(scenario_t *scenario, long step)
{
	struct vmm_error error = { 0 };
	struct vmm *vm = NULL;
	bool failed;
	int result;

	plan->failed[0] = '\0';
	plan->countdown = step;
	syscall(SYS_tkill, gettid(), SIGSTOP);
	building = true;
	result = scenario(&vm, &error);
	building = false;
	plan->countdown = 0;
	vmm_destroy(vm);
	/* The state file then waits under its temporary name, which the next snapshot clears. */
	if (result < 0 && strstr(error.message, "has replaced the old one") && snapshot(NULL, NULL) < 0)
		errx(EXIT_FAILURE, "no snapshot can follow a failed %s", plan->failed);

	failed = plan->failed[0];
	if (result < 0 && !(failed && error.message[0]))
		errx(EXIT_FAILURE, "error %d, \"%s\", after a failed \"%s\"", result, error.message, plan->failed);
	if (failed)
		printf("%s %s %s\n", result < 0 ? "refused" : "survived", plan->failed, error.message);
	return failed;
}

static void run_rounds(const char *name)
{
	scenario_t *scenario = strcmp(name, "boot") == 0 ? boot : strcmp(name, "restore") == 0 ? restore : snapshot;
	struct vmm_error error;
	struct holdings before = holdings();
	long threads = before.threads;

	if (scenario != boot && (boot(&paused, &error) || vmm_pause(paused, &error) || snapshot(NULL, &error)))
		errx(EXIT_FAILURE, "%s", error.message);
	if (scenario == restore)
		vmm_destroy(paused);

	/* The C library keeps some things from their first use on. */
	run_round(scenario, 0);
	before = holdings();
	if (scenario != snapshot)
		before.threads = threads;
	for (long step = 1; run_round(scenario, step); step++)
		expect_holdings(before);
	expect_holdings(before);
}

int main(int argc, char **argv)
{
	static char output[BUFSIZ];
	pid_t child;

	if (argc != 3)
		errx(EXIT_FAILURE, "usage: fail_each boot|snapshot|restore KERNEL");
	kernel = argv[2];
	setvbuf(stdout, output, _IOLBF, sizeof(output));
	mallopt(M_MMAP_MAX, 0);
	plan = mmap(NULL, sizeof(*plan), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	child = plan == MAP_FAILED ? -1 : fork();
	if (child < 0)
		err(EXIT_FAILURE, "cannot start the child");
	if (child)
		return trace(child);
	if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) < 0)
		err(EXIT_FAILURE, "cannot be traced");
	run_rounds(argv[1]);
	return EXIT_SUCCESS;
}
