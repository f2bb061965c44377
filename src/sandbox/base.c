/*
 * A base is a guest that was saved just after its boot, and has seen nothing of any job. There are two kinds:
 *
 *	with the default root	It has that mounted already, and has run a command once.
 *	bare			Its agent waits for a root. The clone gets the image's device in a spare place.
 *
 * A base is made before the caller has confined its thread, so no image of the caller's is ever attached for that.
 * Afterwards the process has only the memory file open, and only for reading.
 */
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/crc32c.h"
#include "sandbox/base_store.h"
#include "sandbox/hardware.h"

#define STEP_LIMIT_MS 30000
#define SETTLE_MS 50
#define AGENT_HEAD_BYTES (4 * KIB) /* which hold its build id */

static bool is_bare(const struct hardware *hardware)
{
	return hardware->options.root || hardware->options.image || hardware->image.kind == IMAGE_SHARE;
}

/* A guest that booted with a tap has agreed on offloads that nothing else can do. */
static const char *interface_kind(const struct hardware *hardware)
{
	if (hardware->options.net == VMM_SANDBOX_NET_TAP)
		return "tap";
	return hardware_has_interface(hardware) ? "stream" : "none";
}

/* All that a base depends on, beside the host. */
static bool compose_key(const struct hardware *hardware, char *key)
{
	const struct vmm_sandbox_options *options = &hardware->options;
	char kernel[FILE_STAMP_BYTES], root[FILE_STAMP_BYTES] = "none";
	const char *root_path = is_bare(hardware) ? "" : hardware->image.path;
	struct stat status;

	if (stat(hardware->kernel, &status) < 0 || !S_ISREG(status.st_mode))
		return false;
	file_stamp(&status, kernel);
	if (*root_path && stat(root_path, &status) < 0)
		return false;
	if (*root_path)
		file_stamp(&status, root);
	return (size_t)snprintf(key, BASE_KEY_BYTES,
				"vmm: %s\nagent: %08x\nkernel: %s\nroot: %s, device %d %s\ncpus: %u\nmemory: %lu MiB\n"
				"disk: %lu MiB\ninterface: %s\nfree page reporting: %d\narguments: %s %s\n",
				vmm_version(), crc32c(0, agent_initrd, AGENT_HEAD_BYTES), kernel, root,
				*root_path ? (int)hardware->image.kind : IMAGE_NONE, root_path, options->cpus,
				options->memory_mib, options->disk_size_mib, interface_kind(hardware),
				options->free_page_reporting, hardware_kernel_args,
				options->kernel_args ? options->kernel_args : "") < BASE_KEY_BYTES;
}

/* ---- Cloning ---- */

static size_t count_of(const void *list)
{
	const void *const *items = (const void *const *)list;
	size_t count = 0;

	while (items[count])
		count++;
	return count;
}

static bool is_image(const struct root_image *image, const char *path, bool is_read_only)
{
	return path && !strcmp(path, image->path) && is_read_only;
}

/* A state file names the host's files, and a guest that was given the store as a share could have written it. */
static bool has_only_our_files(struct vmm_sandbox *sandbox, const struct hardware *hardware)
{
	const struct root_image *image = &hardware->image;
	const struct vmm_config *config = vmm_get_config(sandbox->vm);
	const struct vmm_drive *const *drives = config->drives;

	if (count_of(drives) != count_of(sandbox->mounts.drives) + (image->kind == IMAGE_DRIVE) + 1 ||
	    count_of(config->shares) != (image->kind == IMAGE_SHARE) + count_of(sandbox->mounts.shares) ||
	    count_of(config->pmems) != (image->kind == IMAGE_PMEM) ||
	    count_of(config->nets) != hardware_has_interface(hardware))
		return false;
	if (config->machine->mem_size_mib != hardware->options.memory_mib ||
	    config->machine->vcpu_count != hardware->options.cpus)
		return false;
	if (drives[0]->path_on_host || !config->vsock || config->vsock->uds_path)
		return false;
	if (image->kind == IMAGE_DRIVE)
		return is_image(image, drives[1]->path_on_host, drives[1]->is_read_only);
	return image->kind != IMAGE_PMEM ||
	       is_image(image, config->pmems[0]->path_on_host, config->pmems[0]->read_only);
}

