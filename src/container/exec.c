/* exec: another process in a container that runs. */
#include <fcntl.h>
#include <string.h>

#include "base/fd.h"
#include "cli/options.h"
#include "container/commands.h"

/* Takes UID[:GID], and keeps the rest of the usual user: its other groups and its umask. Returns NULL for bad text. */
static json_t *describe_user(const char *text, json_t *usual)
{
	const char *colon = strchr(text, ':');
	AUTO_FREE char *user = strndup(text, strcspn(text, ":"));
	uint64_t uid, gid = (uint64_t)json_integer_value(json_object_get(usual, "gid"));
	json_t *changed;

	if (!user || options_number(user, 0, UINT32_MAX, &uid, NULL) < 0 ||
	    (colon && options_number(colon + 1, 0, UINT32_MAX, &gid, NULL) < 0))
		return NULL;
	changed = json_pack("{s:I, s:I}", "uid", (json_int_t)uid, "gid", (json_int_t)gid);
	json_object_update_missing(changed, usual);
	return changed;
}

/* With no --process, it is the container's first process with what the command line changes. */
static int describe_process(struct call *call, json_t *process)
{
	json_t *args = json_array(), *env = json_object_get(process, "env");
	bool failed =
		json_object_set_new(process, "args", args) || json_object_set_new(process, "terminal", json_false());

	if (!*call->rest)
		return error_set(&call->error, EINVAL, "name a command after the id, or give --process");
	for (char **word = call->rest; *word; word++)
		failed |= json_array_append_new(args, json_string(*word)) != 0;
	if (!json_is_array(env))
		failed |= json_object_set_new(process, "env", env = json_array()) != 0;
	for (const char **variable = call->env; *variable; variable++)
		failed |= json_array_append_new(env, json_string(*variable)) != 0;
	if (call->cwd)
		failed |= json_object_set_new(process, "cwd", json_string(call->cwd)) != 0;
	if (call->user &&
	    json_object_set_new(process, "user", describe_user(call->user, json_object_get(process, "user"))))
		return error_set(&call->error, EINVAL, "--user: \"%s\" is not UID[:GID], in numbers", call->user);
	return failed ? error_set(&call->error, EINVAL, "the command line is not UTF-8") : 0;
}

static int load_seccomp(const struct oci_state *state, struct reader *reader, struct vmm_container *container)
{
	char path[PATH_MAX];
	AUTO_CLOSE int fd = fd_open_file(oci_state_file(state, "seccomp", path), O_RDONLY, reader->error);
	uint64_t size = 0;
	void *code = fd < 0 || fd_size(fd, &size) < 0 ? NULL : reader_allocate(reader, size, 1);

	if (!code || fd_read_at(fd, code, size, 0) < 0)
		return error_errno(reader->error, "cannot read \"%s\"", path);
	container->seccomp = code;
	container->seccomp_size = size;
	return 0;
}

static int read_process(struct call *call, struct oci_state *state, struct reader *reader, struct process_spec *process,
			struct vmm_container *container)
{
	/* The container was allowed to run without its labels, or has none. */
	const struct settings settings = { .ignore_labels = true };
	struct vmm_container first = { 0 };
	struct node node;
	int result = call->process ? 0 : describe_process(call, state->process_json);

	if (result < 0)
		return result;
	if (call->process)
		node = reader_load(reader, call->process, &call->error);
	else
		node = reader_adopt(reader, "the command line", json_incref(state->process_json), &call->error);
	spec_read_process(process, container, node, &settings);
	process->terminal |= call->tty;
	if (!process->has_capabilities) {
		spec_read_process(&(struct process_spec){ 0 }, &first, (struct node){ reader, state->process_json, "" },
				  &settings);
		container->capabilities = first.capabilities;
	}
	return reader->result ?: load_seccomp(state, reader, container);
}

static int start(struct call *call, struct launch *launch)
{
	int result = launch_begin(launch, &call->error) ?: launch_await(launch, &call->error);

	call->failure_status = launch->status;
	if (!result)
		result = launch_commit(launch, &call->error);
	fd_close(&launch->socket);
	return result < 0 || call->launch.detach ? result : launch_follow(launch);
}

int command_exec(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	AUTO_STATE struct oci_state vm = STATE_NONE;
	AUTO_READER struct reader reader = { 0 };
	struct vmm_container container = { .size = sizeof(container), .id = call->id };
	struct process_spec process = { 0 };
	struct launch launch = { &call->launch, &process, &container, &state, &vm, .socket = -1 };
	int result = oci_state_open(&state, call->root, call->id, false, &call->error);

	if (result < 0)
		return result;
	if (state.status != CREATED && state.status != RUNNING)
		return error_set(&call->error, ESRCH, "cannot exec in a %s container", status_names[state.status].text);
	result = read_process(call, &state, &reader, &process, &container);
	if (!result)
		result = oci_state_open_vm(&vm, &state, &call->error);
	return result ?: start(call, &launch);
}
