/* The handle's life. */
#include "sandbox/sandbox.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/sized.h"
#include "base/sparse.h"
#include "sandbox/hardware.h"
#include "sandbox/job.h"

#define DEFAULT_SCRATCH_DIR "/var/tmp"

static struct vmm_sandbox *allocate(void)
{
	struct vmm_sandbox *sandbox = sparse_map(sizeof(*sandbox));

	if (!sandbox)
		return NULL;
	sandbox->failure = sandbox->failure_writer = sandbox->ready = sandbox->doorbell = -1;
	sandbox->spare.fd = sandbox->console.fd = -1;
	pthread_mutex_init(&sandbox->lock, NULL);
	network_init(&sandbox->network);
	return sandbox;
}

static void pass_on_log(void *context, const struct vmm_log_entry *entry)
{
	const struct vmm_sandbox *sandbox = context;

	sandbox->log(sandbox->hook.context, entry);
}

static int pass_on_thread_start(void *context, enum vmm_thread role)
{
	const struct vmm_sandbox *sandbox = context;

	return sandbox->hook.start(sandbox->hook.context, role);
}

/* The guest writes its pages back long after the program that made them has been told of success, and later reads
 * zeros in their place. So nothing that comes out of it can be believed from now on. */
static void on_drive_failed(void *context, const char *drive_id, int code)
{
	const struct vmm_sandbox *sandbox = context;
	const char *volume = mounts_find_volume(&sandbox->mounts, drive_id);
	struct failure failure = { .code = EIO };
	struct vmm_error error;

	if (!strncmp(drive_id, SANDBOX_IMAGE_ID, strlen(SANDBOX_IMAGE_ID)))
		error_format(&error, NULL, code, "cannot read the root image");
	else if (volume)
		error_format(&error, NULL, code, "cannot read or write the volume \"%s\"", volume);
	else
		error_format(&error, NULL, code, "cannot keep the guest's disk in \"%s\"", sandbox->scratch_dir);
	memcpy(failure.message, error.message, strlen(error.message));
	failure_announce(sandbox, &failure);
}

static int create_vm(struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	struct vmm_options options = {
		.size = sizeof(options),
		.context = sandbox,
		.log = sandbox->log ? pass_on_log : NULL,
		.thread_start = sandbox->hook.start ? pass_on_thread_start : NULL,
		.drive_failed = on_drive_failed,
		.scratch_dir = sandbox->scratch_dir,
	};
	AUTO_CLOSE int console = tail_open(&sandbox->console, error);
	struct vmm_serial serial = { .size = sizeof(serial), .output_fd = console, .input_fd = -1 };
	int ends[2];

	if (console < 0)
		return console;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
		return error_errno(error, "cannot make a socket");
	sandbox->failure = ends[0];
	sandbox->failure_writer = ends[1];
	sandbox->ready = fd_event(error);
	if (sandbox->ready < 0)
		return sandbox->ready;
	return vmm_create(&options, &sandbox->vm, error) ?: vmm_set_serial(sandbox->vm, &serial, error);
}

int vmm_sandbox_check_name(const char *name, struct vmm_error *error)
{
	static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
	size_t length = strspn(name, letters);

	if (length && !name[length] && length <= VMM_SANDBOX_MAX_NAME && !strchr("-_.", *name))
		return 0;
	return error_field(error, "name", EINVAL,
			   "\"%s\" is not a name: use up to %d letters and digits, and after the first also - _ .",
			   name, VMM_SANDBOX_MAX_NAME);
}

bool sandbox_options_describe_hardware(const struct vmm_sandbox_options *options)
{
	return options->root || options->image || options->kernel || options->kernel_args || options->memory_mib ||
	       options->disk_size_mib || options->cpus || options->root_device;
}

int sandbox_check_options(const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result;

	if (options->template_dir && sandbox_options_describe_hardware(options))
		return error_field(
			error, "template_dir", EINVAL,
			"a template has settled the root, the kernel, the processors, the memory and the disk");
	if (options->root && options->image)
		return error_field(error, "image", EINVAL, "a sandbox has either an image or a root; leave one out");
	if (options->scratch_dir && strlen(options->scratch_dir) >= PATH_MAX)
		return error_field(error, "scratch_dir", ENAMETOOLONG, "the path is too long");
	result = options->name ? vmm_sandbox_check_name(options->name, error) : 0;
	return result ?: job_check_context(options->user, options->workdir, options->env, error);
}

static int open_parts(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = mounts_plan(&sandbox->mounts, options, error);

	sandbox->net = options->net;
	if (!result && options->allow)
		result = job_copy_words(&sandbox->allow, options->allow, "allow", error);
	return result ?: create_vm(sandbox, error);
}

int sandbox_open(const struct vmm_sandbox_options *options, struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_sandbox *made = allocate();
	int result;

	if (!made)
		return error_no_memory(error);
	made->hook = (struct thread_hook){ options->thread_start, options->context };
	made->log = options->log;
	snprintf(made->scratch_dir, PATH_MAX, "%s", options->scratch_dir ? options->scratch_dir : DEFAULT_SCRATCH_DIR);
	result = open_parts(made, options, error);
	if (result < 0) {
		vmm_sandbox_destroy(made);
		return result;
	}
	*sandbox = made;
	return 0;
}

int sandbox_acquire(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	return network_open(&sandbox->network, options, error) ?: mounts_open(&sandbox->mounts, error);
}

