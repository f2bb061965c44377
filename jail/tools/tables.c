/*
 * Every system call that the VMM may make, by kind of thread, each with its reason. compile.c turns this into BPF and
 * into docs/seccomp.md.
 *
 * The vCPU and IO threads face the guest, so they are held to the least: they can name no file, start no program or
 * thread, map no code and signal no other process. Where the C library makes a call that it can do without, the call
 * fails instead of being allowed.
 */
#include "jail/tools/tables.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/futex.h>
#include <linux/if_tun.h>
#include <linux/io_uring.h>
#include <linux/kvm.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/pagemap.h"
#include "jail/program.h"

/* What C libraries newer than the build's headers use. struct termios2 has 44 bytes, and clashes with <termios.h>. */
#undef TCGETS2
#undef TCSETS2
#define TCGETS2 _IOR('T', 0x2A, char[44])
#define TCSETS2 _IOW('T', 0x2B, char[44])
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif
#ifndef MAP_DROPPABLE
#define MAP_DROPPABLE 0x08
#endif

/* clang-format off */
#define IS(argument, value) { argument, UINT32_MAX, (uint32_t)(value), #value }
#define LACKS(argument, bits) { argument, bits, 0, "no " #bits }
#define MASKED(argument, mask, value) { argument, (uint32_t)(mask), (uint32_t)(value), #value }
#define OWN_PROCESS(argument) { argument, UINT32_MAX, PROGRAM_OWN_PID, "this process" }

#define ALLOW(name, why, ...) { .call = #name, .reason = why, __VA_OPT__(.conditions = { __VA_ARGS__ }) }
#define REFUSE(name, code, why, ...) { .call = #name, .reason = why, .refusal = code, __VA_OPT__(.conditions = { __VA_ARGS__ }) }
#define IOCTL(request, why) ALLOW(ioctl, why, { 1, UINT32_MAX, (uint32_t)(request), #request })
#define IOCTL_FAMILY(type, why) ALLOW(ioctl, why, { 1, 0xff00, (type) << 8, "any of " #type })
#define FUTEX(operation, why) ALLOW(futex, why, { 1, (uint32_t)FUTEX_CMD_MASK, operation, #operation })
#define END { 0 }

/* Sockets, the loop's descriptors and files alike are reached only through descriptors that are already open. */
static const struct rule every_thread[] = {
	ALLOW(write, "the log, eventfds, the console and sockets"),
	ALLOW(writev, "scattered frames and streams; the C library's last words"),
	FUTEX(FUTEX_WAIT, "waiting for another thread"),
	FUTEX(FUTEX_WAKE, "waking another thread"),
	FUTEX(FUTEX_WAIT_BITSET, "condition variables, and joining a thread"),
	ALLOW(ppoll, "waiting for the console's or the log's reader, or for the page-fault handler's end"),
	ALLOW(tgkill, "interrupting a vCPU, or having the main thread end the process", OWN_PROCESS(0)),
	ALLOW(clock_gettime, "hosts whose clock has no vDSO"),
	ALLOW(rt_sigreturn, "the end of a signal handler"),
	ALLOW(exit_group, "the end of the process"),
	END,
};

static const struct rule other_threads[] = {
	ALLOW(exit, "the end of the thread"),
	ALLOW(madvise, "an ending thread drops its stack; the balloon frees private memory", IS(2, MADV_DONTNEED)),
	END,
};

/* With these refused, abort ends in a fault, which is reported as a crash and not as a violation. */
static const struct rule dispensable[] = {
	REFUSE(restart_syscall, EINTR, "after SIGSTOP and SIGCONT a timed wait ends early"),
	REFUSE(rt_sigprocmask, EPERM, "tried by an ending thread and by abort"),
	REFUSE(rt_sigaction, EPERM, "tried by abort"),
	REFUSE(getpid, EPERM, "tried by abort"),
	REFUSE(gettid, EPERM, "tried by abort"),
	END,
};

static const struct rule failed_abort[] = {
	REFUSE(tgkill, EPERM, "tried by abort, with what getpid gave it", IS(0, -EPERM)),
	END,
};

static const struct rule no_heap[] = {
	REFUSE(mmap, ENOMEM, "tried before an abort, to keep its message", IS(2, PROT_READ | PROT_WRITE),
	       IS(3, MAP_PRIVATE | MAP_ANONYMOUS)),
	END,
};

