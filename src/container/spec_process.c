#include <string.h>
#include <sys/capability.h>
#include <sys/resource.h>

#include "container/spec.h"

#define MAX_GROUPS 16384

/* clang-format off */
static const struct word resources[] = {
	WORD(RLIMIT_AS), WORD(RLIMIT_CORE), WORD(RLIMIT_CPU), WORD(RLIMIT_DATA), WORD(RLIMIT_FSIZE),
	WORD(RLIMIT_LOCKS), WORD(RLIMIT_MEMLOCK), WORD(RLIMIT_MSGQUEUE), WORD(RLIMIT_NICE), WORD(RLIMIT_NOFILE),
	WORD(RLIMIT_NPROC), WORD(RLIMIT_RSS), WORD(RLIMIT_RTPRIO), WORD(RLIMIT_RTTIME), WORD(RLIMIT_SIGPENDING),
	WORD(RLIMIT_STACK), { "", 0 },
};
/* clang-format on */

/* Returns its bit, or 0. */
static uint64_t find_capability(const char *name)
{
	cap_value_t number;

	if (strncmp(name, "CAP_", strlen("CAP_")) != 0 || cap_from_name(name, &number) < 0 || number > CAP_LAST_CAP)
		return 0;
	return BIT(number);
}

static uint64_t read_set(struct node list)
{
	uint64_t set = 0;

	for (size_t i = 0; i < node_length(list); i++) {
		const char *name = node_required_text(node_at(list, i));

		if (!find_capability(name))
			node_refuse(node_at(list, i), "\"%s\" is not a capability", name);
		set |= find_capability(name);
	}
	return set;
}

static void read_capabilities(struct vmm_capabilities *sets, struct node node)
{
	sets->bounding = read_set(node_get(node, "bounding"));
	sets->permitted = read_set(node_get(node, "permitted"));
	sets->effective = read_set(node_get(node, "effective"));
	sets->inheritable = read_set(node_get(node, "inheritable"));
	sets->ambient = read_set(node_get(node, "ambient"));
}

static void read_user(struct vmm_container *container, struct node user)
{
	struct node list = node_get(user, "additionalGids");
	size_t count = node_length(list);
	uint32_t *groups = reader_allocate(user.reader, count, sizeof(*groups));

	container->uid = (uint32_t)node_integer(node_get(user, "uid"), 0, UINT32_MAX - 1, 0);
	container->gid = (uint32_t)node_integer(node_get(user, "gid"), 0, UINT32_MAX - 1, 0);
	container->umask = (uint32_t)node_integer(node_get(user, "umask"), 0, 0777, 022);
	if (count > MAX_GROUPS)
		node_refuse(list, "there are more than %d", MAX_GROUPS);
	for (size_t i = 0; groups && i < count; i++)
		groups[i] = node_u32(node_at(list, i), 0);
	container->groups = groups;
	container->group_count = count;
}

static void read_rlimits(struct vmm_container *container, struct node list)
{
	size_t count = node_length(list);
	struct vmm_rlimit *limits = reader_allocate(list.reader, count, sizeof(*limits));
	uint64_t found = 0;

	for (size_t i = 0; limits && i < count; i++) {
		struct node item = node_at(list, i);

		limits[i].resource = node_choose(node_get(item, "type"), resources, "a kind of limit");
		limits[i].soft = node_u64(node_get(item, "soft"), 0);
		limits[i].hard = node_u64(node_get(item, "hard"), 0);
		if (found & BIT(limits[i].resource))
			node_refuse(item, "that limit is named twice");
		found |= BIT(limits[i].resource);
	}
	container->rlimits = limits;
	container->rlimit_count = count;
}

void spec_check_label(struct node label, const struct settings *settings)
{
	const char *text = node_text(label);

	if (text && *text && strcmp(text, "unconfined") != 0 && !settings->ignore_labels)
		node_refuse(label,
			    "the guest has neither AppArmor nor SELinux to apply \"%s\"; to run without them, set "
			    "\"ignore_labels\": true in %s",
			    text, settings->path);
}

void spec_read_process(struct process_spec *process, struct vmm_container *container, struct node node,
		       const struct settings *settings)
{
	static const char unsupported[][16] = { "scheduler", "ioPriority", "execCPUAffinity" };
	struct node size = node_get(node, "consoleSize"), env = node_get(node, "env");

	node_required_text(node_at(node_get(node, "args"), 0));
	process->argv = node_texts(node_get(node, "args"));
	process->env = node_texts(env);
	for (size_t i = 0; process->env && process->env[i]; i++)
		if (*process->env[i] == '=' || !strchr(process->env[i], '='))
			node_refuse(node_at(env, i), "\"%s\" is not NAME=VALUE", process->env[i]);
	process->cwd = node_absolute_path(node_get(node, "cwd"));
	process->terminal = node_flag(node_get(node, "terminal"));
	process->rows = (uint16_t)node_integer(node_get(size, "height"), 0, UINT16_MAX, 0);
	process->columns = (uint16_t)node_integer(node_get(size, "width"), 0, UINT16_MAX, 0);
	process->has_capabilities = node_get(node, "capabilities").json;

	read_user(container, node_get(node, "user"));
	read_capabilities(&container->capabilities, node_get(node, "capabilities"));
	read_rlimits(container, node_get(node, "rlimits"));
	container->no_new_privs = node_flag(node_get(node, "noNewPrivileges"));
	container->oom_score_adj = (int32_t)node_integer(node_get(node, "oomScoreAdj"), -1000, 1000, 0);
	spec_check_label(node_get(node, "apparmorProfile"), settings);
	spec_check_label(node_get(node, "selinuxLabel"), settings);
	for (size_t i = 0; i < ARRAY_SIZE(unsupported); i++)
		node_refuse_unless_blank(node_get(node, unsupported[i]), "this is not supported in a VM");
}
