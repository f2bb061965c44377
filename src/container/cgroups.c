#include "container/cgroups.h"

#include <fcntl.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/clock.h"
#include "container/limits.h"
#include "container/systemd.h"
#include "jail/cgroup.h"
#include "jail/kernel_file.h"

#define TOP "/sys/fs/cgroup"
#define REMOVE_WAIT_NS (20 * NS_PER_S)
#define LOOK_AGAIN_US 2000

static unsigned int host_version(void)
{
	struct statfs status;

	return !statfs(TOP, &status) && status.f_type == CGROUP2_SUPER_MAGIC ? 2 : 1;
}

int cgroups_name(struct reader *reader, const char *given, const char *id, bool by_systemd, const char **path,
		 struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup found = { 0 };
	const char *name;

	*path = NULL;
	if (by_systemd && given && *given)
		return systemd_check_scope(given, error);
	name = given && *given ? given + strspn(given, "/") : reader_format(reader, "vmm-%s", id);
	if (!*name || strlen(name) >= PATH_MAX / 2 || strstr(reader_format(reader, "/%s/", name), "/.") ||
	    name[strlen(name) - 1] == '/')
		return error_set(error, EINVAL, "linux.cgroupsPath: \"%s\" does not name a cgroup", given);
	/* Its processes would be killed with the container. */
	if (!cgroup_find(&found, name, host_version(), NULL) && found.count && cgroup_use(&found) == CGROUP_IN_USE)
		return error_set(error, EBUSY, "linux.cgroupsPath: the cgroup \"%s\" is in use", name);
	*path = name;
	return reader->result;
}

bool cgroups_parent_lacks(enum cgroup_limit limit, const char *given, bool by_systemd)
{
	/* clang-format off */
	static const struct {
		char hierarchy[8], file[24], none[12];
	} places[][2] = {
		[CGROUP_MEMORY] = { { "memory", "memory.limit_in_bytes", "92233720368" }, { "", "memory.max", "max" } },
		[CGROUP_CPU] = { { "cpu", "cpu.cfs_quota_us", "-1" }, { "", "cpu.max", "max" } },
	};
	/* clang-format on */
	typeof(**places) *place = &places[limit][host_version() - 1];
	char parent[PATH_MAX / 2] = "", path[PATH_MAX], text[sizeof(place->none)];

	if (given && by_systemd)
		systemd_slice_path(given, parent, sizeof(parent));
	else if (given && strchr(given, '/'))
		snprintf(parent, sizeof(parent), "%.*s", (int)(strrchr(given, '/') - given), given);
	snprintf(path, sizeof(path), TOP "/%s/%s/%s", place->hierarchy, parent, place->file);
	return *parent && !strcmp(kernel_file_read(AT_FDCWD, path, text, strlen(place->none) + 1), place->none);
}

static int make(struct cgroup *cgroup, const char *path, const char *const *lines, struct vmm_error *error)
{
	struct cgroup_settings settings = { host_version(), lines };
	AUTO_CLOSE_CGROUP struct cgroup parent = { 0 };
	const char *slash = strrchr(path, '/');
	AUTO_FREE char *above = strndup(path, slash ? (size_t)(slash - path) : 0);
	struct undo *undo = NULL;
	int result = above ? cgroup_make_parent(&parent, above, &settings, &undo, error) : error_no_memory(error);

	if (!result)
		result = cgroup_make(cgroup, &parent, slash ? slash + 1 : path, &settings, &undo, error);
	undo_finish(&undo, result < 0);
	return result;
}

/* Each line brings a controller, and with it statistics, where the host has it and lets us use it. */
static void add_statistics(const char *path)
{
	static const char lines[][3][32] = {
		{ "memory.soft_limit_in_bytes=-1", "cpuacct.usage=0", "pids.max=max" },
		{ "memory.high=max", "cpu.weight=100", "pids.max=max" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(*lines); i++) {
		AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };

		make(&cgroup, path, (const char *[]){ lines[host_version() - 1][i], NULL }, NULL);
	}
}

int cgroups_limit(const char *path, const struct resources *resources, struct vmm_error *error)
{
	AUTO_READER struct reader reader = { .error = error };
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };
	const char **lines = limits_for_host(&reader, resources, host_version() == 2);

	if (reader.result < 0 || !*lines)
		return reader.result;
	return make(&cgroup, path, lines, error);
}