static const struct rule vcpu[] = {
	IOCTL(KVM_RUN, "running the guest"),
	IOCTL(KVM_GET_MP_STATE, "telling whether the guest has halted for good"),
	IOCTL(KVM_GET_VCPU_EVENTS, "the same"),
	IOCTL(KVM_GET_REGS, "the same, and reporting a crash"),
	END,
};

static const struct rule event_loop[] = {
	ALLOW(epoll_wait, "the event loop"),
	ALLOW(timerfd_settime, "rate limiters and other timers"),
	ALLOW(io_uring_enter, "disk requests, on a ring that is restricted to them"),
	END,
};

static const struct rule io[] = {
	ALLOW(epoll_ctl, "the event loop"),
	ALLOW(read, "eventfds, the console's input and sockets"),
	ALLOW(readv, "frames and streams, straight into the guest's buffers"),
	ALLOW(socket, "a vsock connection from the guest", IS(0, AF_UNIX), MASKED(1, 0xf, SOCK_STREAM)),
	ALLOW(connect, "the same"),
	ALLOW(accept4, "a vsock connection from the host"),
	ALLOW(shutdown, "half-closing a connection"),
	ALLOW(close, "the end of a connection"),
	ALLOW(getrandom, "the entropy device"),
	REFUSE(mmap, ENOMEM, "tried by getrandom from glibc 2.41 on, which then makes the system call",
	       IS(2, PROT_READ | PROT_WRITE), IS(3, MAP_DROPPABLE | MAP_ANONYMOUS)),
	ALLOW(mmap, "the balloon frees memory that came from a snapshot's file", IS(2, PROT_READ | PROT_WRITE),
	      IS(3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE)),
	ALLOW(madvise, "that memory stays out of children", IS(2, MADV_DONTFORK)),
	ALLOW(madvise, "and out of core dumps", IS(2, MADV_DONTDUMP)),
	IOCTL(TUNSETOFFLOAD, "the tap follows the features that the guest accepts"),
	END,
};

static const struct rule worker[] = {
	ALLOW(preadv, "disk reads without io_uring"),
	ALLOW(preadv2, "those of them that are cached"),
	ALLOW(fadvise64, "starting the others side by side", IS(3, POSIX_FADV_WILLNEED)),
	ALLOW(pwritev, "disk writes"),
	ALLOW(fdatasync, "disk flushes"),
	ALLOW(fallocate, "discarding and zeroing"),
	ALLOW(close, "giving up on a page-fault handler that dies during the restore"),
	END,
};

/* What the control thread needs to look at a share's open files for a snapshot. */
static const struct rule share_paths[] = {
	ALLOW(openat2, "finding a directory beneath a share"),
	END,
};

static const struct rule share[] = {
	ALLOW(epoll_wait, "the share's event loop"),
	ALLOW(timerfd_settime, "the same"),
	ALLOW(openat, "a file in such a directory"),
	ALLOW(close, "the end of a file"),
	ALLOW(fcntl, "reaching a file that has lost its name", IS(1, F_DUPFD_CLOEXEC)),
	ALLOW(statx, "attributes"),
	ALLOW(fstatfs, "free space, and keeping out of /proc"),
	ALLOW(getdents64, "directories"),
	ALLOW(readlinkat, "links"),
	ALLOW(lseek, "directories and holes"),
	ALLOW(preadv, "data, straight into the guest's buffers"),
	ALLOW(pwritev2, "and out of them"),
	ALLOW(copy_file_range, "copies within the share"),
	ALLOW(ftruncate, "sizes"),
	ALLOW(fallocate, "space and holes"),
	ALLOW(fsync, "flushes"),
	ALLOW(fdatasync, "the same"),
	ALLOW(syncfs, "the same"),
	ALLOW(mkdirat, "names"),
	ALLOW(symlinkat, "the same"),
	ALLOW(linkat, "the same, never through a link", IS(4, 0)),
	ALLOW(unlinkat, "the same"),
	ALLOW(renameat, "the same"),
	ALLOW(renameat2, "the same", LACKS(4, RENAME_WHITEOUT)),
	ALLOW(mknodat, "files, FIFOs and sockets, but no device", MASKED(2, S_IFMT, S_IFREG)),
	ALLOW(mknodat, "the same", MASKED(2, S_IFMT, S_IFIFO)),
	ALLOW(mknodat, "the same", MASKED(2, S_IFMT, S_IFSOCK)),
	ALLOW(fchownat, "owners"),
	ALLOW(fchmodat2, "modes"),
	ALLOW(fchmod, "modes, before Linux 6.6"),
	ALLOW(fchmodat, "the same"),
	ALLOW(utimensat, "times"),
	ALLOW(fgetxattr, "extended attributes"),
	ALLOW(fsetxattr, "the same"),
	ALLOW(flistxattr, "the same"),
	ALLOW(fremovexattr, "the same"),
	ALLOW(sched_getaffinity, "malloc counts the processors before it makes many heaps"),
	END,
};

