/*
 * A fork of a sandbox is a parcel: the fork of its VM, and what a child takes over from the handle. The parcel's bytes
 * are a struct heritage, then the allow list and then the image's settings. Each list ends with an empty string.
 *
 * The VM's fork brings the volumes and the read-only shares, and the guest keeps them mounted. So a child's own struct
 * mounts lists only what its options name. A child reads the read-only volumes in place, so their locks follow the VM's
 * fork among the parcel's descriptors.
 */
#include <assert.h>
#include <string.h>
#include <vmm_fork.h>

#include "base/fd.h"
#include "base/parcel.h"
#include "base/sized.h"
#include "sandbox/job.h"

#define KIND "a fork of a sandbox"
#define HERITAGE_VERSION 1 /* a named VM may outlive an upgrade of vmm */

struct heritage {
	uint32_t version;
	uint32_t net;
	uint32_t allow_count;
	uint32_t mount_count;
	uint8_t has_allow, allow_private, has_interface, has_volumes, has_image_settings;
	struct stat image;
	struct agent_mount mounts[VMM_SANDBOX_MAX_MOUNTS];
};

/* A fork, opened. */
struct inherited {
	struct parcel parcel;
	struct heritage heritage;
	const char *allow[ALLOW_MAX_RULES + 1];
	const char *image_settings;
};

/* With the empty string at their end. */
static size_t strings_size(const char *strings)
{
	size_t size = 0;

	while (strings[size])
		size += strlen(strings + size) + 1;
	return size + 1;
}

static void add_locks(const struct mounts *mounts, struct parcel *parcel)
{
	static_assert(1 + 2 * VMM_SANDBOX_MAX_MOUNTS <= PARCEL_MAX_FDS, "the locks fit");

	for (size_t i = 0; i < mounts->inherited_count; i++)
		parcel->fds[parcel->fd_count++] = mounts->inherited_locks[i];
	for (size_t i = 0; i < mounts->count; i++)
		if (mounts->table[i].kind == MOUNT_VOLUME && mounts->table[i].read_only)
			parcel->fds[parcel->fd_count++] = mounts->items[i].volume.lock;
}

static int wrap(const struct vmm_sandbox *sandbox, int vm_fork, struct vmm_error *error)
{
	const char *settings = sandbox->image_settings ? sandbox->image_settings : "";
	struct heritage heritage = {
		.version = HERITAGE_VERSION,
		.net = sandbox->net,
		.mount_count = (uint32_t)sandbox->mounts.count,
		.has_allow = sandbox->allow != NULL,
		.allow_private = sandbox->network.settings.allow_private,
		.has_interface = *vmm_get_config(sandbox->vm)->nets != NULL,
		.has_volumes = sandbox_has_volumes(sandbox),
		.has_image_settings = sandbox->image_settings != NULL,
		.image = sandbox->image,
	};
	struct parcel parcel = { .length = sizeof(heritage) + 1 + strings_size(settings),
				 .fds = { vm_fork },
				 .fd_count = 1 };
	AUTO_FREE char *bytes = NULL;
	char *end;

	add_locks(&sandbox->mounts, &parcel);
	memcpy(heritage.mounts, sandbox->mounts.table, heritage.mount_count * sizeof(*heritage.mounts));
	for (; sandbox->allow && sandbox->allow[heritage.allow_count]; heritage.allow_count++)
		parcel.length += strlen(sandbox->allow[heritage.allow_count]) + 1;
	bytes = malloc(parcel.length);
	if (!bytes)
		return error_no_memory(error);
	end = mempcpy(bytes, &heritage, sizeof(heritage));
	for (uint32_t i = 0; i < heritage.allow_count; i++)
		end = stpcpy(end, sandbox->allow[i]) + 1;
	*end++ = '\0';
	memcpy(end, settings, strings_size(settings));
	parcel.bytes = (uint8_t *)bytes;
	return parcel_make(&parcel, KIND, error);
}

/* The cause could quote the guest. */
static int require_sound(struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	int result = vmm_sandbox_check(sandbox, NULL);

	return result < 0 ? error_set(error, -result, "the sandbox has ended or failed") : 0;
}

static int make_fork(struct vmm_sandbox *sandbox, int scratch_fd, struct vmm_error *error)
{
	const struct vmm_fork_request request = { .size = sizeof(request), .scratch_fd = scratch_fd };
	AUTO_CLOSE int vm_fork = -1;

	pthread_mutex_lock(&sandbox->lock);
	vm_fork = vmm_fork(sandbox->vm, &request, error);
	pthread_mutex_unlock(&sandbox->lock);
	if (vm_fork < 0)
		return vm_fork;
	/* Its disk may have failed meanwhile. */
	return require_sound(sandbox, error) ?: wrap(sandbox, vm_fork, error);
}