/* Moving a process waits for an RCU grace period, and being born inside does not. So a child goes on in our place. */
static int move_in(const struct cgroup *cgroup, struct vmm_error *error)
{
	int unified = cgroup_unified(cgroup);
	struct clone_args arguments = { .flags = CLONE_INTO_CGROUP,
					.exit_signal = SIGCHLD,
					.cgroup = (uint32_t)unified };
	pid_t child = unified < 0 ? -1 : (pid_t)syscall(SYS_clone3, &arguments, sizeof(arguments));

	if (child <= 0)
		return cgroup_join(cgroup, child == 0, error);
	waitpid(child, NULL, 0);
	_exit(0);
}

int cgroups_join(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };

	return cgroup_find(&cgroup, path, host_version(), error) ?: move_in(&cgroup, error);
}

/* Limits on the scope itself are systemd's to overwrite, so ours go on a cgroup inside it. A scope can hand its
 * controllers down only once it holds no process. */
static int enter_scope(char *path, const char *given, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };
	int result = systemd_start_scope(given, path, PATH_MAX / 2, error);

	if (result < 0)
		return result;
	strcat(path, "/container");
	if (host_version() == 1)
		return 0;
	result = make(&cgroup, path, (const char *[]){ "cgroup.max.depth=max", NULL }, error);
	return result ?: cgroup_join(&cgroup, false, error);
}

int cgroups_enter(char path[PATH_MAX], const char *given, const struct resources *resources, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };
	int result = *path ? 0 : enter_scope(path, given, error);

	if (result < 0)
		return result;
	add_statistics(path);
	result = cgroups_limit(path, resources, error) ?: cgroup_find(&cgroup, path, host_version(), error);
	if (!result && !cgroup.count)
		*path = '\0';
	return result ?: move_in(&cgroup, error);
}

int cgroups_open_memory_limit(const char *path)
{
	char file[PATH_MAX + sizeof(TOP "//memory.max")];

	snprintf(file, sizeof(file), TOP "/%s/memory.max", path);
	return *path ? open(file, O_WRONLY | O_CLOEXEC) : -1;
}

void cgroups_run_out(int memory_limit)
{
	(void)!write(memory_limit, "0", 1);
}

static void visit_folder(int folder, void (*visit)(void *context, pid_t pid), void *context)
{
	FILE *list = fdopen(openat(folder, "cgroup.procs", O_RDONLY | O_CLOEXEC), "r");
	char line[16];

	if (!list)
		return;
	while (fgets(line, sizeof(line), list)) {
		pid_t pid = (pid_t)strtol(line, NULL, 10);

		/* One in another PID namespace is listed as 0. */
		if (pid > 0)
			visit(context, pid);
	}
	fclose(list);
}

void cgroups_visit(const char *path, void (*visit)(void *context, pid_t pid), void *context)
{
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };

	if (!cgroup_find(&cgroup, path, host_version(), NULL) && cgroup.count)
		visit_folder(cgroup.folders[0].fd, visit, context);
}

static void kill_process(UNUSED void *context, pid_t pid)
{
	kill(pid, SIGKILL);
}

/* KVM's own thread leaves a moment after the VMM. */
int cgroups_remove(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup cgroup = { 0 };
	uint64_t deadline = clock_now() + REMOVE_WAIT_NS;
	const char *slash = strrchr(path, '/');
	int result = cgroup_find(&cgroup, path, host_version(), error);
	char name[NAME_MAX + sizeof("../")];

	snprintf(name, sizeof(name), "../%s", slash ? slash + 1 : path);
	for (unsigned int i = 0; i < cgroup.count; i++) {
		while (unlinkat(cgroup.folders[i].fd, name, AT_REMOVEDIR) < 0 && errno != ENOENT) {
			if (errno != EBUSY || clock_now() > deadline)
				return error_errno(error, "cannot remove the cgroup \"%s\"", path);
			visit_folder(cgroup.folders[i].fd, kill_process, NULL);
			usleep(LOOK_AGAIN_US);
		}
	}
	return result;
}
