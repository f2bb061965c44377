/* create and run. All of config.json is checked before anything is made, and a failure takes away all that was. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "container/cgroups.h"
#include "container/commands.h"
#include "container/hooks.h"
#include "container/limits.h"
#include "container/log.h"

struct creation {
	struct call *call;
	struct reader settings_reader, reader;
	struct settings settings;
	struct spec spec;
	struct trees trees;
	struct oci_state state, pod;
	struct launch launch;
	char bundle[PATH_MAX];
	char created[TIME_TEXT_BYTES];
};

static void creation_close(struct creation *creation)
{
	fd_close(&creation->launch.socket);
	oci_state_close(&creation->state);
	oci_state_close(&creation->pod);
	reader_close(&creation->reader);
	reader_close(&creation->settings_reader);
}

static bool is_namespace_of(const char *path, pid_t pid, const char *kind)
{
	struct stat given, other;
	char own[64];

	snprintf(own, sizeof(own), "/proc/%d/ns/%s", pid, kind);
	return !stat(path, &given) && !stat(own, &other) && given.st_dev == other.st_dev &&
	       given.st_ino == other.st_ino;
}

/* The annotation only names the pod. What shows that the engine means it is the network namespace. */
static int find_pod(struct creation *creation, struct vmm_error *error)
{
	static const char kinds[][4] = { "net", "ipc", "uts", "pid" };
	const struct spec *spec = &creation->spec;
	const char *paths[] = { spec->network_path, spec->ipc_path, spec->uts_path, spec->pid_path };
	struct oci_state *pod = &creation->pod;
	int result = oci_state_open(pod, creation->call->root, spec->pod, false, error);

	if (result < 0)
		return error_prefix(error, result, "cannot find the container's pod");
	if (pod->status == CREATING || pod->status == STOPPED || !oci_state_has_vm(pod))
		return error_set(error, ESRCH, "the pod %s has no VM that runs", pod->id);
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		if (paths[i] && !is_namespace_of(paths[i], pod->pid, kinds[i]))
			return error_set(error, EINVAL, "the container's %s namespace is not that of its pod %s",
					 kinds[i], pod->id);
	return 0;
}

static int read_bundle(struct creation *creation, struct vmm_error *error)
{
	const char *bundle = creation->call->bundle ?: ".";
	struct spec *spec = &creation->spec;
	char path[PATH_MAX + sizeof("/config.json")];
	int result = settings_load(&creation->settings, &creation->settings_reader, creation->call->config, error);
	struct node top;

	if (result < 0)
		return result;
	if (!realpath(bundle, creation->bundle))
		return error_errno(error, "cannot open the bundle \"%s\"", bundle);
	snprintf(path, sizeof(path), "%s/config.json", creation->bundle);
	top = reader_load(&creation->reader, path, error);
	creation->reader.name = "config.json";
	spec_read(spec, top, &creation->settings);
	spec->container.id = creation->call->id;
	spec->container.hold = true;
	spec->container.limits = limits_for_guest(&creation->reader, &spec->resources);
	return creation->reader.result;
}

/* A pod's resources are the sum of its containers' limits, which leaves out those that have none. The kubelet shows
 * that there are such by setting no limit on the pod's cgroup. They get the room of a pod with no limits. */
static struct vm_size size_vm(const struct creation *creation)
{
	const struct spec *spec = &creation->spec;
	const struct resources *pod = &spec->pod_resources;
	const struct settings *settings = &creation->settings;
	struct vm_size size = limits_size_vm(spec->role == POD_SANDBOX ? pod : &spec->resources, settings);
	bool by_systemd = creation->call->systemd_cgroup;

	if (pod->memory > 0 && cgroups_parent_lacks(CGROUP_MEMORY, spec->cgroups_path, by_systemd))
		size.memory_mib += settings->memory_mib;
	if (pod->cpu_quota > 0 && cgroups_parent_lacks(CGROUP_CPU, spec->cgroups_path, by_systemd))
		size.cpus = (uint32_t)min_u64(size.cpus + settings->cpus, VMM_MAX_VCPUS);
	return size;
}

