/* Both versions, and hosts that mix them. See the kernel's admin-guide/cgroup-v2.rst and cgroup-v1/cgroups.rst. */
#include "jail/cgroup.h"

#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "jail/kernel_file.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
#define TEXT_BYTES 4096

/* Gives the first line, or the empty text for a file that cannot be read. */
static const char *read_text(int folder, const char *name, char text[static TEXT_BYTES])
{
	kernel_file_read(folder, name, text, TEXT_BYTES);
	text[strcspn(text, "\n")] = '\0';
	return text;
}

static int write_text(int folder, const char *name, const char *text, struct vmm_error *error)
{
	AUTO_CLOSE int file = openat(folder, name, O_WRONLY | O_CLOEXEC);

	if (file < 0 && errno == ENOENT)
		return error_set(error, ENOENT, "this host's cgroups have no file \"%s\"", name);
	if (file < 0 || write(file, text, strlen(text)) < 0)
		return error_errno(error, "cannot write \"%s\" to %s", text, name);
	return 0;
}

/* Whether a list with commas or spaces has the controller of a line such as "memory.swap.max=0". */
static bool lists_controller(const char *list, const char *line)
{
	size_t wanted = strcspn(line, ".");

	while (*list) {
		size_t length = strcspn(list, ", ");

		if (length == wanted && strncmp(list, line, length) == 0)
			return true;
		list += length + (list[length] != '\0');
	}
	return false;
}

static bool is_core(const char *line)
{
	return lists_controller("cgroup", line);
}

/* Whether a setting belongs in this hierarchy. No controller is in two. */
static bool takes(const struct cgroup_folder *folder, const char *line)
{
	return is_core(line) ? folder->unified : lists_controller(folder->controllers, line);
}

static bool has_hierarchy(const struct cgroup *cgroup, int fd)
{
	struct stat wanted, known;

	for (unsigned i = 0; i < cgroup->count; i++) {
		if (fstat(fd, &wanted) == 0 && fstat(cgroup->folders[i].fd, &known) == 0 &&
		    known.st_dev == wanted.st_dev)
			return true;
	}
	return false;
}

static void add_mount(struct cgroup *tops, const struct mntent *mount, bool unified)
{
	AUTO_CLOSE int fd = open(mount->mnt_dir, FOLDER_FLAGS);
	struct cgroup_folder *top = &tops->folders[tops->count];
	char text[TEXT_BYTES];

	/* A mount that another has covered is still listed. */
	if (fd < 0 || faccessat(fd, unified ? "cgroup.controllers" : "tasks", F_OK, 0) < 0 || has_hierarchy(tops, fd))
		return;
	snprintf(top->controllers, sizeof(top->controllers), "%.*s", (int)sizeof(top->controllers) - 1,
		 unified ? read_text(fd, "cgroup.controllers", text) : mount->mnt_opts);
	top->unified = unified;
	top->fd = fd_take(&fd);
	tops->count++;
}

static int open_tops(struct cgroup *tops, unsigned version, struct vmm_error *error)
{
	FILE *mounts = setmntent("/proc/self/mounts", "re");
	struct mntent mount;
	char text[TEXT_BYTES];

	if (!mounts)
		return error_errno(error, "cannot look for cgroups in /proc/self/mounts");
	while (tops->count < CGROUP_MAX_HIERARCHIES && getmntent_r(mounts, &mount, text, sizeof(text))) {
		if (version != 2 && strcmp(mount.mnt_type, "cgroup") == 0)
			add_mount(tops, &mount, false);
		if (version != 1 && strcmp(mount.mnt_type, "cgroup2") == 0)
			add_mount(tops, &mount, true);
	}
	endmntent(mounts);
	return 0;
}

/* Adds fd, a folder in the same hierarchy as relative. Passes an error on. */
static int add_folder(struct cgroup *cgroup, const struct cgroup_folder *relative, int fd)
{
	if (fd < 0)
		return fd;
	cgroup->folders[cgroup->count] = *relative;
	cgroup->folders[cgroup->count++].fd = fd;
	return 0;
}

