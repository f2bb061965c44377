/*
 * Sandboxes: VMs with our kernel and agent, in which you run commands and handle files. vmm.h includes this file, and
 * its rules hold here too.
 *
 *	vmm_sandbox_create, then any of vmm_sandbox_spawn, _put, _get and _save, then vmm_sandbox_destroy
 *
 * A command or a copy is a job. Each job runs on a thread of the library's, so many can run at once, and your threads
 * never parse what the guest sends. A function that starts one takes a struct vmm_job **. Pass NULL there to wait for
 * the job's end instead: the function then returns as vmm_sandbox_wait does, but with a command's status in place of 0.
 *
 * A sandbox fails for good when its guest ends, or when the host cannot read or write its disk. Every job then fails
 * with the cause.
 *
 * Beside the errors that are listed, any function can return -ENOMEM, -EMFILE, or -EINVAL for a bad argument.
 */
#ifndef VMM_SANDBOX_H
#define VMM_SANDBOX_H

#include "vmm.h"

#ifdef __cplusplus
extern "C" {
#endif

#define VMM_SANDBOX_MAX_JOBS 256 /* that one handle has started and not yet released */
#define VMM_SANDBOX_MAX_NAME 40
#define VMM_SANDBOX_MAX_MOUNTS 14 /* shares and volumes together */

struct vmm_sandbox;
struct vmm_job;
struct vmm_container;

enum vmm_root_device {
	VMM_ROOT_AUTO, /* pmem, unless the image is more than four times the guest's memory */
	VMM_ROOT_PMEM, /* the guest maps the host's page cache */
	VMM_ROOT_BLOCK,
};

enum vmm_sandbox_net {
	VMM_SANDBOX_NET_NONE,
	VMM_SANDBOX_NET_USER, /* outbound connections through passt, which is started as a child process */
	VMM_SANDBOX_NET_TAP,
};

/* A share or a volume. No link is followed below the current directory, where an earlier guest may have left one. */
struct vmm_mount {
	size_t size;
	const char *host_path;
	const char *guest_path; /* absolute, and made if it is missing */
	uint64_t size_mib;      /* of a volume that has to be made: 16 or more; 0 means 16384 */
	bool read_only;
	bool no_dirsync; /* a volume: making, renaming or deleting a file does not wait for the disk */
};

/* Every member is optional. Lists end with NULL. */
struct vmm_sandbox_options {
	size_t size;
	const char *template_dir; /* clone this template. It has settled the members from root to root_device. */

	/* The default root and kernel are rootfs.img and vmlinux in ../share/vmm or guest, seen from the running
	 * executable's directory, or else in /usr/local/share/vmm or /usr/share/vmm. */
	const char *root; /* an erofs or ext4 image, or a directory; it is never written */
	/* In place of root: the file of a container image, as `vmm image pull` prints it or `vmm image build` makes it.
	 * Its user and directory become the defaults, as in Docker. See also vmm_sandbox_image_command. */
	const char *image;
	const char *kernel;
	const char *kernel_args;
	uint64_t memory_mib;    /* 48 or more; 0 means 512 */
	uint64_t disk_size_mib; /* room for what the guest writes: 16 or more; 0 means 4096 */
	uint32_t cpus;          /* 0 means 1 */
	enum vmm_root_device root_device;

	const char *name; /* the hostname; by default a random one */
	/* The defaults of every job, here and in clones. See struct vmm_command. */
	const char *user;
	const char *workdir;
	const char *const *env;

	/* Directories and regular files of the host. A clone has only its own. One that has the guest_path and
	 * read_only of a template's takes that one's place, and the files that are open there are opened again by name.
	 */
	const struct vmm_mount *const *shares;
	/* Volumes: ext4 images with a journal, which are made if they are missing, and locked. vmm_sandbox_stop
	 * unmounts them. Without it they are as after a power cut, and keep what was synced. */
	const struct vmm_mount *const *disks;

	enum vmm_sandbox_net net;
	bool allow_private;         /* NET_USER: the guest may reach private networks */
	const char *const *publish; /* NET_USER: ports to forward, each "[ADDRESS:]HOST_PORT:GUEST_PORT[/udp]" */
	const char *const *allow;   /* NET_USER: all that it may reach, each "NAME|RANGE[:PORT]"; NULL for no limit */
	const char *passt;          /* NET_USER: the program; NULL means /usr/bin/passt */
	const char *tap;            /* NET_TAP: an interface that exists, unless make_tap is set */
	const char *ip;             /* NET_TAP: the guest's address, such as "10.0.0.2/24" */
	const char *gateway;
	const char *dns;

	const char *scratch_dir; /* where the guest's disk is kept, as a file with no name; NULL means /var/tmp */
	/* As in vmm_options. thread_start also runs on one thread of the role VMM_THREAD_SANDBOX. That thread starts
	 * the jobs' threads, which inherit its confinement. */
	void *context;
	void (*log)(void *context, const struct vmm_log_entry *entry);
	int (*thread_start)(void *context, enum vmm_thread role);
	bool paused;              /* the guest waits for vmm_resume, so that you can confine your own thread first */
	bool for_template;        /* add an interface even with NET_NONE: vmm_sandbox_save needs one for the clones */
	bool make_tap;            /* NET_TAP: make the interface, which then ends with the sandbox */
	bool free_page_reporting; /* the guest gives back the memory that it frees; a template has settled this */

	/* A directory of booted guests, called bases, which is made if it is missing. The sandbox starts as a clone of
	 * one. If that is not there yet, vmm_sandbox_create first boots and saves it, before you can confine your own
	 * thread: use only a kernel that you trust. If the directory cannot be used, or is NULL, the sandbox boots. */
	const char *cache_dir;
};

/* Returns -EINVAL unless name is up to VMM_SANDBOX_MAX_NAME letters and digits, and after the first also - _ . */
int vmm_sandbox_check_name(const char *name, struct vmm_error *error);

/* Says why a directory cannot get new bases, or returns 0. It is made if it is missing. */
int vmm_sandbox_check_cache(const char *cache_dir, struct vmm_error *error);

/* Starts the guest and returns without waiting for its boot. Jobs can be started at once; they wait for it.
 *
 *	-ENOENT		a file, the template or passt is missing
 *	-ESTALE		the template's root image has changed since the template was made
 *	-EBUSY		a volume is in use
 *	-EADDRINUSE	a port cannot be published
 *	-ENOTSUP	the library was built without static glibc 2.36
 *	others		as vmm_start and vmm_snapshot_load
 */
int vmm_sandbox_create(const struct vmm_sandbox_options *options, struct vmm_sandbox **sandbox,
		       struct vmm_error *error);

/* Releases the jobs that are left, ends the guest at once and frees everything. Accepts NULL. */
void vmm_sandbox_destroy(struct vmm_sandbox *sandbox);

/* The sandbox's VM, to pause it or read its counters; NULL for an attached sandbox. Do not destroy it. */
struct vmm *vmm_sandbox_vm(struct vmm_sandbox *sandbox);

/* Descriptors that poll readable once the guest is ready for jobs, and once the sandbox has failed. They are the
 * handle's: neither read nor close them. An attached sandbox is always ready, and gives -1 for that. */
int vmm_sandbox_ready_fd(const struct vmm_sandbox *sandbox);
int vmm_sandbox_event_fd(const struct vmm_sandbox *sandbox);

/* Returns 0 while the sandbox works, and afterwards the cause:
 *
 *	-ESHUTDOWN	the guest rebooted or powered off, or the process that owns the sandbox has ended
 *	-EIO		the guest panicked or crashed, its agent did not come up, or its disk failed
 */
int vmm_sandbox_check(struct vmm_sandbox *sandbox, struct vmm_error *error);

/* A user network can be lost for good, as when passt is killed. The guest and its jobs then run on without it, so that
 * vmm_sandbox_stop can still unmount the volumes. From then on the descriptor polls readable, and the check returns a
 * negative errno. The descriptor is the handle's, and is -1 for any other network and for an attached sandbox. */
int vmm_sandbox_network_fd(const struct vmm_sandbox *sandbox);
int vmm_sandbox_check_network(const struct vmm_sandbox *sandbox, struct vmm_error *error);

/* Writes the last lines of the guest's console, with a NUL after them. They can hold any other byte. After a failure
 * they are those that may explain it, or none. */
void vmm_sandbox_console(struct vmm_sandbox *sandbox, char *text, size_t size);

/* Keeps the sandbox as a template in a directory, which is made if it is missing, and lets it run on. A template that
 * is already there is replaced whole, and its clones are unharmed. In clones, commands that were running are killed,
 * and what they left in the background lives on. Call vmm_sandbox_sync first, or each clone writes the guest's dirty
 * pages again. Returns as vmm_sandbox_check and vmm_snapshot_create do, -EAGAIN before the guest is ready, -EBUSY if it
 * has a volume, or -ESTALE if the root image has changed. */
int vmm_sandbox_save(struct vmm_sandbox *sandbox, const char *template_dir, struct vmm_error *error);

/* Notes in a template's directory which of its pages this clone has used so far. Later clones map those before they
 * run, and so start sooner. Make the clone for_template, and run one short command in it first. Returns as
 * vmm_snapshot_record does. */
int vmm_sandbox_record(struct vmm_sandbox *sandbox, const char *template_dir, struct vmm_error *error);

/* ---- Starting jobs. Each function can return -EAGAIN, after VMM_SANDBOX_MAX_JOBS. ---- */

struct vmm_command {
	size_t size;
	const char *const *argv; /* ends with NULL. With no words, the job only waits until the guest is ready. */
	const char *const *env;  /* "NAME=VALUE", on top of the sandbox's */
	const char *user;        /* "USER[:GROUP]", as names from the image or as numbers; by default root */
	const char *workdir;     /* absolute, and made if it is missing; by default /work */
	/* The container to make or to enter, or NULL. See vmm_container.h. */
	const struct vmm_container *container;
	/* -1 for none. Their flags are never changed. The library closes its duplicate of each at the stream's end. */
	int stdin_fd;
	int stdout_fd;
	int stderr_fd;
	uint32_t grace_ms; /* how long it has to end after the timeout, vmm_sandbox_terminate, or a reader's leaving */
	uint64_t timeout_ms; /* from this call until SIGTERM; 0 for none */
	/* Runs on the job's thread once the command has been executed. It must not block or call the library. */
	void (*started)(void *context);
	void *context;
	uint16_t rows; /* of the terminal */
	uint16_t columns;
	bool tty;        /* give it a terminal, on which stderr joins stdout */
	bool background; /* give it no streams, and end the job as soon as it has been executed */
	/* Make it process 1 of a PID namespace, as Docker does. It then gets only the signals that it handles. Commands
	 * that start while it runs join that namespace, and are killed when it exits. */
	bool process_one;
};
/* The job ends once the command has exited and its output is written. What it leaves in the background lives on. */
int vmm_sandbox_spawn(struct vmm_sandbox *sandbox, const struct vmm_command *command, struct vmm_job **job,
		      struct vmm_error *error);

/* Makes the argv that `docker run` would execute: the image's entry point, then the arguments or, if there are none,
 * the image's command. entrypoint, unless it is NULL, replaces the image's entry point and drops its command; "" stands
 * for none. A sandbox that is attached, or has a plain root, counts as an image with neither. *argv may be empty. It is
 * one allocation, yours to free. */
int vmm_sandbox_image_command(const struct vmm_sandbox *sandbox, const char *entrypoint, const char *const *arguments,
			      char ***argv, struct vmm_error *error);

enum vmm_copy_kind {
	VMM_COPY_PATH,   /* the file or directory host_path. No link is followed below the current directory. */
	VMM_COPY_AT,     /* the same, but the last part of host_path is looked up in the directory fd */
	VMM_COPY_STREAM, /* one file, whose bytes are read from fd to its end, or written to fd */
};

/* Directories are merged and files are replaced, each one whole or not at all. */
struct vmm_copy {
	size_t size;
	const char *guest_path; /* a relative one starts at workdir; missing directories above it are made */
	const char *host_path;
	enum vmm_copy_kind kind;
	int fd;
	const char *user; /* who owns what is put */
	const char *workdir;
	/* Shell patterns. One with no slash matches a name at any depth; one with a slash, a path from the top. */
	const char *const *exclude;
	uint64_t limit; /* get: the most bytes that may be written, with 4 KiB more for each entry; 0 means 4 GiB */
	/* Optional, for a put. Runs on the job's thread for each template file, image or volume that is left out. */
	void (*left_out)(void *context, const char *path);
	void *context;
	uint32_t mode; /* put of a stream: the file's permissions; 0 means 0644 */
	bool mirror;   /* delete what the destination has and the source lacks, unless it is excluded */
};
/* From the host to the guest. Below host_path, templates, root images and volumes are left out.
 * Returns -ENOENT if host_path is missing, and -ELOOP if it is a link. */
int vmm_sandbox_put(struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
		    struct vmm_error *error);

/* From the guest to the host. Nothing is written outside host_path, whatever the guest says. It fails with -EBUSY
 * where it would replace a volume. */
int vmm_sandbox_get(struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
		    struct vmm_error *error);

/* Has the guest write its dirty pages to its disks. */
int vmm_sandbox_sync(struct vmm_sandbox *sandbox, struct vmm_job **job, struct vmm_error *error);

/* Sends SIGTERM to every process in the guest, and SIGKILL to those that are left after grace_ms. The job ends when all
 * are gone and the volumes are unmounted. Only vmm_sandbox_destroy should follow. */
int vmm_sandbox_stop(struct vmm_sandbox *sandbox, uint32_t grace_ms, struct vmm_job **job, struct vmm_error *error);

/* ---- Following jobs ---- */

/* Exit statuses, as timeout(1) and the shells have them. */
enum {
	VMM_STATUS_TIMED_OUT = 124,
	VMM_STATUS_FAILED = 125,
	VMM_STATUS_CANNOT_EXECUTE = 126,
	VMM_STATUS_NOT_FOUND = 127,
	VMM_STATUS_SIGNALLED = 128, /* plus the signal's number */
};

struct vmm_outcome {
	size_t size;
	uint64_t bytes;     /* get: how much of the limit was used */
	uint32_t status;    /* the command's, or one of the above; 0 for any other job that succeeded */
	bool timed_out;     /* timeout_ms passed */
	bool cut_short;     /* a timeout, vmm_sandbox_terminate or a reader's leaving started the grace period */
	bool out_of_memory; /* the command failed, and the guest's kernel killed a process for lack of memory */
	bool stopped;       /* the command ended during vmm_sandbox_stop */
	bool refused;       /* the job failed in the guest, as for a missing file; other jobs are not affected */
};

/* A descriptor that polls readable once the job has ended. It is the job's: neither read nor close it. */
int vmm_sandbox_job_fd(const struct vmm_job *job);

/* Waits for the job's end: for ever if timeout_ms is negative. It can be asked again. outcome may be NULL.
 *
 *	-ETIMEDOUT, -EINTR	the job has not ended yet. With every other result it has, and *outcome is filled.
 *	0			the job was done. A command ran, with whatever status.
 *	-ENOEXEC		the command cannot be executed or was not found, as the status tells
 *	-EMSGSIZE		a get reached its limit
 *	-EPROTONOSUPPORT	the template's agent is too old for this request; make the template again
 *	-EPROTO, -ECONNRESET	the agent talked nonsense, or died
 *	others			as vmm_sandbox_check, or the errno of a file on either side; -EREMOTE if unknown
 */
int vmm_sandbox_wait(struct vmm_job *job, int timeout_ms, struct vmm_outcome *outcome, struct vmm_error *error);

/* Sends a signal, from 1 to 64, to the command's process group. Does nothing once it has ended. */
int vmm_sandbox_signal(struct vmm_job *job, int signal, struct vmm_error *error);

/* The same, and starts the grace period. When the command exits or that period ends, all that it started is killed. */
int vmm_sandbox_terminate(struct vmm_job *job, int signal, uint32_t grace_ms, struct vmm_error *error);

void vmm_sandbox_resize(struct vmm_job *job, uint16_t rows, uint16_t columns);

/* Frees a job. One that has not ended is cancelled: a command is killed with all that it started, and a copy leaves no
 * part of a file. It does not wait for the guest. Accepts NULL. */
void vmm_sandbox_release(struct vmm_job *job);

/* ---- Using a sandbox from another process ---- */

/* Returns a new connection to the agent, yours to close; -EAGAIN if the guest is not ready or has too many. Pass it and
 * vmm_sandbox_event_fd to the other process. */
int vmm_sandbox_connect(struct vmm_sandbox *sandbox, struct vmm_error *error);

struct vmm_sandbox_link {
	size_t size;
	int connection; /* from vmm_sandbox_connect */
	int event_fd;   /* from vmm_sandbox_event_fd, or -1 */
	/* Returns another connection, which the library closes. It runs inside the function that starts a job. */
	int (*connect)(void *context, struct vmm_error *error);
	void *context;
};
/* Makes a handle for jobs alone. Their threads inherit the confinement of the thread that starts them. Destroying the
 * handle leaves the sandbox running. */
int vmm_sandbox_attach(const struct vmm_sandbox_link *link, struct vmm_sandbox **sandbox, struct vmm_error *error);

#ifdef __cplusplus
}
#endif

#endif
