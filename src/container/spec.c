#include "container/spec.h"

#include <sched.h>
#include <string.h>

#include "container/hooks.h"

#define CRI "io.kubernetes.cri."
#define CRIO "io.kubernetes.cri-o."

/* clang-format off */
static const struct word namespace_types[] = {
	{ "cgroup", CLONE_NEWCGROUP }, { "ipc", CLONE_NEWIPC }, { "mount", CLONE_NEWNS }, { "network", CLONE_NEWNET },
	{ "pid", CLONE_NEWPID }, { "time", CLONE_NEWTIME }, { "user", CLONE_NEWUSER }, { "uts", CLONE_NEWUTS },
	{ "", 0 },
};
/* clang-format on */

static int64_t read_pod_number(struct node annotations, const char *key)
{
	struct node node = node_get(annotations, key);
	const char *text = node_text(node) ?: "0";
	char *end;
	int64_t number = strtoll(text, &end, 10);

	if (*end || end == text || number < -1 || number == INT64_MAX)
		node_refuse(node, "\"%s\" is not a number", text);
	return number;
}

/* An annotation only ever says which pod a container is in, and how large that pod is. */
static void read_pod(struct spec *spec, struct node annotations)
{
	static const struct word roles[] = { { "sandbox", POD_SANDBOX }, { "container", POD_MEMBER }, { "", 0 } };
	struct node role = node_get(annotations, CRI "container-type"), pod = node_get(annotations, CRI "sandbox-id");

	if (!role.json) {
		role = node_get(annotations, CRIO "ContainerType");
		pod = node_get(annotations, CRIO "SandboxID");
	}
	spec->role = role.json ? node_choose(role, roles, "sandbox or container") : POD_NONE;
	spec->pod = spec->role == POD_MEMBER ? node_required_text(pod) : NULL;
	if (spec->pod && vmm_container_check_id(spec->pod, NULL) < 0)
		node_refuse(pod, "\"%s\" is not a container's id", spec->pod);
	if (spec->role != POD_SANDBOX)
		return;
	spec->pod_resources.memory = read_pod_number(annotations, CRI "sandbox-memory");
	spec->pod_resources.cpu_quota = read_pod_number(annotations, CRI "sandbox-cpu-quota");
	spec->pod_resources.cpu_period = read_pod_number(annotations, CRI "sandbox-cpu-period");
}

static void note_path(struct spec *spec, uint32_t type, struct node node)
{
	const char *path = node_is_blank(node) ? NULL : node_absolute_path(node);
	bool is_in_proc = path && !strncmp(path, "/proc/", strlen("/proc/"));

	if (type == CLONE_NEWNET)
		spec->network_path = path;
	else if (type == CLONE_NEWIPC)
		spec->ipc_path = path;
	else if (type == CLONE_NEWUTS)
		spec->uts_path = path;
	else if (type == CLONE_NEWPID)
		spec->pid_path = path;
	else if (path)
		node_refuse(node, "a VM cannot join a namespace of this kind");

	if (spec->role == POD_MEMBER && path && type != CLONE_NEWNET)
		spec->container.shared_namespaces |= type;
	/* An engine makes a container's own namespaces as files, and names another container's by its process. */
	if (spec->role != POD_MEMBER && (is_in_proc || spec->pid_path))
		node_refuse(node, "a VM cannot share the namespace of another container; put both in one pod");
}

static void read_namespaces(struct spec *spec, struct node list)
{
	uint32_t found = 0;

	for (size_t i = 0; i < node_length(list); i++) {
		struct node item = node_at(list, i);
		uint32_t type = node_choose(node_get(item, "type"), namespace_types, "a kind of namespace");

		if (found & type)
			node_refuse(item, "that kind of namespace is named twice");
		if (type == CLONE_NEWUSER)
			node_refuse(item, "user namespaces are not supported; the VM's root is not the host's anyway");
		found |= type;
		note_path(spec, type, node_get(item, "path"));
	}
	for (const struct word *type = namespace_types; *type->text; type++)
		if (type->value & ~found & (CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWUTS))
			node_refuse(list, "a VM cannot use the host's %s namespace", type->text);
	if (spec->role == POD_MEMBER && !spec->network_path)
		node_refuse(list, "a container in a pod cannot have a network of its own");
	spec->container.peer = spec->pod;
}

