#include "container/state.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/place.h"
#include "jail/kernel_file.h"

#define START_TIME_FIELD 22 /* in /proc/PID/stat */

const struct word status_names[] = {
	{ "creating", CREATING }, { "created", CREATED }, { "running", RUNNING },
	{ "paused", PAUSED },     { "stopped", STOPPED }, { "", 0 },
};

const char *oci_state_file(const struct oci_state *state, const char *name, char buffer[PATH_MAX])
{
	snprintf(buffer, PATH_MAX, "%s/%s", state->path, name);
	return buffer;
}

static int does_not_exist(const char *id, struct vmm_error *error)
{
	return error_set(error, ENOENT, "container does not exist: %s", id);
}

static int locate(struct oci_state *state, const char *root, const char *id, struct vmm_error *error)
{
	AUTO_FREE char *folder = realpath(root, NULL);
	int result = vmm_container_check_id(id, error);

	state->id = id;
	if (result < 0)
		return result;
	if (!folder)
		return errno == ENOENT ? does_not_exist(id, error) : error_errno(error, "cannot open \"%s\"", root);
	if ((size_t)snprintf(state->path, sizeof(state->path), "%s/%s", folder, id) >= sizeof(state->path))
		return error_set(error, ENAMETOOLONG, "--root: the path is too long");
	return 0;
}