int cgroup_find(struct cgroup *cgroup, const char *path, unsigned version, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup tops = { 0 };
	int result = open_tops(&tops, version, error);

	for (unsigned i = 0; i < tops.count; i++)
		add_folder(cgroup, &tops.folders[i], openat(tops.folders[i].fd, path, FOLDER_FLAGS));
	return result;
}

/* On version 2 a child has only the controllers that its parent hands down. Looking first spares a global lock. */
static int hand_down(int folder, const struct cgroup_folder *top, const char *const *lines, struct vmm_error *error)
{
	char text[TEXT_BYTES], change[32];

	if (!top->unified)
		return 0;
	read_text(folder, "cgroup.subtree_control", text);
	for (; *lines; lines++) {
		int result;

		if (is_core(*lines) || !takes(top, *lines) || lists_controller(text, *lines))
			continue;
		snprintf(change, sizeof(change), "+%.*s", (int)strcspn(*lines, "."), *lines);
		result = write_text(folder, "cgroup.subtree_control", change, error);
		if (result == -EBUSY)
			return error_set(error, EBUSY,
					 "it or a cgroup above it holds processes, so it cannot have "
					 "children with limits; choose one that holds none");
		if (result < 0)
			return result;
	}
	return 0;
}

/* On version 1 a new cpuset has no processors and no memory, and nothing can join it. */
static int inherit_cpuset(int parent, int child, struct vmm_error *error)
{
	static const char *const names[] = { "cpuset.cpus", "cpuset.mems" };
	char text[TEXT_BYTES];
	int result = 0;

	for (size_t i = 0; i < ARRAY_SIZE(names) && !result; i++) {
		if (!*read_text(child, names[i], text))
			result = write_text(child, names[i], read_text(parent, names[i], text), error);
	}
	return result;
}

static int make_child(int parent, const char *name, const struct cgroup_folder *hierarchy, struct undo **undo,
		      struct vmm_error *error)
{
	AUTO_CLOSE int child = undo_make_folder(undo, parent, name, error);
	int result = child;

	if (child >= 0 && !hierarchy->unified && takes(hierarchy, "cpuset."))
		result = inherit_cpuset(parent, child, error);
	return result < 0 ? result : fd_take(&child);
}

static int make_path(const struct cgroup_folder *top, const char *path, const char *const *lines, struct undo **undo,
		     struct vmm_error *error)
{
	AUTO_CLOSE int folder = fd_duplicate(top->fd, error);
	AUTO_FREE char *copy = strdup(path);
	char *rest = copy;

	if (!copy)
		return error_no_memory(error);
	while (folder >= 0) {
		int result = hand_down(folder, top, lines, error);
		const char *name = strtok_r(NULL, "/", &rest);

		if (result < 0)
			return result;
		if (!name)
			break;
		result = make_child(folder, name, top, undo, error);
		close(folder);
		folder = result;
	}
	return fd_take(&folder);
}

static int find_taker(const struct cgroup *tops, const char *line, unsigned version, struct vmm_error *error)
{
	for (unsigned i = 0; i < tops->count; i++) {
		if (takes(&tops->folders[i], line))
			return (int)i;
	}
	return error_set(error, ENOENT, "no mounted hierarchy has the controller \"%.*s\"%s", (int)strcspn(line, "."),
			 line, version ? " in this version; without --cgroup-version both are searched" : "");
}

int cgroup_make_parent(struct cgroup *cgroup, const char *path, const struct cgroup_settings *settings,
		       struct undo **undo, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup tops = { 0 };
	int result = open_tops(&tops, settings->version, error);
	uint64_t needed = 0;

	for (const char *const *line = settings->lines; *line && result >= 0; line++) {
		result = find_taker(&tops, *line, settings->version, error);
		needed |= result < 0 ? 0 : BIT(result);
	}
	for (unsigned i = 0; i < tops.count && result >= 0; i++) {
		const struct cgroup_folder *top = &tops.folders[i];

		if (needed & BIT(i))
			result = add_folder(cgroup, top, make_path(top, path, settings->lines, undo, error));
	}
	return error_prefix(error, result, "the cgroup \"%s\"", path);
}