static const struct rule share_refused[] = {
	REFUSE(read, EPERM, "where there is no Landlock, malloc can open settings in /proc and /sys"),
	END,
};

static const struct rule heap[] = {
	ALLOW(brk, "malloc"),
	ALLOW(mmap, "malloc, and mapping memory and files, but never as code", LACKS(2, PROT_EXEC)),
	ALLOW(mprotect, "malloc and guard pages", LACKS(2, PROT_EXEC)),
	ALLOW(mremap, "realloc"),
	ALLOW(munmap, "free"),
	REFUSE(prctl, EINVAL, "from glibc 2.39 on, a setting has malloc name its mappings", IS(0, PR_SET_VMA)),
	ALLOW(sysinfo, "qsort asks how much memory the host has, and a snapshot whether it has swap"),
	END,
};

/* libmicrohttpd, driven from a loop of ours. */
static const struct rule http[] = {
	ALLOW(poll, "waiting for clients and events"),
	ALLOW(epoll_wait, "the same"),
	ALLOW(epoll_ctl, "the same"),
	ALLOW(read, "eventfds, signals and files"),
	ALLOW(recvfrom, "requests"),
	ALLOW(sendto, "replies"),
	ALLOW(sendmsg, "replies; handing memory to a page-fault handler"),
	ALLOW(setsockopt, "libmicrohttpd tries TCP's options on every socket"),
	ALLOW(getsockopt, "the same"),
	ALLOW(shutdown, "the end of a connection"),
	ALLOW(close, "the end of a connection or a file"),
	ALLOW(socketpair, "connections to the guest", IS(0, AF_UNIX)),
	ALLOW(fcntl, "descriptors' flags", IS(1, F_GETFL)),
	ALLOW(fcntl, "the same", IS(1, F_SETFL)),
	ALLOW(fcntl, "the same", IS(1, F_GETFD)),
	ALLOW(fcntl, "the same", IS(1, F_SETFD)),
	ALLOW(getrandom, "tokens, ids and temporary names"),
	END,
};

static const struct rule no_files[] = {
	REFUSE(openat, EACCES, "free reads a setting from /proc before it shrinks a thread's heap"),
	END,
};