static int take_lock(struct oci_state *state, struct vmm_error *error)
{
	struct stat status;

	state->lock = open(state->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (state->lock < 0 && errno == ENOENT)
		return does_not_exist(state->id, error);
	if (state->lock < 0 || flock(state->lock, LOCK_EX) < 0 || fstat(state->lock, &status) < 0)
		return error_errno(error, "cannot lock \"%s\"", state->path);
	return status.st_nlink ? 0 : does_not_exist(state->id, error);
}

int oci_state_create(struct oci_state *state, const char *root, const char *id, struct vmm_error *error)
{
	struct place place;
	int result = place_open(&place, root, PLACE_CREATE | PLACE_FOLLOW, OWNER_CALLER, error);

	if (result < 0)
		return result;
	close(place.parent);
	if (mkdir(root, 0700) < 0 && errno != EEXIST)
		return error_errno(error, "cannot make \"%s\"", root);
	result = locate(state, root, id, error);
	if (result < 0)
		return result;
	if (mkdir(state->path, 0700) == 0)
		return take_lock(state, error);
	if (errno == EEXIST)
		return error_set(error, EEXIST, "container with id exists: %s", id);
	return error_errno(error, "cannot make \"%s\"", state->path);
}

/* Returns 0 if there is no such process. */
static uint64_t read_start_time(pid_t pid)
{
	char path[32], text[KIB], *field;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	/* The second field is a name, which may hold anything. */
	field = strrchr(kernel_file_read(AT_FDCWD, path, text, sizeof(text)), ')');
	for (int i = 2; field && i < START_TIME_FIELD; i++)
		field = strchr(field + 1, ' ');
	return field ? strtoull(field, NULL, 10) : 0;
}

int oci_state_adopt(struct oci_state *state, pid_t pid, struct vmm_error *error)
{
	state->pid = pid;
	state->process = pidfd_open(pid, 0);
	state->start_time = read_start_time(pid);
	return state->process < 0 ? error_errno(error, "cannot watch the container's process") : 0;
}

bool oci_state_await_end(const struct oci_state *state, int timeout_ms)
{
	return state->process < 0 || poll(&(struct pollfd){ state->process, POLLIN, 0 }, 1, timeout_ms) > 0;
}

static void find_process(struct oci_state *state)
{
	state->process = state->pid ? pidfd_open(state->pid, 0) : -1;
	if (state->process >= 0 && read_start_time(state->pid) != state->start_time)
		fd_close(&state->process);
	if (state->pid && oci_state_await_end(state, 0))
		state->status = STOPPED;
}

static int load(struct oci_state *state, const char *path, struct vmm_error *error)
{
	struct node top = reader_load(&state->reader, path, error);

	state->status = node_choose(node_get(top, "status"), status_names, "a status");
	state->pid = (pid_t)node_integer(node_get(top, "pid"), 0, INT32_MAX, 0);
	state->start_time = node_u64(node_get(top, "start_time"), 0);
	state->bundle = node_text(node_get(top, "bundle"));
	state->rootfs = node_text(node_get(top, "rootfs"));
	state->created = node_text(node_get(top, "created"));
	state->vm = node_required_text(node_get(top, "vm"));
	state->cgroup = node_text(node_get(top, "cgroup"));
	state->network_path = node_text(node_get(top, "network_path"));
	state->memory_mib = node_u64(node_get(top, "memory_mib"), 0);
	state->cpus = node_u32(node_get(top, "cpus"), 0);
	state->cpu_quota = node_integer(node_get(top, "cpu_quota"), -1, INT64_MAX, 0);
	state->cpu_period = node_integer(node_get(top, "cpu_period"), 0, INT64_MAX, 0);
	state->annotations = node_get(top, "annotations").json;
	state->hooks = node_get(top, "hooks").json;
	state->process_json = node_get(top, "process").json;
	state->reader.name = "state.json";
	find_process(state);
	return state->reader.result;
}

int oci_state_open(struct oci_state *state, const char *root, const char *id, bool lock, struct vmm_error *error)
{
	int result = locate(state, root, id, error);
	char path[PATH_MAX];

	if (!result && lock)
		result = take_lock(state, error);
	if (result < 0)
		return result;
	if (access(state->path, F_OK) < 0 && errno == ENOENT)
		return does_not_exist(id, error);
	/* A create has only just begun; or, if we have the lock, it was killed. */
	if (access(oci_state_file(state, "state.json", path), F_OK) == 0 || errno != ENOENT)
		result = load(state, path, error);
	if (lock && state->status == CREATING)
		state->status = STOPPED;
	return result;
}

int oci_state_open_vm(struct oci_state *vm, const struct oci_state *state, struct vmm_error *error)
{
	char root[PATH_MAX];

	return oci_state_open(vm, oci_state_file(state, "..", root), state->vm, false, error);
}

static json_t *describe_for_us(const struct oci_state *state)
{
	return json_pack("{s:s, s:i, s:I, s:s, s:s, s:s, s:s, s:s?, s:s?, s:I, s:i, s:I, s:I, s:O?, s:O?, s:O?}",
			 "status", status_names[state->status].text, "pid", state->pid, "start_time",
			 (json_int_t)state->start_time, "bundle", state->bundle, "rootfs", state->rootfs, "created",
			 state->created, "vm", state->vm, "cgroup", state->cgroup, "network_path", state->network_path,
			 "memory_mib", (json_int_t)state->memory_mib, "cpus", (int)state->cpus, "cpu_quota",
			 (json_int_t)state->cpu_quota, "cpu_period", (json_int_t)state->cpu_period, "annotations",
			 state->annotations, "hooks", state->hooks, "process", state->process_json);
}

/* No container outlives the host's kernel, so nothing is synced. */
int oci_state_save(const struct oci_state *state, struct vmm_error *error)
{
	json_auto_t *json = describe_for_us(state);
	char draft[PATH_MAX], path[PATH_MAX];

	if (!json)
		return error_set(error, EINVAL, "the bundle's path is not UTF-8");
	if (json_dump_file(json, oci_state_file(state, "state.new", draft), JSON_COMPACT) < 0 ||
	    rename(draft, oci_state_file(state, "state.json", path)) < 0)
		return error_errno(error, "cannot write \"%s\"", draft);
	return 0;
}

json_t *oci_state_describe(const struct oci_state *state)
{
	return json_pack("{s:s, s:s, s:s, s:i, s:s, s:s, s:s, s:O*, s:s}", "ociVersion", OCI_VERSION, "id", state->id,
			 "status", status_names[state->status].text, "pid", state->status == STOPPED ? 0 : state->pid,
			 "bundle", state->bundle ?: "", "rootfs", state->rootfs ?: "", "created",
			 state->created ?: "0001-01-01T00:00:00Z", "annotations", state->annotations, "owner", "");
}

int oci_state_remove(const struct oci_state *state, struct vmm_error *error)
{
	DIR *folder = opendir(state->path);
	const struct dirent *entry;

	while (folder && (entry = readdir(folder)))
		if (unlinkat(dirfd(folder), entry->d_name, 0) < 0)
			unlinkat(dirfd(folder), entry->d_name, AT_REMOVEDIR);
	if (folder)
		closedir(folder);
	return rmdir(state->path) < 0 ? error_errno(error, "cannot remove \"%s\"", state->path) : 0;
}

void oci_state_close(struct oci_state *state)
{
	fd_close(&state->lock);
	fd_close(&state->process);
	reader_close(&state->reader);
}