static int apply(const struct cgroup_folder *folder, const char *const *lines, struct vmm_error *error)
{
	int result = 0;

	for (; *lines && !result; lines++) {
		const char *equals = strchr(*lines, '=');
		char name[NAME_MAX + 1];

		snprintf(name, sizeof(name), "%.*s", (int)(equals - *lines), *lines);
		if (takes(folder, *lines))
			result = write_text(folder->fd, name, equals + 1, error);
	}
	return result;
}

int cgroup_make(struct cgroup *cgroup, const struct cgroup *parent, const char *name,
		const struct cgroup_settings *settings, struct undo **undo, struct vmm_error *error)
{
	int result = 0;

	for (unsigned i = 0; i < parent->count && !result; i++) {
		const struct cgroup_folder *above = &parent->folders[i];

		result = add_folder(cgroup, above, make_child(above->fd, name, above, undo, error));
		if (!result)
			result = apply(&cgroup->folders[i], settings->lines, error);
	}
	return error_prefix(error, result, "the cgroup \"%s\"", name);
}

int cgroup_open(struct cgroup *cgroup, const struct cgroup *parent, const char *name, struct vmm_error *error)
{
	for (unsigned i = 0; i < parent->count; i++) {
		if (add_folder(cgroup, &parent->folders[i], openat(parent->folders[i].fd, name, FOLDER_FLAGS)) < 0)
			return error_errno(error, "cannot open the cgroup \"%s\"", name);
	}
	return 0;
}

/* A process in another PID namespace is listed as 0. */
static bool runs_a_program(unsigned long pid)
{
	char path[32], first;

	snprintf(path, sizeof(path), "/proc/%lu/exe", pid);
	return !pid || readlink(path, &first, 1) >= 0 || errno != ENOENT;
}

enum cgroup_use cgroup_use(const struct cgroup *cgroup)
{
	AUTO_CLOSE int file = openat(cgroup->folders[0].fd, "cgroup.procs", O_RDONLY | O_CLOEXEC);
	char pids[128];
	ssize_t length = file < 0 ? -1 : read(file, pids, sizeof(pids));

	if (length < 0 || length == sizeof(pids))
		return CGROUP_IN_USE;
	pids[length] = '\0';
	for (char *line = pids; *line; line += strspn(line, "\n")) {
		if (runs_a_program(strtoul(line, &line, 10)))
			return CGROUP_IN_USE;
	}
	return length ? CGROUP_EMPTYING : CGROUP_EMPTY;
}

int cgroup_unified(const struct cgroup *cgroup)
{
	for (unsigned i = 0; i < cgroup->count; i++) {
		if (cgroup->folders[i].unified)
			return cgroup->folders[i].fd;
	}
	return -1;
}

/* A thread that moves only itself, which version 1 allows, does not wait for a grace period of RCU. */
static int move_self(int folder, bool unified, struct vmm_error *error)
{
	return write_text(folder, unified ? "cgroup.procs" : "tasks", "0", error);
}

int cgroup_join(const struct cgroup *cgroup, bool born_inside, struct vmm_error *error)
{
	int result = 0;

	for (unsigned i = 0; i < cgroup->count && !result; i++) {
		if (!cgroup->folders[i].unified || !born_inside)
			result = move_self(cgroup->folders[i].fd, cgroup->folders[i].unified, error);
	}
	return error_prefix(error, result, "cannot join the cgroup");
}

void cgroup_leave(const struct cgroup *cgroup)
{
	AUTO_CLOSE_CGROUP struct cgroup tops = { 0 };

	if (!cgroup->count || open_tops(&tops, 0, NULL) < 0)
		return;
	for (unsigned i = 0; i < tops.count; i++) {
		if (has_hierarchy(cgroup, tops.folders[i].fd))
			move_self(tops.folders[i].fd, tops.folders[i].unified, NULL);
	}
}

void cgroup_close(struct cgroup *cgroup)
{
	while (cgroup->count)
		close(cgroup->folders[--cgroup->count].fd);
}