static const struct rule main_thread[] = {
	ALLOW(accept4, "clients"),
	ALLOW(epoll_create1, "event loops; the HTTP server starts at its first client"),
	ALLOW(openat, "snapshots, and a drive's new image"),
	ALLOW(newfstatat, "sizes and kinds of files"),
	ALLOW(fstat, "the same"),
	ALLOW(statx, "the same"),
	ALLOW(lseek, "finding holes"),
	ALLOW(pread64, "snapshots"),
	ALLOW(pwrite64, "the same"),
	ALLOW(ftruncate, "the same"),
	ALLOW(fallocate, "the same"),
	ALLOW(fchmod, "the same"),
	ALLOW(fchown, "the same"),
	ALLOW(fsync, "a snapshot is on the disk before it takes its name"),
	ALLOW(fdatasync, "the same"),
	ALLOW(linkat, "the same"),
	ALLOW(rename, "the same"),
	ALLOW(sync_file_range, "a snapshot asks whether an ephemeral drive has lost a write"),
	ALLOW(readlink, "a snapshot's path may be a link"),
	ALLOW(unlink, "removing sockets and unfinished files"),
	ALLOW(flock, "the lock on a drive's image"),
	ALLOW(getrlimit, "whether a copy of a drive or of memory may be that large", IS(0, RLIMIT_FSIZE)),
	ALLOW(fcntl, "the library keeps its own descriptors", IS(1, F_DUPFD_CLOEXEC)),
	ALLOW(madvise, "guest memory and malloc"),
	ALLOW(mincore, "finding the pages that a snapshot needs"),
	IOCTL(PAGEMAP_SCAN_REQUEST, "finding the pages that a clone has written"),
	ALLOW(io_uring_register, "a drive's new image", IS(1, IORING_REGISTER_FILES_UPDATE)),
	ALLOW(timer_delete, "the end of the watch for a power-off"),
	IOCTL_FAMILY(KVMIO, "pausing, and saving the machine's state"),
	ALLOW(fcntl, "a line of metrics goes into a FIFO whole or not at all", IS(1, F_GETPIPE_SZ)),
	IOCTL(FIONREAD, "the same"),
	ALLOW(getsockname, "libmicrohttpd asks what kind of listener it has"),
	IOCTL(BLKGETSIZE64, "the size of a block device"),
	IOCTL(FICLONERANGE, "copying a file by reflink"),
	IOCTL(TCGETS, "the terminal's settings"),
	IOCTL(TCSETS, "restoring the terminal"),
	IOCTL(TCGETS2, "those two, from glibc 2.42 on"),
	IOCTL(TCSETS2, "the same"),
	IOCTL(TIOCGPGRP, "telling whether the terminal is ours"),
	ALLOW(getpgrp, "the same"),
	ALLOW(rt_sigaction, "ending by the signal that was sent"),
	ALLOW(rt_sigprocmask, "the same"),
	ALLOW(getpid, "the same"),
	ALLOW(gettid, "the same"),
	ALLOW(restart_syscall, "going on after SIGSTOP and SIGCONT"),
	END,
};

/* What a main thread needs to fork its VM. */
static const struct rule forking[] = {
	ALLOW(fstatfs, "whether a copy of a drive leaves room"),
	ALLOW(memfd_create, "a fork's memory and state; a sandbox's disk, while it is being formatted"),
	ALLOW(fcntl, "sealing them", IS(1, F_ADD_SEALS)),
	END,
};

/* What a main thread needs to find the files that a sandbox or a share is given. */
static const struct rule host_paths[] = {
	ALLOW(getcwd, "a relative path to a root, a share or a copy"),
	ALLOW(faccessat2, "a root's path that ends with a slash; whether bases can be kept"),
	END,
};

static const struct rule run[] = {
	ALLOW(eventfd2, "starting a command or a copy"),
	ALLOW(pipe2, "a detached command's output"),
	ALLOW(socket, "another connection to a named VM", IS(0, AF_UNIX)),
	ALLOW(connect, "the same"),
	ALLOW(recvmsg, "the same"),
	ALLOW(fcntl, "reading why it has failed", IS(1, F_OFD_GETLK)),
	ALLOW(wait4, "the end of passt, and of the process that renames what was copied out"),
	IOCTL(TIOCGWINSZ, "the terminal's size"),
	ALLOW(dup2, "a detached VM lets go of the caller's streams"),
	ALLOW(chdir, "and of the caller's folder"),
	END,
};

/* The process that `vmm image` starts to read a source. */
static const struct rule image[] = {
	ALLOW(read, "the source"),
	ALLOW(pread64, "the source, and moving data within the image"),
	ALLOW(lseek, "passing over data and holes"),
	ALLOW(newfstatat, "sizes and kinds of files"),
	ALLOW(fstat, "the same"),
	ALLOW(fcntl, "opening a member of a tarball", IS(1, F_DUPFD_CLOEXEC)),
	ALLOW(close, "the end of a file"),
	ALLOW(pwrite64, "the image"),
	ALLOW(ftruncate, "the same"),
	ALLOW(fallocate, "keeping its holes"),
	ALLOW(madvise, "malloc"),
	END,
};

static const struct rule image_tarball[] = {
	REFUSE(openat, EACCES, "libarchive has the C library look for character sets"),
	END,
};

static const struct rule image_directory[] = {
	ALLOW(openat, "reading files, which Landlock keeps to the source", LACKS(2, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)),
	ALLOW(getdents64, "directories"),
	ALLOW(readlinkat, "links"),
	ALLOW(readlink, "finding a member of an OCI layout"),
	ALLOW(faccessat2, "the same"),
	ALLOW(fcntl, "opening that member", IS(1, F_SETFL)),
	ALLOW(flistxattr, "extended attributes"),
	ALLOW(fgetxattr, "the same"),
	END,
};

