#include "container/systemd.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "container/child.h"
#include "jail/kernel_file.h"

#define WAIT_MS 60000
#define LOOK_AGAIN_US 1000

struct names {
	char slice[256];
	char unit[256];
};

static bool parse(const char *scope, struct names *names)
{
	const char *prefix = strchr(scope, ':'), *name = prefix ? strchr(prefix + 1, ':') : NULL;
	int prefix_length;

	if (!name || !name[1] || strlen(scope) > 240 || strchr(scope, '/') || strchr(name + 1, ':'))
		return false;
	prefix_length = (int)(name - prefix - 1);
	snprintf(names->slice, sizeof(names->slice), "%.*s", (int)(prefix - scope), scope);
	snprintf(names->unit, sizeof(names->unit), "%.*s%s%s.scope", prefix_length, prefix + 1,
		 prefix_length ? "-" : "", name + 1);
	return true;
}

int systemd_check_scope(const char *scope, struct vmm_error *error)
{
	struct names names;

	if (parse(scope, &names))
		return 0;
	return error_set(error, EINVAL, "linux.cgroupsPath: with --systemd-cgroup, \"%s\" must be SLICE:PREFIX:NAME",
			 scope);
}

/* The slice a-b.slice lies in a.slice. */
void systemd_slice_path(const char *scope, char *path, size_t size)
{
	struct names names;
	size_t length = 0;

	*path = '\0';
	if (!parse(scope, &names))
		return;
	for (const char *dash = strchr(names.slice, '-'); dash && length < size; dash = strchr(dash + 1, '-'))
		length += (size_t)snprintf(path + length, size - length, "%.*s.slice/", (int)(dash - names.slice),
					   names.slice);
	if (length < size)
		snprintf(path + length, size - length, "%s", names.slice);
}

/* A rootless engine is root only in a user namespace. */
static bool is_root_of_host(void)
{
	char map[128];

	return !geteuid() &&
	       strstr(kernel_file_read(AT_FDCWD, "/proc/self/uid_map", map, sizeof(map)), " 4294967295\n");
}

static int request(const struct names *names, struct vmm_error *error)
{
	bool is_root = is_root_of_host();
	const char *slice = *names->slice ? names->slice : is_root ? "system.slice" : "user.slice";
	char pid[16];
	/* clang-format off */
	const char *const argv[] = {
		"busctl", is_root ? "--system" : "--user", "--", "call",
		"org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", names->unit, "fail", "5",
		"Slice", "s", slice,
		"PIDs", "au", "1", pid,
		"Delegate", "b", "true",
		"DefaultDependencies", "b", "false",
		"CollectMode", "s", "inactive-or-failed",
		"0", NULL,
	};
	/* clang-format on */

	snprintf(pid, sizeof(pid), "%d", getpid());
	return child_run(&(struct program){ "busctl", argv, NULL, "", WAIT_MS }, error);
}

/* The lines of /proc/self/cgroup are "NUMBER:CONTROLLERS:/PATH". */
static bool find_own_cgroup(const char *unit, char *path, size_t size)
{
	char text[16 * KIB], *rest;

	kernel_file_read(AT_FDCWD, "/proc/self/cgroup", text, sizeof(text));
	for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
		const char *start = strstr(line, ":/");

		if (start && !strcmp(strrchr(line, '/') + 1, unit))
			return (size_t)snprintf(path, size, "%s", start + strlen(":/")) < size;
	}
	return false;
}

int systemd_start_scope(const char *scope, char *path, size_t size, struct vmm_error *error)
{
	uint64_t deadline = clock_now() + WAIT_MS * NS_PER_MS;
	struct names names;
	int result = parse(scope, &names) ? request(&names, error) : systemd_check_scope(scope, error);

	if (result < 0)
		return error_prefix(error, result, "cannot ask systemd for a cgroup");
	/* Its reply only says that it will do so. */
	while (!find_own_cgroup(names.unit, path, size)) {
		if (clock_now() > deadline)
			return error_set(error, ETIMEDOUT, "systemd has not started %s", names.unit);
		usleep(LOOK_AGAIN_US);
	}
	return 0;
}
