#include "container/hooks.h"

#include "container/child.h"
#include "container/log.h"

#define MAX_TIMEOUT_S (INT32_MAX / 1000)

const char hook_points[][16] = { "prestart", "createRuntime", "poststart", "poststop", "" };

static struct program read_hook(struct node hook)
{
	struct program program = { .path = node_absolute_path(node_get(hook, "path")) };
	const char **argv = node_texts(node_get(hook, "args"));
	int timeout_s = (int)node_integer(node_get(hook, "timeout"), 1, MAX_TIMEOUT_S, 0);

	if (argv && !*argv && (argv = reader_allocate(hook.reader, 1, sizeof(*argv))))
		*argv = program.path;
	program.argv = argv;
	program.env = node_get(hook, "env").json ? node_texts(node_get(hook, "env")) : NULL;
	program.timeout_ms = timeout_s ? timeout_s * 1000 : -1;
	return program;
}

void hooks_check(struct node hooks)
{
	static const char inside[][16] = { "createContainer", "startContainer" };

	for (size_t i = 0; i < ARRAY_SIZE(inside); i++)
		if (node_length(node_get(hooks, inside[i])))
			node_refuse(node_get(hooks, inside[i]), "a hook cannot enter the container, which is in a VM");
	for (size_t i = 0; *hook_points[i]; i++) {
		struct node list = node_get(hooks, hook_points[i]);

		for (size_t j = 0; j < node_length(list); j++)
			read_hook(node_at(list, j));
	}
}

int hooks_run(struct oci_state *state, const char *point, struct vmm_error *error)
{
	AUTO_READER struct reader reader = { .name = "config.json", .error = error };
	struct node list = node_get((struct node){ &reader, state->hooks, "hooks" }, point);
	json_auto_t *description = node_length(list) ? oci_state_describe(state) : NULL;
	AUTO_FREE char *input = description ? json_dumps(description, JSON_COMPACT) : NULL;

	for (size_t i = 0; i < node_length(list); i++) {
		struct program program = read_hook(node_at(list, i));
		int result = input ? reader.result : error_no_memory(error);

		program.input = input;
		if (!result)
			result = child_run(&program, error);
		if (!result)
			continue;
		error_prefix(error, result, "the %s hook", point);
		if (strncmp(point, "post", strlen("post")) != 0)
			return result;
		runtime_log("warning", error->message);
	}
	return 0;
}
