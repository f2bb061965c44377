/* Uses each of the kernel's features that BusyBox cannot reach, and prints its name with "ok" or the error. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/bpf.h>
#include <linux/io_uring.h>
#include <linux/keyctl.h>
#include <linux/landlock.h>
#include <linux/userfaultfd.h>

#include "base/util.h"

static bool use_bpf(void)
{
	const struct bpf_insn allow[] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1 },
					  { .code = BPF_JMP | BPF_EXIT } };
	static union bpf_attr load, attach;

	load.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
	load.insn_cnt = ARRAY_SIZE(allow);
	load.insns = (uintptr_t)allow;
	load.license = (uintptr_t) "";
	attach.attach_bpf_fd = (uint32_t)syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	attach.target_fd = (uint32_t)open("/sys/fs/cgroup", O_RDONLY);
	attach.attach_type = BPF_CGROUP_DEVICE;
	return !syscall(SYS_bpf, BPF_PROG_ATTACH, &attach, sizeof(attach));
}

static bool use_fanotify(void)
{
	int fd = fanotify_init(FAN_NONBLOCK, O_RDONLY);
	struct fanotify_event_metadata event;

	return !fanotify_mark(fd, FAN_MARK_ADD, FAN_OPEN, AT_FDCWD, "/etc/passwd") &&
	       open("/etc/passwd", O_RDONLY) >= 0 && read(fd, &event, sizeof(event)) > 0;
}

static bool use_huge_pages(void)
{
	char *area = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char usage[4 * KIB] = "";

	if (madvise(area, 4 * MIB, MADV_HUGEPAGE) < 0)
		return false;
	area[2 * MIB] = 1;
	return read(open("/proc/self/smaps_rollup", O_RDONLY), usage, sizeof(usage) - 1) > 0 &&
	       strstr(usage, "AnonHugePages:      2048 kB");
}

static bool use_io_uring(void)
{
	return syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ 0 }) >= 0;
}

static bool use_keys(void)
{
	long key = syscall(SYS_add_key, "user", "name", "v", 1, KEY_SPEC_PROCESS_KEYRING);
	char value;

	return key >= 0 && syscall(SYS_keyctl, KEYCTL_READ, key, &value, 1) == 1;
}

static bool use_userfaultfd(void)
{
	return !ioctl((int)syscall(SYS_userfaultfd, 0), UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API });
}

static bool use_landlock(void)
{
	struct landlock_ruleset_attr rights = { .handled_access_fs = LANDLOCK_ACCESS_FS_READ_FILE };
	long ruleset = syscall(SYS_landlock_create_ruleset, &rights, sizeof(rights), 0);

	return ruleset >= 0 && !syscall(SYS_landlock_restrict_self, ruleset, 0) && open("/etc/passwd", O_RDONLY) < 0;
}

int main(void)
{
	static const struct {
		const char *name;
		bool (*use)(void);
	} features[] = {
		{ "bpf", use_bpf },           { "fanotify", use_fanotify }, { "huge-pages", use_huge_pages },
		{ "io_uring", use_io_uring }, { "keys", use_keys },         { "userfaultfd", use_userfaultfd },
		{ "landlock", use_landlock }, /* last, since it takes the files away */
	};

	for (size_t i = 0; i < ARRAY_SIZE(features); i++) {
		errno = 0;
		printf("%s %s\n", features[i].name, features[i].use() ? "ok" : strerror(errno));
	}
	return 0;
}