static const struct rule new_threads[] = {
	ALLOW(clone, "threads, but no process and no namespace",
	      MASKED(0, CLONE_THREAD | CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNET, CLONE_THREAD)),
	REFUSE(clone3, ENOSYS, "a filter cannot see its flags; the C library falls back on clone"),
	ALLOW(rseq, "a new thread"),
	ALLOW(set_robust_list, "the same"),
	ALLOW(madvise, "its stack's guard page, from glibc 2.42 on", IS(2, MADV_GUARD_INSTALL)),
	ALLOW(prctl, "a thread's name", IS(0, PR_SET_NAME)),
	END,
};

/* The thread that watches over a sandbox, and the threads that it starts for commands and copies. */
static const struct rule sandbox[] = {
	ALLOW(poll, "waiting for the agent"),
	ALLOW(read, "a command's input, files, the console and eventfds"),
	ALLOW(recvfrom, "the agent's messages, and the host's routes"),
	ALLOW(sendto, "the same"),
	ALLOW(socketpair, "a connection to the agent", IS(0, AF_UNIX)),
	ALLOW(fcntl, "the same", IS(1, F_SETFL)),
	ALLOW(close, "the end of a connection or a file"),
	ALLOW(newfstatat, "the kind of a stream or a file"),
	ALLOW(fstat, "the same"),
	ALLOW(timer_create, "a tick bounds a blocking write to the caller's streams"),
	ALLOW(timer_settime, "the same"),
	ALLOW(timer_delete, "the same"),
	ALLOW(rt_sigprocmask, "a new thread"),
	ALLOW(getpid, "the same"),
	ALLOW(gettid, "the same"),
	ALLOW(sched_getaffinity, "malloc counts the processors"),
	ALLOW(getrandom, "malloc's first use on a thread"),
	ALLOW(restart_syscall, "going on after SIGSTOP and SIGCONT"),
	END,
};

static const struct rule sandbox_files[] = {
	ALLOW(openat, "copying files, within what Landlock allows"),
	ALLOW(fcntl, "copying files in", IS(1, F_GETFL)),
	ALLOW(fcntl, "the same", IS(1, F_SETFD)),
	ALLOW(getdents64, "the same"),
	ALLOW(readlinkat, "the same"),
	ALLOW(pread64, "the same"),
	ALLOW(lseek, "finding their holes"),
	ALLOW(mkdirat, "copying files out"),
	ALLOW(symlinkat, "the same"),
	ALLOW(pwrite64, "the same"),
	ALLOW(ftruncate, "the same"),
	ALLOW(fchmod, "the same"),
	ALLOW(fchmodat, "the same"),
	ALLOW(utimensat, "the same"),
	ALLOW(renameat, "the same"),
	ALLOW(unlinkat, "the same"),
	ALLOW(statx, "a mirror stops at mount points"),
	ALLOW(flock, "sparing volumes", IS(1, LOCK_SH | LOCK_NB)),
	END,
};

/* The main thread of a process that serves a sandbox on its API. */
static const struct rule sandbox_control[] = {
	ALLOW(eventfd2, "starting a command or a copy"),
	ALLOW(mkdirat, "a template's folder"),
	ALLOW(unlinkat, "the same, if the template cannot be made"),
	END,
};

/* The main thread of a process that stands for a container's on the host. */
static const struct rule container[] = {
	ALLOW(eventfd2, "starting the command"),
	ALLOW(madvise, "the same", IS(2, MADV_NOHUGEPAGE)),
	ALLOW(fcntl, "the same", IS(1, F_DUPFD_CLOEXEC)),
	IOCTL(TIOCGWINSZ, "the terminal's size"),
	ALLOW(accept4, "the runtime's other processes"),
	ALLOW(sendmsg, "giving them a connection to the agent"),
	ALLOW(lseek, "removing a torn log line", IS(2, SEEK_CUR)),
	ALLOW(ftruncate, "the same"),
	ALLOW(rt_sigaction, "ending by the signal that was sent"),
	END,
};

