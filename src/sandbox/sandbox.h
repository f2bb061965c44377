/*
 * A sandbox is a VM, one supervisor thread, and a thread for each job. It reaches the VM only through vmm.h.
 *
 *	booting	--prepare job-->  ready  --vmm_sandbox_destroy-->  gone
 *	   |			    |
 *	   +------> failed <--------+	the guest ends, its disk fails, or the prepare job fails
 *
 * Jobs that start while it boots wait for the descriptor `ready`. A failure is one message on the socket `failure`.
 * Everybody peeks at that message and nobody takes it, so every job sees it, in this process or an attached one.
 *
 * The loss of a user network is no such failure: the guest is sound, and its owner can still stop it in order.
 */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>

#include "base/thread.h"
#include "sandbox/mounts.h"
#include "sandbox/network.h"

#define SANDBOX_IMAGE_ID "image" /* starts the id of the drive, pmem device or share that is the root image */

/* A connection to the agent between two requests. */
struct agent_connection {
	int fd;
	bool is_greeted;
	uint64_t features;
};

/* Where a guest comes from. A boot and a bare base have no root yet. */
enum origin { ORIGIN_BOOT, ORIGIN_BARE_BASE, ORIGIN_BASE, ORIGIN_TEMPLATE, ORIGIN_FORK };

struct vmm_sandbox {
	struct vmm *vm; /* NULL if it is attached */
	struct vmm_sandbox_link link;
	struct thread_hook hook;
	void (*log)(void *context, const struct vmm_log_entry *entry);
	int failure, failure_writer;
	int ready; /* an eventfd that is never read */
	_Atomic bool is_ready;

	/* The caller's. */
	struct vmm_job *jobs;
	size_t job_count;

	pthread_mutex_t lock; /* over spare and console, and keeps vmm_vsock_open out of a snapshot or a fork */
	struct agent_connection spare;

	struct thread supervisor;
	int doorbell;
	_Atomic bool is_ending;
	struct vmm_job *_Atomic to_start;

	enum origin origin;
	struct agent_root root; /* zeros for a template or a fork, and for a guest that is to become a bare base */
	bool will_follow;       /* these three are a fork's */
	bool has_new_interface;
	bool inherits_volumes;
	enum vmm_sandbox_net net; /* and these are kept for its forks */
	char **allow;
	struct stat image;
	char *image_settings; /* NULL unless the root is a container image; see base/image_label.h */
	char scratch_dir[PATH_MAX];
	struct tail console;
	struct network network;
	struct mounts mounts;
};

/* ---- sandbox.c: the steps of vmm_sandbox_create. Before the last one the VM is started, paused. ---- */

int sandbox_open(const struct vmm_sandbox_options *options, struct vmm_sandbox **sandbox, struct vmm_error *error);

/* Starts passt, and makes and locks the volumes. Others can see that, so the options are checked before it. */
int sandbox_acquire(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error);

int sandbox_launch(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error);

bool sandbox_options_describe_hardware(const struct vmm_sandbox_options *options);
int sandbox_check_options(const struct vmm_sandbox_options *options, struct vmm_error *error);

/* For a clone of a template or a fork's child: what both ask of the load, and which option is at fault if that fails.
 * source is the option that named the template or the fork. */
struct vmm_load_request sandbox_load_request(const struct vmm_sandbox *sandbox);
int sandbox_blame_load(struct vmm_error *error, int result, const char *source);

static inline bool sandbox_options_need_interface(const struct vmm_sandbox_options *options)
{
	return options->for_template || options->net != VMM_SANDBOX_NET_NONE;
}

static inline bool sandbox_has_volumes(const struct vmm_sandbox *sandbox)
{
	return *sandbox->mounts.drives || sandbox->inherits_volumes;
}

/* ---- failure.c ---- */

struct failure {
	int32_t code;   /* a positive errno */
	bool is_gentle; /* what the guest sent before it is sound, and is passed on first */
	char field[16];
	char message[504];
	char console[4 * KIB];
};

/* Fails the sandbox, unless it has failed already. The only system call is a write. */
void failure_announce(const struct vmm_sandbox *sandbox, const struct failure *failure);

/* The same for an error that is set, with the console's last lines if they may explain it. */
void failure_raise(struct vmm_sandbox *sandbox, int result, const struct vmm_error *error, bool by_guest);

/* Returns whether the sandbox has failed. */
bool failure_peek(const struct vmm_sandbox *sandbox, struct failure *failure);

/* Turns it into an error, and returns the negative errno. */
int failure_explain(const struct failure *failure, struct vmm_error *error);

/* The static name of a member that can be at fault once the guest runs, or NULL. */
const char *failure_field(const char *name, size_t length);

/* ---- supervisor.c ---- */

int supervisor_start(struct vmm_sandbox *sandbox, struct vmm_error *error);
void supervisor_stop(struct vmm_sandbox *sandbox);

/* Has the supervisor start the job's thread. Returns 0 or a negative errno. */
int supervisor_start_job(struct vmm_sandbox *sandbox, struct vmm_job *job);

/* ---- base.c: makes sandbox->vm a paused clone of a base in the options' cache_dir, or else boots it. ---- */

struct hardware;
int base_start(struct vmm_sandbox *sandbox, const struct hardware *hardware, struct vmm_error *error);

/* ---- image.c ---- */

int image_load_settings(struct vmm_sandbox *sandbox, const char *path, struct vmm_error *error);

/* Gives the options the image's user and directory, unless they have their own. */
void image_fill_in(const struct vmm_sandbox *sandbox, struct vmm_sandbox_options *options);

/* ---- template.c ---- */

#define TEMPLATE_ID_BYTES 64
#define TEMPLATE_STATE_NAME "template.state"
#define TEMPLATE_MEMORY_NAME "template.memory"
#define TEMPLATE_PAGES_NAME "template.pages" /* the working set, which may be missing */

/* The id for the root image's device. It names the image's size and time, which so become a part of each snapshot. */
void template_name_image(const struct vmm_sandbox *sandbox, char *id);

/* Refuses a directory that holds no template. */
int template_check(const char *folder, struct vmm_error *error);

/* Makes sandbox->vm a paused clone. */
int template_load(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error);

/* Only the snapshot in a directory: of a paused VM, and into a new one, with the request's other settings. */
int template_snapshot(struct vmm *vm, const char *folder, struct vmm_error *error);
int template_restore(struct vmm *vm, const char *folder, struct vmm_load_request request, struct vmm_error *error);

/* Whether that entry of a directory is a part of a template. */
bool template_owns(int folder, const char *name);

/* ---- requests.c: starts the job that gives a new guest its identity and defaults, and then makes it ready. ---- */

int request_prepare(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error);
