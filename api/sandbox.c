/* PUT /sandbox, which starts the process's VM as a sandbox, and the table of the sandbox's routes. */
#include "api/sandbox.h"

#include <string.h>
#include <sys/stat.h>
#include <vmm_fork.h>

#include "api/cache_dir.h"
#include "api/sandbox_lists.h"
#include "base/fd.h"

struct body {
	struct vmm_sandbox_options options;
	const char *image;
	const char *from;
	enum api_pull pull;
	json_t *env;
	json_t *allow;
	json_t *publish;
	json_t *shares;
	json_t *disks;
	bool no_cache;
};

static const char *const root_device_names[] = {
	[VMM_ROOT_AUTO] = "auto", [VMM_ROOT_PMEM] = "pmem", [VMM_ROOT_BLOCK] = "block", NULL
};
static const char *const pull_names[] = {
	[API_PULL_MISSING] = "missing", [API_PULL_ALWAYS] = "always", [API_PULL_NEVER] = "never", NULL
};
static const char *const net_names[] = {
	[VMM_SANDBOX_NET_NONE] = "none", [VMM_SANDBOX_NET_USER] = "user", [VMM_SANDBOX_NET_TAP] = "tap", NULL
};

/* The options are the body's first member, so their offsets hold in both. */
static const struct field sandbox_fields[] = {
	FIELD(vmm_sandbox_options, root),
	FIELD(body, image),
	FIELD(body, pull, .names = pull_names),
	{ .name = "template", .offset = offsetof(struct vmm_sandbox_options, template_dir), .type = FIELD_STRING },
	FIELD(body, from),
	FIELD(vmm_sandbox_options, kernel),
	FIELD(vmm_sandbox_options, kernel_args),
	FIELD(vmm_sandbox_options, cpus, .min = 1, .max = VMM_MAX_VCPUS),
	FIELD(vmm_sandbox_options, memory_mib, .min = 1),
	FIELD(vmm_sandbox_options, disk_size_mib, .min = 1),
	FIELD(vmm_sandbox_options, root_device, .names = root_device_names),
	FIELD(vmm_sandbox_options, name),
	FIELD(vmm_sandbox_options, user),
	FIELD(vmm_sandbox_options, workdir),
	FIELD(body, env),
	FIELD(body, shares),
	FIELD(body, disks),
	FIELD(vmm_sandbox_options, net, .names = net_names),
	FIELD(body, allow),
	FIELD(vmm_sandbox_options, allow_private),
	FIELD(body, publish),
	FIELD(vmm_sandbox_options, tap),
	FIELD(vmm_sandbox_options, ip),
	FIELD(vmm_sandbox_options, gateway),
	FIELD(vmm_sandbox_options, dns),
	FIELD(vmm_sandbox_options, scratch_dir),
	FIELD(vmm_sandbox_options, for_template),
	FIELD(vmm_sandbox_options, cache_dir),
	FIELD(body, no_cache),
	{ 0 },
};

static int check_alone(const struct call *call, struct vmm_error *error)
{
	for (size_t i = 0; i < SECTION_COUNT; i++) {
		const struct section *section = sections[i];
		bool is_set = section_item(section, call_config(call), 0);

		if (section == &machine_section)
			is_set = call->api->machine_set;
		else if (section == &cpu_section)
			is_set = call_config(call)->cpu;
		else if (section == &serial_section)
			is_set = call_config(call)->serial->serial_out_path;
		if (is_set)
			return error_set(error, EBUSY, "a sandbox brings its own machine, so %s cannot be set too",
					 section->key);
	}
	return 0;
}

/* As for `vmm run`; but a jail has only its root. */
static const char *default_scratch_dir(void)
{
	const char *temporary = scratch_dir_of_user();
	struct stat status;

	if (temporary)
		return temporary;
	return stat("/var/tmp", &status) < 0 ? "." : NULL;
}

/* For a key that needs another program. */
static int require_helper(const struct api *api, const char *key, const char *program, struct vmm_error *error)
{
	if (api->may_run_helpers)
		return 0;
	return error_field(error, key, EPERM, "the seccomp filter forbids running %s; start vmm with --allow-helpers",
			   program);
}

static int find_image(const struct api *api, struct body *body, struct vmm_error *error)
{
	int result = api->sandbox_hooks.find_image(body->image, body->pull, api->may_run_helpers, &body->options.image,
						   error);

	if (result == -EPERM && !api->may_run_helpers)
		error_prefix(error, result, "pulling needs --allow-helpers");
	return error_blame(error, result, "image");
}