static int load(struct vmm_sandbox *sandbox, const struct hardware *hardware, bool adds_root, const char *folder,
		bool for_recording)
{
	const struct root_image *image = &hardware->image;
	enum image_device_kind added = adds_root ? image->kind : IMAGE_NONE;
	const struct vmm_drive *drives[ARRAY_SIZE(sandbox->mounts.drives) + 1] = { &image->drive };
	const struct vmm_share *shares[ARRAY_SIZE(sandbox->mounts.shares) + 1] = { &image->share };
	struct vmm_load_request request = {
		.size = sizeof(request),
		.network_overrides =
			(const struct vmm_net *[]){ hardware_has_interface(hardware) ? &sandbox->network.device : NULL,
						    NULL },
		.added_pmems = (const struct vmm_pmem *[]){ added == IMAGE_PMEM ? &image->pmem : NULL, NULL },
		.added_drives = added == IMAGE_DRIVE ? drives : drives + 1,
		.added_shares = added == IMAGE_SHARE ? shares : shares + 1,
		.for_recording = for_recording,
	};
	int result;

	memcpy((void *)(drives + 1), (const void *)sandbox->mounts.drives, sizeof(sandbox->mounts.drives));
	memcpy((void *)(shares + 1), (const void *)sandbox->mounts.shares, sizeof(sandbox->mounts.shares));
	result = template_restore(sandbox->vm, folder, request, NULL);
	if (result < 0)
		return result;
	sandbox->origin = adds_root ? ORIGIN_BARE_BASE : ORIGIN_BASE;
	return 0;
}

/* ---- Making ---- */

static int finish(struct vmm_job *job)
{
	int result;

	do
		result = vmm_sandbox_wait(job, STEP_LIMIT_MS, NULL, NULL);
	while (result == -EINTR);
	vmm_sandbox_release(job);
	return result;
}

/* Takes the paths that nearly every command takes. */
static int rehearse(struct vmm_sandbox *sandbox)
{
	const struct vmm_command command = {
		.size = sizeof(command),
		.argv = (const char *[]){ "true", NULL },
		.stdin_fd = -1,
		.stdout_fd = -1,
		.stderr_fd = -1,
	};
	struct vmm_job *job;
	int result = vmm_sandbox_spawn(sandbox, &command, &job, NULL) ?: finish(job);

	return result == -ENOEXEC ? 0 : result;
}

static int sync_disks(struct vmm_sandbox *sandbox)
{
	struct vmm_job *job;

	return vmm_sandbox_sync(sandbox, &job, NULL) ?: finish(job);
}

static int boot_and_save(struct vmm_sandbox *maker, const struct vmm_sandbox_options *options, bool bare,
			 const char *folder)
{
	struct hardware hardware;
	int result = hardware_plan(&hardware, options, NULL);

	if (!result && !bare)
		result = hardware_plan_root(&hardware, maker, NULL);
	if (!result)
		result = hardware_boot(maker, &hardware, NULL) ?: sandbox_launch(maker, options, NULL);
	/* So far the only job is the sandbox's own. */
	if (!result)
		result = finish(maker->jobs);
	/* The second time is on a connection from the host, as in a clone. */
	for (int i = 0; i < 2 && !result && !bare; i++)
		result = rehearse(maker) ?: sync_disks(maker);
	if (result < 0)
		return result;
	/* What the guest has put off, each clone would do again. */
	poll(NULL, 0, SETTLE_MS);
	return vmm_pause(maker->vm, NULL) ?: vmm_sandbox_check(maker, NULL) ?: template_snapshot(maker->vm, folder, NULL);
}

/* Fails if the base does not work. It works without a working set, if more slowly. */
static int clone_and_record(struct vmm_sandbox *clone, const struct vmm_sandbox_options *options, bool bare,
			    const char *folder)
{
	struct hardware hardware;
	int result = hardware_plan(&hardware, options, NULL);

	/* An installation may lack the default root. */
	if (result < 0 || hardware_plan_root(&hardware, clone, NULL) < 0)
		return result;
	result = load(clone, &hardware, bare, folder, true) ?: sandbox_launch(clone, options, NULL);
	if (!result)
		result = rehearse(clone);
	if (!result)
		vmm_sandbox_record(clone, folder, NULL);
	return result;
}