static const struct rule starting[] = {
	ALLOW(recvmsg, "taking a fork from its parent"),
	ALLOW(fcntl, "reading why a named parent has failed", IS(1, F_OFD_GETLK)),
	ALLOW(pipe2, "a sandbox's console"),
	ALLOW(access, "asking whether the host has huge pages for a sandbox"),
	IOCTL(SIOCGIFINDEX, "and whether its tap exists"),
	ALLOW(prctl, "a thread's name", IS(0, PR_GET_NAME)),
	ALLOW(prctl, "further filters", IS(0, PR_SET_NO_NEW_PRIVS)),
	ALLOW(seccomp, "the same", IS(0, SECCOMP_SET_MODE_FILTER)),
	ALLOW(landlock_create_ruleset, "giving up the filesystem"),
	ALLOW(landlock_add_rule, "the same"),
	ALLOW(landlock_restrict_self, "the same"),
	ALLOW(sched_getaffinity, "counting the host's processors"),
	ALLOW(geteuid, "whether a share can give files their real owners"),
	ALLOW(prlimit64, "how many descriptors a share may use", IS(0, 0), IS(1, RLIMIT_NOFILE)),
	ALLOW(eventfd2, "kicks, interrupts and wake-ups"),
	ALLOW(timerfd_create, "their timers"),
	ALLOW(timer_create, "the watch for a power-off"),
	ALLOW(timer_settime, "the same"),
	ALLOW(io_uring_setup, "the disks' ring"),
	ALLOW(io_uring_register, "restricting it"),
	ALLOW(socket, "the API's and vsock's listeners, and the page-fault handler", IS(0, AF_UNIX)),
	ALLOW(bind, "listeners"),
	ALLOW(listen, "the same"),
	ALLOW(link, "the same"),
	ALLOW(fadvise64, "prefetching a snapshot's working set"),
	ALLOW(userfaultfd, "memory that a page-fault handler serves"),
	IOCTL_FAMILY(UFFDIO, "the same"),
	ALLOW(pidfd_open, "watching that handler"),
	IOCTL(TUNSETIFF, "opening a tap"),
	IOCTL(TUNGETIFF, "the same"),
	IOCTL(TUNSETVNETHDRSZ, "the same"),
	IOCTL(FIONBIO, "the same"),
	END,
};

const struct role roles[ROLE_COUNT] = {
	[ROLE_STARTING] = { "starting", { every_thread, heap, http, main_thread, new_threads, sandbox, sandbox_control, forking, host_paths, starting, other_threads, vcpu, event_loop, io, worker, share_paths, share, failed_abort } },
	[ROLE_CONTROL] = { "control", { every_thread, heap, http, main_thread, share_paths } },
	[ROLE_FORK_CONTROL] = { "fork-control", { every_thread, heap, http, main_thread, share_paths, forking } },
	[ROLE_RUN] = { "run", { every_thread, heap, http, main_thread, share_paths, new_threads, other_threads, sandbox, sandbox_files, forking, host_paths, run } },
	[ROLE_SANDBOX] = { "sandbox", { every_thread, heap, new_threads, other_threads, sandbox, sandbox_files } },
	[ROLE_SANDBOX_STREAMS] = { "sandbox-streams", { every_thread, heap, new_threads, other_threads, sandbox, no_files } },
	[ROLE_SANDBOX_CONTROL] = { "sandbox-control", { every_thread, heap, http, main_thread, share_paths, sandbox_control, forking, host_paths } },
	[ROLE_ENCODER] = { "encoder", { every_thread, other_threads, heap, no_files, dispensable, failed_abort } },
	[ROLE_CONTAINER] = { "container", { every_thread, heap, new_threads, other_threads, sandbox, no_files, container } },
	[ROLE_IMAGE] = { "image", { every_thread, heap, image, image_tarball, dispensable, failed_abort } },
	[ROLE_IMAGE_DIRECTORY] = { "image-directory", { every_thread, heap, image, image_directory, dispensable, failed_abort } },
	[ROLE_VCPU] = { "vcpu", { every_thread, other_threads, vcpu, dispensable, failed_abort, no_heap } },
	[ROLE_IO] = { "io", { every_thread, other_threads, event_loop, io, dispensable, failed_abort, no_heap } },
	[ROLE_WORKER] = { "worker", { every_thread, other_threads, event_loop, worker, dispensable, failed_abort, no_heap } },
	[ROLE_SHARE] = { "share", { every_thread, other_threads, heap, share_paths, share, share_refused, dispensable, failed_abort } },
	[ROLE_METADATA] = { "metadata", { every_thread, other_threads, heap, http, no_files, dispensable, failed_abort } },
};
/* clang-format on */