/* Returns the fork. A child has its parent's kind of network unless the body names one. */
static int find_parent(const struct call *call, struct body *body, struct vmm_error *error)
{
	const char *scratch_dir = body->options.scratch_dir ? body->options.scratch_dir : default_scratch_dir();
	AUTO_CLOSE int fork = call->api->sandbox_hooks.find_parent(body->from, scratch_dir, error);
	int result = fork < 0 ? fork : 0;

	if (!result && !call_value(call, "net"))
		result = vmm_sandbox_fork_net(fork, &body->options.net, error);
	return result < 0 ? error_blame(error, result, "from") : fd_take(&fork);
}

/* The guest stays paused. fork may be -1. */
static int create(struct api *api, struct vmm_sandbox_options *options, int fork, struct vmm_error *error)
{
	int result = options->net == VMM_SANDBOX_NET_USER ? require_helper(api, "net", "passt", error) : 0;

	if (result < 0)
		return result;
	if (!options->scratch_dir)
		options->scratch_dir = default_scratch_dir();
	options->log = api->options.log;
	options->thread_start = api->sandbox_hooks.confine_thread;
	options->paused = true;
	if (fork >= 0)
		return vmm_sandbox_create_from(&(struct vmm_from){ .size = sizeof(struct vmm_from), .fork = fork },
					       options, &api->sandbox, error);
	result = vmm_sandbox_create(options, &api->sandbox, error);
	if (result < 0 && error->field && strcmp(error->field, "template_dir") == 0)
		error->field = "template";
	return result;
}

/* Every thread is confined before the guest's first instruction. */
static int start(struct call *call, struct vmm_sandbox_options *options, int fork, struct vmm_error *error)
{
	struct api *api = call->api;
	int result = create(api, options, fork, error);

	if (!result)
		result = encoder_start(api->sandbox_hooks.confine_encoder, &api->encoder, error);
	if (result < 0) {
		vmm_sandbox_destroy(api->sandbox);
		api->sandbox = NULL;
		return result;
	}
	vmm_destroy(api->vm);
	api->vm = vmm_sandbox_vm(api->sandbox);
	api->sandbox_settings = call->body ? json_incref(call->body) : json_object();
	api->sandbox_hooks.release_guest(api->vm);
	metrics_flush(api);
	return 0;
}

static int put_section(struct call *call, struct vmm_error *error)
{
	struct body body = { .options.size = sizeof(body.options) };
	AUTO_STRINGS struct strings env = { 0 };
	AUTO_STRINGS struct strings allow = { 0 };
	AUTO_STRINGS struct strings publish = { 0 };
	struct mount_list shares = { 0 };
	struct mount_list disks = { 0 };
	AUTO_CLOSE int fork = -1;
	char cache_dir[PATH_MAX];
	int result = call->body ? schema_decode(sandbox_fields, call->body, &body, error) : 0;

	if (!result)
		result = decode_environment(body.env, &env, error);
	if (!result)
		result = decode_strings("allow", body.allow, &allow, error);
	if (!result)
		result = decode_strings("publish", body.publish, &publish, error);
	if (!result)
		result = decode_mounts("shares", body.shares, &shares, error);
	if (!result)
		result = decode_mounts("disks", body.disks, &disks, error);
	if (!result && !body.image && call_value(call, "pull"))
		result = error_field(error, "pull", EINVAL, "it needs an image");
	if (result < 0)
		return result;
	body.options.env = strings_list(&env);
	body.options.shares = shares.list;
	body.options.disks = disks.list;
	body.options.allow = strings_list(&allow);
	body.options.publish = strings_list(&publish);

	result = check_alone(call, error);
	if (!result)
		result = cache_dir_choose(&body.options, body.no_cache, cache_dir, error);
	if (!result && body.image)
		result = find_image(call->api, &body, error);
	if (!result && body.from)
		result = fork = find_parent(call, &body, error);
	return result < 0 ? result : start(call, &body.options, fork, error);
}

static int put_sandbox(struct call *call, struct vmm_error *error)
{
	return put_section(call, error) ?: reply_when_ready(call, error);
}

static const struct route routes[] = {
	{ PUT, "/sandbox", put_sandbox, BEFORE_START, MAYBE_SETTINGS, "" },
	{ DELETE, "/sandbox", stop_sandbox, IN_SANDBOX, QUERY, "" },
	{ POST, "/sandbox/exec", exec_in_sandbox, IN_SANDBOX, SETTINGS, "" },
	{ GET, "/sandbox/files", get_sandbox_file, IN_SANDBOX, QUERY, "" },
	{ PUT, "/sandbox/files", put_sandbox_file, IN_SANDBOX, RAW, "" },
	{ PUT, "/sandbox/template", put_sandbox_template, IN_SANDBOX, SETTINGS, "" },
	{ 0 },
};

const struct section sandbox_section = {
	.key = "sandbox",
	.put = put_section,
	.routes = routes,
	.stage = STAGE_START,
	.shown_only_if_set = true,
};