/* Only what is in the key, and what the host needs. The interface stays down, so nothing passes through a tap. */
static struct vmm_sandbox_options impersonal(const struct hardware *hardware)
{
	const struct vmm_sandbox_options *given = &hardware->options;

	return (struct vmm_sandbox_options){
		.kernel = hardware->kernel,
		.kernel_args = given->kernel_args,
		.memory_mib = given->memory_mib,
		.disk_size_mib = given->disk_size_mib,
		.cpus = given->cpus,
		.root_device = is_bare(hardware) ? VMM_ROOT_AUTO : given->root_device,
		.net = given->net == VMM_SANDBOX_NET_TAP ? VMM_SANDBOX_NET_TAP : VMM_SANDBOX_NET_NONE,
		.tap = given->tap,
		.make_tap = given->make_tap,
		.for_template = hardware_has_interface(hardware),
		.free_page_reporting = given->free_page_reporting,
		.scratch_dir = given->scratch_dir,
		.context = given->context,
		.thread_start = given->thread_start,
	};
}

static int with_own_sandbox(const struct hardware *hardware, const char *folder, bool *has_run,
			    int (*step)(struct vmm_sandbox *, const struct vmm_sandbox_options *, bool, const char *))
{
	const struct vmm_sandbox_options options = impersonal(hardware);
	struct vmm_sandbox *own;
	int result = sandbox_open(&options, &own, NULL);

	if (result < 0)
		return result;
	result = sandbox_acquire(own, &options, NULL);
	own->network.guest.mtu = 0;
	if (!result)
		result = step(own, &options, is_bare(hardware), folder);
	*has_run |= vmm_get_config(own->vm)->state != VMM_NOT_STARTED;
	vmm_sandbox_destroy(own);
	return result;
}

static void make(struct base_entry *entry, const struct hardware *hardware)
{
	char key_after[BASE_KEY_BYTES];
	bool has_run = false;
	int result;

	if (!base_entry_begin(entry, hardware->options.memory_mib))
		return;
	result = with_own_sandbox(hardware, entry->path, &has_run, boot_and_save);
	if (!result)
		result = with_own_sandbox(hardware, entry->path, &has_run, clone_and_record);
	/* A guest that could not even start was quick about it, and one caller's options may be the cause. */
	if (result < 0 && has_run)
		base_entry_fail(entry);
	else
		base_entry_end(entry, !result && compose_key(hardware, key_after) && !strcmp(key_after, entry->key));
}

static bool find_or_make(struct base_entry *entry, const struct hardware *hardware, char *key)
{
	if (!key || !compose_key(hardware, key) || !base_entry_open(entry, hardware->options.cache_dir, key))
		return false;
	if (base_entry_is_sealed(entry))
		return true;
	make(entry, hardware);
	return base_entry_is_sealed(entry);
}

int base_start(struct vmm_sandbox *sandbox, const struct hardware *hardware, struct vmm_error *error)
{
	AUTO_BASE_ENTRY struct base_entry entry = BASE_ENTRY_NONE;
	AUTO_FREE char *key = malloc(BASE_KEY_BYTES);
	int result;

	if (!find_or_make(&entry, hardware, key))
		return hardware_boot(sandbox, hardware, error);
	if (load(sandbox, hardware, is_bare(hardware), entry.path, false) < 0) {
		/* The boot reports what is wrong with the options or the host. If nothing is, the base was at fault. */
		result = hardware_boot(sandbox, hardware, error);
		if (!result)
			base_entry_remove(&entry);
		return result;
	}
	if (has_only_our_files(sandbox, hardware))
		return 0;
	base_entry_remove(&entry);
	return error_field(error, "cache_dir", EPERM,
			   "somebody has rewritten a base in \"%s\"; remove that directory, and share it with no guest",
			   hardware->options.cache_dir);
}