int vmm_sandbox_fork(struct vmm_sandbox *sandbox, const struct vmm_fork_request *request, struct vmm_error *error)
{
	struct vmm_fork_request own = { .scratch_fd = -1 };
	int result = request ? sized_copy(&own, sizeof(own), request, "vmm_fork_request", error) : 0;

	if (!result)
		result = require_sound(sandbox, error);
	if (result < 0)
		return result;
	if (!sandbox->vm)
		return error_set(error, EINVAL, "only the process that made a sandbox can fork it");
	if (!sandbox->is_ready)
		return error_set(error, EAGAIN, "the guest is not ready yet");
	result = make_fork(sandbox, own.scratch_fd, error);
	if (result >= 0 && own.ready)
		own.ready(own.context, result);
	return result;
}

/* Returns the list's end, or NULL if it has none. */
static const char *take_strings(const char *next, const char *end, const char **list, size_t room)
{
	for (size_t count = 0; next < end && memchr(next, 0, (size_t)(end - next)); next += strlen(next) + 1) {
		if (!*next)
			return next + 1;
		if (list && count == room)
			break;
		if (list)
			list[count++] = next;
	}
	return NULL;
}

/* Takes a zeroed struct. */
static int unwrap(struct inherited *inherited, int fork, struct vmm_error *error)
{
	struct parcel *parcel = &inherited->parcel;
	struct heritage *heritage = &inherited->heritage;
	int result = parcel_open(parcel, fork, KIND, error);
	const char *bytes = (const char *)parcel->bytes;

	if (result < 0)
		return result;
	memcpy(heritage, bytes, min_u64(parcel->length, sizeof(*heritage)));
	if (heritage->version != HERITAGE_VERSION)
		return error_set(error, ENOTSUP, "the parent runs under another release of vmm, whose forks differ");
	if (parcel->length > sizeof(*heritage))
		inherited->image_settings = take_strings(bytes + sizeof(*heritage), bytes + parcel->length,
							 inherited->allow, ALLOW_MAX_RULES);
	if (!inherited->image_settings || !take_strings(inherited->image_settings, bytes + parcel->length, NULL, 0) ||
	    !parcel->fd_count || parcel->fd_count > 1 + VMM_SANDBOX_MAX_MOUNTS ||
	    heritage->mount_count > VMM_SANDBOX_MAX_MOUNTS || heritage->net > VMM_SANDBOX_NET_TAP)
		return error_set(error, EBADMSG, "the fork is damaged");
	for (uint32_t i = 0; i < heritage->mount_count; i++)
		heritage->mounts[i].path[sizeof(heritage->mounts[i].path) - 1] = '\0';
	return 0;
}

int vmm_sandbox_fork_net(int fork, enum vmm_sandbox_net *net, struct vmm_error *error)
{
	struct inherited inherited = { 0 };
	int result = unwrap(&inherited, fork, error);

	if (!result)
		*net = inherited.heritage.net;
	parcel_close(&inherited.parcel);
	return error_blame(error, result, "from");
}

static int inherit_options(const struct inherited *inherited, struct vmm_sandbox_options *options,
			   struct vmm_error *error)
{
	const struct heritage *heritage = &inherited->heritage;

	if (options->template_dir || sandbox_options_describe_hardware(options))
		return error_field(
			error, "from", EINVAL,
			"a fork has its parent's root, kernel, processors, memory and disk, and takes no template");
	if (heritage->net == VMM_SANDBOX_NET_TAP && options->net == VMM_SANDBOX_NET_TAP && !options->tap)
		return error_field(error, "net", EINVAL, "the parent has a tap, and a fork needs one of its own");
	if (options->for_template && heritage->has_volumes)
		return error_field(error, "from", EBUSY, "the parent has a volume, which a template cannot hold");
	if (options->net == VMM_SANDBOX_NET_USER && !options->allow) {
		options->allow = heritage->has_allow ? inherited->allow : NULL;
		options->allow_private |= heritage->allow_private;
	}
	return sandbox_check_options(options, error);
}

static bool has_mount_at(const struct mounts *mounts, const char *path)
{
	for (size_t i = 0; i < mounts->count; i++)
		if (!strcmp(mounts->table[i].path, path))
			return true;
	return false;
}