static int plan(struct creation *creation, struct vmm_error *error)
{
	const struct spec *spec = &creation->spec;
	struct oci_state *state = &creation->state;
	struct vm_size size = size_vm(creation);
	int result = spec->pod ? find_pod(creation, error) : 0;

	if (!result && spec->network_path && is_namespace_of(spec->network_path, getpid(), "net"))
		result = error_set(error, EINVAL, "a VM cannot use the host's network namespace");
	if (!result)
		result = trees_plan(&creation->trees, &creation->spec, &creation->reader, creation->bundle,
				    &creation->settings);
	if (result < 0)
		return result;
	state->bundle = creation->bundle;
	state->rootfs = creation->trees.items[0].source;
	state->created = runtime_time(creation->created);
	state->vm = spec->pod ?: creation->call->id;
	state->network_path = spec->pod ? NULL : spec->network_path;
	state->memory_mib = spec->pod ? creation->pod.memory_mib : size.memory_mib;
	state->cpus = spec->pod ? creation->pod.cpus : size.cpus;
	state->cpu_quota = spec->resources.cpu_quota;
	state->cpu_period = spec->resources.cpu_period;
	state->annotations = spec->annotations;
	state->hooks = spec->hooks;
	state->process_json = spec->process_json;
	return 0;
}

static int save_seccomp(const struct creation *creation, struct vmm_error *error)
{
	const struct vmm_container *container = &creation->spec.container;
	char path[PATH_MAX];
	AUTO_CLOSE int fd =
		open(oci_state_file(&creation->state, "seccomp", path), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	if (fd < 0 || fd_write_all(fd, container->seccomp, container->seccomp_size) < 0)
		return error_errno(error, "cannot write \"%s\"", path);
	return 0;
}

/* The state names each thing before it is made, so that delete finds it after a kill. */
static int prepare(struct creation *creation, struct vmm_error *error)
{
	const struct spec *spec = &creation->spec;
	struct oci_state *state = &creation->state;
	const struct oci_state *vm = spec->pod ? &creation->pod : state;
	int result = cgroups_name(&creation->reader, spec->cgroups_path, state->id, creation->call->systemd_cgroup,
				  &state->cgroup, error);

	if (!result)
		result = oci_state_save(state, error) ?: save_seccomp(creation, error);
	if (!result)
		result = trees_reserve(&creation->trees, vm, state->id, error);
	return result < 0 || !spec->pod ? result : trees_add(&creation->trees, vm, error);
}

static int start_proxy(struct creation *creation, struct vmm_error *error)
{
	struct launch *launch = &creation->launch;
	struct oci_state *state = &creation->state;
	int result;

	*launch = (struct launch){
		.options = &creation->call->launch,
		.process = &creation->spec.process,
		.container = &creation->spec.container,
		.state = state,
		.vm = creation->spec.pod ? &creation->pod : NULL,
		.spec = &creation->spec,
		.trees = &creation->trees,
		.settings = &creation->settings,
	};
	result = launch_begin(launch, error);
	if (*launch->cgroup || !result)
		state->cgroup = *launch->cgroup ? launch->cgroup : NULL;
	if (!result)
		result = oci_state_adopt(state, launch->pid, error) ?: oci_state_save(state, error);
	return result;
}

/* The hooks run while the guest boots. */
static int finish(struct creation *creation, struct vmm_error *error)
{
	struct oci_state *state = &creation->state;
	int result = hooks_run(state, "prestart", error) ?: hooks_run(state, "createRuntime", error);

	if (!result)
		result = launch_await(&creation->launch, error);
	if (result < 0)
		return result;
	state->status = CREATED;
	return oci_state_save(state, error) ?: launch_commit(&creation->launch, error);
}

static int create(struct creation *creation)
{
	struct call *call = creation->call;
	struct vmm_error *error = &call->error, later;
	int result = read_bundle(creation, error) ?: plan(creation, error);

	if (!result)
		result = oci_state_create(&creation->state, call->root, call->id, error);
	if (result < 0)
		return result;
	result = prepare(creation, error);
	if (!result)
		result = start_proxy(creation, error) ?: finish(creation, error);
	if (result < 0) {
		creation->state.status = CREATING;
		if (container_destroy(&creation->state, &later) < 0)
			runtime_log("warning", later.message);
	}
	fd_close(&creation->state.lock);
	return result;
}

#define CREATION(call)                                                                                                 \
	{                                                                                                              \
		.call = (call), .state = STATE_NONE, .pod = STATE_NONE, .launch.socket = -1                            \
	}

int command_create(struct call *call)
{
	__attribute__((cleanup(creation_close))) struct creation creation = CREATION(call);

	call->launch.detach = true;
	return create(&creation);
}

int command_run(struct call *call)
{
	__attribute__((cleanup(creation_close))) struct creation creation = CREATION(call);
	struct call deletion = { .root = call->root, .id = call->id, .force = true };
	int result = create(&creation);

	call->failure_status = creation.launch.status;
	if (result < 0)
		return result;
	result = command_start(call);
	if (!result && call->launch.detach)
		return 0;
	if (!result)
		result = launch_follow(&creation.launch);
	if (command_delete(&deletion) < 0)
		runtime_log("warning", deletion.error.message);
	return result;
}