static const char **read_paths(struct node list)
{
	for (size_t i = 0; i < node_length(list); i++)
		node_absolute_path(node_at(list, i));
	return node_texts(list);
}

/* A sandbox starts with Docker's settings, and a new network namespace with these. */
static const char **read_sysctls(struct node object, bool has_network)
{
	static const char *const usual[] = { "net.ipv4.ip_unprivileged_port_start=1024",
					     "net.ipv4.ping_group_range=1 0" };
	const char **given = node_pairs(object);
	size_t count = json_object_size(object.json);
	const char **all = reader_allocate(object.reader, ARRAY_SIZE(usual) + count, sizeof(*all));

	if (!all || !has_network)
		return given;
	memcpy(mempcpy((void *)all, usual, sizeof(usual)), (void *)given, count * sizeof(*all));
	return all;
}

static void read_linux(struct spec *spec, struct node node, const struct settings *settings)
{
	static const char unsupported[][16] = { "uidMappings", "gidMappings", "timeOffsets", "intelRdt",
						"personality", "netDevices",  "memoryPolicy" };
	struct vmm_container *container = &spec->container;
	struct node propagation = node_get(node, "rootfsPropagation");

	read_namespaces(spec, node_get(node, "namespaces"));
	for (size_t i = 0; i < ARRAY_SIZE(unsupported); i++)
		node_refuse_unless_blank(node_get(node, unsupported[i]), "this is not supported in a VM");
	if (strstr(node_text(propagation) ?: "", "shared"))
		node_refuse(propagation, "the guest's mounts cannot reach the host");
	spec_check_label(node_get(node, "mountLabel"), settings);
	container->masked_paths = read_paths(node_get(node, "maskedPaths"));
	container->read_only_paths = read_paths(node_get(node, "readonlyPaths"));
	container->sysctls = read_sysctls(node_get(node, "sysctl"), spec->role != POD_MEMBER);
	spec->cgroups_path = node_text(node_get(node, "cgroupsPath"));
	spec_read_devices(spec, node);
	spec_read_resources(&spec->resources, node_get(node, "resources"));
	if (spec->role == POD_MEMBER && (spec->resources.cpus || spec->resources.mems))
		node_refuse(node_get(node, "resources"), "a container in a pod cannot choose the host's processors");
	spec_read_seccomp(container, node_get(node, "seccomp"));
}

void spec_read(struct spec *spec, struct node top, const struct settings *settings)
{
	struct node version = node_get(top, "ociVersion"), root = node_get(top, "root");
	struct node annotations = node_get(top, "annotations"), process = node_get(top, "process");
	struct vmm_container *container = &spec->container;

	*spec = (struct spec){ .container.size = sizeof(*container) };
	if (strncmp(node_required_text(version), "1.", 2) != 0)
		node_refuse(version, "only version 1 of the specification is supported");
	read_pod(spec, annotations);
	container->root = node_required_text(node_get(root, "path"));
	container->root_is_read_only = node_flag(node_get(root, "readonly"));
	container->hostname = node_optional_text(node_get(top, "hostname"));
	container->domainname = node_optional_text(node_get(top, "domainname"));
	spec_read_process(&spec->process, container, process, settings);
	spec_read_mounts(spec, node_get(top, "mounts"), settings);
	read_linux(spec, node_get(top, "linux"), settings);
	hooks_check(node_get(top, "hooks"));
	spec->annotations = annotations.json;
	spec->hooks = node_get(top, "hooks").json;
	spec->process_json = process.json;
}