static int check_shares(const struct heritage *heritage, const struct mounts *own, struct vmm_error *error)
{
	for (const struct agent_mount *mount = heritage->mounts; mount < heritage->mounts + heritage->mount_count;
	     mount++)
		if (mount->kind != MOUNT_VOLUME && !mount->read_only && !has_mount_at(own, mount->path))
			return error_field(
				error, "shares", EBUSY,
				"the parent can write to its share at \"%s\", where two copies of a program could "
				"spoil each other's files; give the fork a share at that path, which may be the same "
				"one",
				mount->path);
	return 0;
}

static int explain_load(int result, const struct inherited *inherited, const struct vmm_sandbox *sandbox,
			struct vmm_error *error)
{
	if (!error)
		return result;
	sandbox_blame_load(error, result, "from");
	if (!strcmp(error->field, "disks") && result == -EINVAL)
		return error_field(error, "disks", EBUSY,
				   "a fork has a copy of each of its parent's volumes; mount this one at another path");
	/* A guest that booted with a tap has agreed on offloads that nothing else can do. */
	if (!strcmp(error->field, "from") && inherited->heritage.net == VMM_SANDBOX_NET_TAP &&
	    sandbox->net != VMM_SANDBOX_NET_TAP)
		return error_prefix(error, result, "the parent has a tap, so give the fork one");
	return result;
}

static int load(struct vmm_sandbox *sandbox, const struct inherited *inherited, struct vmm_error *error)
{
	const struct heritage *heritage = &inherited->heritage;
	const struct vmm_net *const interface[] = { &sandbox->network.device, NULL };
	struct vmm_load_request request = sandbox_load_request(sandbox);
	size_t settings_size = strings_size(inherited->image_settings);
	int result;

	sandbox->origin = ORIGIN_FORK;
	sandbox->image = heritage->image;
	sandbox->inherits_volumes = heritage->has_volumes;
	if (heritage->has_image_settings) {
		sandbox->image_settings = malloc(settings_size);
		if (!sandbox->image_settings)
			return error_no_memory(error);
		memcpy(sandbox->image_settings, inherited->image_settings, settings_size);
	}
	request.network_overrides = heritage->has_interface ? interface : NULL;
	request.added_nets = sandbox->has_new_interface ? interface : NULL;
	result = vmm_fork_load(sandbox->vm, inherited->parcel.fds[0], &request, error);
	return result < 0 ? explain_load(result, inherited, sandbox, error) : 0;
}

static int start_child(struct vmm_sandbox *sandbox, const struct inherited *inherited,
		       const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = check_shares(&inherited->heritage, &sandbox->mounts, error);

	sandbox->has_new_interface = !inherited->heritage.has_interface && sandbox_options_need_interface(options);
	/* A child with no user network keeps the list for its own forks. */
	if (!result && !sandbox->allow && inherited->heritage.has_allow)
		result = job_copy_words(&sandbox->allow, inherited->allow, "allow", error);
	if (!result)
		result = sandbox_acquire(sandbox, options, error) ?: load(sandbox, inherited, error);
	if (!result)
		result = mounts_check_image(&sandbox->mounts, &sandbox->image, error);
	return result ?: sandbox_launch(sandbox, options, error);
}

int vmm_sandbox_create_from(const struct vmm_from *from, const struct vmm_sandbox_options *options,
			    struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_sandbox_options own = { .size = sizeof(own) };
	struct inherited inherited = { 0 };
	struct vmm_sandbox *made = NULL;
	struct vmm_from checked;
	int result = sized_copy(&checked, sizeof(checked), from, "vmm_from", error);

	if (!result && options)
		result = sized_copy(&own, sizeof(own), options, "vmm_sandbox_options", error);
	if (!result)
		result = error_blame(error, unwrap(&inherited, checked.fork, error), "from");
	if (!result)
		result = inherit_options(&inherited, &own, error) ?: sandbox_open(&own, &made, error);
	if (!result) {
		made->will_follow = checked.will_follow;
		for (uint32_t i = 1; i < inherited.parcel.fd_count; i++)
			made->mounts.inherited_locks[made->mounts.inherited_count++] =
				fd_take(&inherited.parcel.fds[i]);
		result = start_child(made, &inherited, &own, error);
	}
	parcel_close(&inherited.parcel);
	if (result < 0) {
		vmm_sandbox_destroy(made);
		return result;
	}
	*sandbox = made;
	return 0;
}