struct vmm_load_request sandbox_load_request(const struct vmm_sandbox *sandbox)
{
	/* So that a copy owns only the pages that it writes. */
	static const enum vmm_huge_pages small_pages = VMM_HUGE_PAGES_NONE;

	return (struct vmm_load_request){
		.size = sizeof(struct vmm_load_request),
		.huge_pages = &small_pages,
		.added_drives = sandbox->mounts.drives,
		.added_shares = sandbox->mounts.shares,
	};
}

int sandbox_blame_load(struct vmm_error *error, int result, const char *source)
{
	if (result >= 0 || !error || !error->field)
		return error_blame(error, result, source);
	if (!strcmp(error->field, "added_drives"))
		return error_blame(error, result, "disks");
	if (!strcmp(error->field, "added_shares"))
		return error_blame(error, result, "shares");
	return error_blame(error, result, strcmp(error->field, "added_nets") ? source : "net");
}

static int start_vm(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	struct hardware hardware;
	int result;

	if (options->template_dir)
		result = error_blame(error, template_check(options->template_dir, error), "template_dir");
	else
		result = hardware_plan(&hardware, options, error) ?: hardware_plan_root(&hardware, sandbox, error);
	if (!result)
		result = sandbox_acquire(sandbox, options, error);
	if (result < 0)
		return result;
	if (options->template_dir)
		return template_load(sandbox, options, error);
	return options->cache_dir ? base_start(sandbox, &hardware, error) : hardware_boot(sandbox, &hardware, error);
}

int sandbox_launch(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = supervisor_start(sandbox, error) ?: request_prepare(sandbox, options, error);

	return result < 0 || options->paused ? result : vmm_resume(sandbox->vm, error);
}

static int start(struct vmm_sandbox *sandbox, struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = start_vm(sandbox, options, error) ?: mounts_check_image(&sandbox->mounts, &sandbox->image, error);

	if (options->image)
		image_fill_in(sandbox, options);
	return result ?: sandbox_launch(sandbox, options, error);
}

int vmm_sandbox_create(const struct vmm_sandbox_options *options, struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_sandbox_options own = { .size = sizeof(own) };
	int result = options ? sized_copy(&own, sizeof(own), options, "vmm_sandbox_options", error) : 0;
	struct vmm_sandbox *made;

	if ((uintptr_t)agent_initrd == (uintptr_t)agent_initrd_end)
		return error_set(error, ENOTSUP,
				 "sandboxes need a libvmm that was built with static glibc 2.36 or later");
	if (!result)
		result = sandbox_check_options(&own, error) ?: sandbox_open(&own, &made, error);
	if (result)
		return result;
	result = start(made, &own, error);
	if (result < 0) {
		vmm_sandbox_destroy(made);
		return result;
	}
	*sandbox = made;
	return 0;
}

static int adopt_link(struct vmm_sandbox *sandbox, const struct vmm_sandbox_link *link, struct vmm_error *error)
{
	int result = sized_copy(&sandbox->link, sizeof(sandbox->link), link, "vmm_sandbox_link", error);

	if (result < 0)
		return result;
	if (!sandbox->link.connect)
		return error_field(error, "connect", EINVAL, "a link needs a way to make further connections");
	sandbox->is_ready = true;
	sandbox->spare.fd = fd_duplicate(sandbox->link.connection, error);
	if (sandbox->spare.fd < 0)
		return error_blame(error, sandbox->spare.fd, "connection");
	if (sandbox->link.event_fd >= 0 && (sandbox->failure = fd_duplicate(sandbox->link.event_fd, error)) < 0)
		return error_blame(error, sandbox->failure, "event_fd");
	return thread_catch_kicks(error);
}

int vmm_sandbox_attach(const struct vmm_sandbox_link *link, struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_sandbox *made = allocate();
	int result = made ? adopt_link(made, link, error) : error_no_memory(error);

	if (result < 0) {
		vmm_sandbox_destroy(made);
		return result;
	}
	*sandbox = made;
	return 0;
}

void vmm_sandbox_destroy(struct vmm_sandbox *sandbox)
{
	if (!sandbox)
		return;
	while (sandbox->jobs)
		vmm_sandbox_release(sandbox->jobs);
	supervisor_stop(sandbox);
	vmm_destroy(sandbox->vm);
	mounts_close(&sandbox->mounts);
	network_close(&sandbox->network);
	fd_close(&sandbox->spare.fd);
	fd_close(&sandbox->console.fd);
	fd_close(&sandbox->ready);
	fd_close(&sandbox->failure);
	fd_close(&sandbox->failure_writer);
	free((void *)sandbox->allow);
	free(sandbox->image_settings);
	pthread_mutex_destroy(&sandbox->lock);
	sparse_unmap(sandbox, sizeof(*sandbox));
}

struct vmm *vmm_sandbox_vm(struct vmm_sandbox *sandbox)
{
	return sandbox->vm;
}

int vmm_sandbox_ready_fd(const struct vmm_sandbox *sandbox)
{
	return sandbox->ready;
}

int vmm_sandbox_connect(struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	int fd;

	if (!sandbox->vm)
		return sandbox->link.connect(sandbox->link.context, error);
	if (!sandbox->is_ready)
		return error_set(error, EAGAIN, "the guest is not ready yet");
	pthread_mutex_lock(&sandbox->lock);
	fd = vmm_vsock_open(sandbox->vm, VMM_VSOCK_CONNECT, AGENT_PORT, error);
	pthread_mutex_unlock(&sandbox->lock);
	return fd;
}
