/* The commands that only print. */
#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <sys/capability.h>

#include "container/cgroups.h"
#include "container/commands.h"
#include "container/hooks.h"

/* Takes over the reference. */
static int print(struct call *call, json_t *json)
{
	bool failed = !json || json_dumpf(json, stdout, JSON_INDENT(2)) < 0 || putchar('\n') < 0;

	json_decref(json);
	return failed ? error_errno(&call->error, "cannot write the output") : 0;
}

/* Returns 1 for JSON. */
static int choose_format(struct call *call)
{
	if (!call->format || !strcmp(call->format, "table") || !strcmp(call->format, "json"))
		return call->format && !strcmp(call->format, "json");
	return error_set(&call->error, EINVAL, "--format: \"%s\" is neither table nor json", call->format);
}

int command_state(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;

	return oci_state_open(&state, call->root, call->id, false, &call->error)
		       ?: print(call, oci_state_describe(&state));
}

static int list_one(struct call *call, const char *id, json_t *list)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	int result = oci_state_open(&state, call->root, id, false, &call->error);

	if (result < 0)
		return result == -ENOENT ? 0 : result;
	if (call->quiet)
		puts(id);
	else if (list)
		json_array_append_new(list, oci_state_describe(&state));
	else
		printf("%-24s %-8d %-9s %-31s %s\n", id, state.status == STOPPED ? 0 : state.pid,
		       status_names[state.status].text, state.created ?: "", state.bundle ?: "");
	return 0;
}

static int is_container(const struct dirent *entry)
{
	return entry->d_type != DT_REG && !vmm_container_check_id(entry->d_name, NULL);
}

int command_list(struct call *call)
{
	int result = choose_format(call);
	json_auto_t *list = result > 0 && !call->quiet ? json_array() : NULL;
	AUTO_FREE struct dirent **entries = NULL;
	int count = result < 0 ? 0 : scandir(call->root, &entries, is_container, alphasort);

	if (count < 0 && errno != ENOENT)
		return error_errno(&call->error, "cannot read \"%s\"", call->root);
	if (!result && !call->quiet)
		printf("%-24s %-8s %-9s %-31s %s\n", "ID", "PID", "STATUS", "CREATED", "BUNDLE");
	for (int i = 0; i < count; i++) {
		if (result >= 0)
			result = list_one(call, entries[i]->d_name, list);
		free(entries[i]);
	}
	if (result < 0)
		return result;
	return list ? print(call, json_incref(list)) : 0;
}

static void add_pid(void *list, pid_t pid)
{
	json_array_append_new(list, json_integer(pid));
}

/* Engines look these up on the host, so they are the proxies and not the guest's processes. */
int command_ps(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	json_auto_t *list = json_array();
	int format = choose_format(call);
	int result = format < 0 ? format : oci_state_open(&state, call->root, call->id, false, &call->error);

	if (result < 0)
		return result;
	if (state.cgroup)
		cgroups_visit(state.cgroup, add_pid, list);
	else if (state.status != STOPPED && state.pid)
		add_pid(list, state.pid);
	if (format)
		return print(call, json_incref(list));
	puts("PID");
	for (size_t i = 0; i < json_array_size(list); i++)
		printf("%" JSON_INTEGER_FORMAT "\n", json_integer_value(json_array_get(list, i)));
	return 0;
}

static json_t *list_words(const struct word *table)
{
	json_t *list = json_array();

	for (; *table->text; table++)
		json_array_append_new(list, json_string(table->text));
	return list;
}

static json_t *list_capabilities(void)
{
	json_t *list = json_array();

	for (cap_value_t number = 0; number <= CAP_LAST_CAP; number++) {
		char *name = cap_to_name(number);

		for (char *c = name; c && *c; c++)
			*c = (char)toupper(*c);
		json_array_append_new(list, json_string(name));
		cap_free(name);
	}
	return list;
}

int command_features(struct call *call)
{
	json_t *hooks = json_array();
	json_t *cgroup =
		json_pack("{s:b, s:b, s:b, s:b, s:b}", "v1", 1, "v2", 1, "systemd", 1, "systemdUser", 1, "rdma", 0);
	json_t *seccomp = json_pack("{s:b, s:o, s:o, s:[s, s]}", "enabled", 1, "actions",
				    list_words(spec_seccomp_actions), "operators", list_words(spec_seccomp_operators),
				    "archs", "SCMP_ARCH_X86_64", "SCMP_ARCH_X86");
	json_t *linux_features = json_pack("{s:[s, s, s, s, s, s], s:o, s:o, s:o, s:{s:b}, s:{s:b}, s:{s:b}}",
					   "namespaces", "cgroup", "ipc", "mount", "network", "pid", "uts",
					   "capabilities", list_capabilities(), "cgroup", cgroup, "seccomp", seccomp,
					   "apparmor", "enabled", 0, "selinux", "enabled", 0, "intelRdt", "enabled", 0);

	for (size_t i = 0; *hook_points[i]; i++)
		json_array_append_new(hooks, json_string(hook_points[i]));
	return print(call, json_pack("{s:s, s:s, s:o, s:o, s:o}", "ociVersionMin", "1.0.0", "ociVersionMax",
				     OCI_VERSION, "hooks", hooks, "mountOptions", list_words(spec_mount_options),
				     "linux", linux_features));
}
