/* A container's life, seen from its sessions: its cgroup, its processes, and changes to it. */
#include "agent/container.h"

#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/bpf.h>
#include <linux/sched.h>

#include "base/fd.h"
#include "base/fd_pass.h"

#define CGROUP_PREFIX "container-"
#define SHAREABLE (CLONE_NEWIPC | CLONE_NEWPID | CLONE_NEWUTS)
#define FREEZE_WAIT_MS 10000

/* Set while the calling session owns a container. */
static char own_link[sizeof(CONTAINERS "/") + VMM_CONTAINER_MAX_ID];

static const char *id_of(struct item *items)
{
	const struct item *id = items_find(items, ITEM_ID);

	return id ? id->strings[0] : "";
}

static int not_running(const char *id, struct vmm_error *error)
{
	return error_set(error, ESRCH, "container not running: the guest has no container \"%s\"", id);
}

/* Returns 0 if there is none. */
static pid_t find_first(const char *id)
{
	AUTO_CLOSE int folder = open(CONTAINERS, O_PATH | O_CLOEXEC);
	char pid[16] = "";

	return readlinkat(folder, id, pid, sizeof(pid) - 1) < 0 ? 0 : (pid_t)strtol(pid, NULL, 10);
}

/* Returns a pidfd for the container's first process. */
static int open_first(const char *id, struct vmm_error *error)
{
	int fd = pidfd_open(find_first(id), 0);

	return fd < 0 ? not_running(id, error) : fd;
}

static const char *cgroup_path(const char *id, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, CGROUP_TOP "/" CGROUP_PREFIX "%s", id);
	return path;
}

static int open_cgroup(const char *id, struct vmm_error *error)
{
	char path[PATH_MAX];
	int fd = open(cgroup_path(id, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	return fd < 0 ? not_running(id, error) : fd;
}

/* Wherever the first process has moved to. Returns -1 with errno set. */
static int open_cgroup_of_first(const char *id)
{
	AUTO_CLOSE int top = open(CGROUP_TOP, O_PATH | O_CLOEXEC);
	AUTO_CLOSE int fd = -1;
	char text[PATH_MAX];
	ssize_t length;
	char *path;

	snprintf(text, sizeof(text), "/proc/%d/cgroup", find_first(id));
	fd = open(text, O_RDONLY | O_CLOEXEC);
	length = read(fd, text, sizeof(text));
	if (length <= 0)
		return -1;
	text[length - 1] = '\0';
	path = strstr(text, "0::/");
	return path ? openat(top, path + strlen("0::/"), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
}

/* Returns the pidfd. */
static int join(const char *id, uint64_t namespaces, struct vmm_error *error)
{
	AUTO_CLOSE int first = open_first(id, error);

	if (first >= 0 && namespaces && setns(first, (int)namespaces) < 0)
		return not_running(id, error);
	return fd_take(&first);
}

static int await_freeze(int cgroup, struct vmm_error *error)
{
	AUTO_CLOSE int events = openat(cgroup, "cgroup.events", O_RDONLY | O_CLOEXEC);
	char text[64] = "";

	while (pread(events, text, sizeof(text) - 1, 0) > 0 && !strstr(text, "frozen 1")) {
		if (poll(&(struct pollfd){ events, POLLPRI, 0 }, 1, FREEZE_WAIT_MS) > 0)
			continue;
		knob_write(cgroup, "cgroup.freeze", "0");
		return error_set(error, EBUSY, "the container's processes did not stop");
	}
	return 0;
}

/* A controller slows the whole guest down a little, so each is turned on only when a limit needs it. */
static int set_limit(int cgroup, const char *line, struct vmm_error *error)
{
	const char *value = strchr(line, '=');
	char file[NAME_MAX], controller[NAME_MAX];

	if (!value)
		return -EPROTO;
	snprintf(file, sizeof(file), "%.*s", (int)(value - line), line);
	snprintf(controller, sizeof(controller), "+%.*s", (int)strcspn(line, "."), line);
	if (faccessat(cgroup, file, F_OK, 0) < 0)
		knob_write(cgroup, "../cgroup.subtree_control", controller);
	if (!knob_write(cgroup, file, value + 1))
		return error_errno(error, "the guest cannot set %s", line);
	return strcmp(line, "cgroup.freeze=1") == 0 ? await_freeze(cgroup, error) : 0;
}

static int set_limits(int cgroup, struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(limit, items, ITEM_LIMIT) {
		int result = set_limit(cgroup, limit->strings[0], error);

		if (result < 0)
			return result;
	}
	return 0;
}

static int set_device_rules(int cgroup, const struct item *rules, struct vmm_error *error)
{
	union bpf_attr request;
	AUTO_CLOSE int program = -1;

	memset(&request, 0, sizeof(request));
	request.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
	request.insn_cnt = (uint32_t)(rules->length / sizeof(struct bpf_insn));
	request.insns = (uintptr_t)rules->bytes;
	request.license = (uintptr_t) "";
	program = (int)syscall(SYS_bpf, BPF_PROG_LOAD, &request, sizeof(request));

	memset(&request, 0, sizeof(request));
	request.target_fd = (uint32_t)cgroup;
	request.attach_bpf_fd = (uint32_t)program;
	request.attach_type = BPF_CGROUP_DEVICE;
	request.attach_flags = BPF_F_ALLOW_MULTI;
	if (program < 0 || syscall(SYS_bpf, BPF_PROG_ATTACH, &request, sizeof(request)) < 0)
		return error_errno(error, "the guest cannot limit the use of devices");
	return 0;
}

static int make_cgroup(struct item *items, struct vmm_error *error)
{
	const struct item *rules = items_find(items, ITEM_DEVICE_RULES);
	AUTO_CLOSE int cgroup = -1;
	char name[NAME_MAX];
	int result;

	snprintf(name, sizeof(name), CGROUP_PREFIX "%s", id_of(items));
	if (cgroup_make(name) < 0)
		return error_errno(error, "the guest cannot make a cgroup for the container \"%s\"", id_of(items));
	snprintf(own_link, sizeof(own_link), CONTAINERS "/%s", id_of(items));
	cgroup = open_cgroup(id_of(items), error);
	result = cgroup < 0 ? cgroup : set_limits(cgroup, items, error);
	if (!result && rules)
		result = set_device_rules(cgroup, rules, error);
	return result < 0 ? result : fd_take(&cgroup);
}

static int announce(pid_t pid, struct vmm_error *error)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", pid);
	return symlink(text, own_link) < 0 ? error_errno(error, "the guest cannot note the container") : 0;
}

void container_end(void)
{
	if (!*own_link)
		return;
	unlink(own_link);
	*own_link = '\0';
	cgroup_kill();
	cgroup_remove();
	container_remove_upper();
}

/* Returns the cgroup. Gives the flags with which the command is to be born, and the container that it is to enter. */
static int prepare_birth(struct item *items, uint64_t *flags, int *first, struct vmm_error *error)
{
	const struct item *peer = items_find(items, ITEM_PEER);
	AUTO_CLOSE int cgroup = -1;
	AUTO_CLOSE int other = -1;
	int result;

	if (!items_find(items, ITEM_ROOT)) {
		*first = join(id_of(items), CLONE_NEWPID, error);
		return *first < 0 ? *first : open_cgroup(id_of(items), error);
	}
	mkdir("/run", 0755);
	mkdir(CONTAINERS, 0700);
	cgroup = make_cgroup(items, error);
	result = cgroup < 0 ? cgroup : container_add_upper(items, error);
	if (!result && peer) {
		other = join(peer->strings[0], peer->n[0] & SHAREABLE, error);
		result = other;
	}
	*flags |= CLONE_NEWNS | (SHAREABLE & ~(peer ? peer->n[0] : 0));
	return result < 0 ? result : fd_take(&cgroup);
}

static int take_report(int socket, int *fds, uint16_t *status, struct vmm_error *error)
{
	struct report report;

	if (fd_pass_receive(socket, &report, sizeof(report), fds, STREAM_COUNT) != sizeof(report))
		return error_set(error, ENOMEM, "the process died before it was ready; is its memory limit too low?");
	if (!report.code)
		return 0;
	*status = report.status;
	return error_set(error, report.code, "%s", report.error.message);
}

static int fork_command(const struct command *command, int *fds, uint16_t *status, struct vmm_error *error)
{
	uint64_t flags = CLONE_INTO_CGROUP;
	AUTO_CLOSE int first = -1;
	AUTO_CLOSE int cgroup = prepare_birth(command->settings->items, &flags, &first, error);
	struct clone_args arguments = { .flags = flags, .exit_signal = SIGCHLD, .cgroup = (uint32_t)cgroup };
	int ends[2], pid, result;

	if (cgroup < 0)
		return cgroup;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(error, "the guest cannot make a socket");
	pid = (int)syscall(SYS_clone3, &arguments, sizeof(arguments));
	/* An init such as systemd has given the container's cgroup children, and now it takes no process itself. */
	if (pid < 0 && errno == EBUSY) {
		fd_close(&cgroup);
		cgroup = open_cgroup_of_first(id_of(command->settings->items));
		arguments.cgroup = (uint32_t)cgroup;
		pid = cgroup < 0 ? -1 : (int)syscall(SYS_clone3, &arguments, sizeof(arguments));
	}
	if (!pid)
		container_become(command, ends[1], first);
	result = pid < 0 ? error_errno(error, "the guest cannot start a process") : 0;
	close(ends[1]);
	if (!result)
		result = take_report(ends[0], fds, status, error);
	close(ends[0]);
	if (result < 0 && pid > 0)
		waitpid(pid, NULL, 0);
	return result < 0 ? result : pid;
}

int container_launch(const struct command *command, int *fds, uint16_t *status, struct vmm_error *error)
{
	struct item *items = command->settings->items;
	int pid, result;

	signal(SIGCHLD, SIG_DFL);
	cgroup_remove();
	pid = fork_command(command, fds, status, error);
	result = pid > 0 && items_find(items, ITEM_ROOT) ? announce(pid, error) : 0;
	return result < 0 ? result : pid;
}

bool container_is_victim(struct item *items, pid_t pid, const char *record)
{
	char text[NAME_MAX];
	const char *found;

	snprintf(text, sizeof(text), LOG_OF_KILL "%d ", pid);
	/* The kernel names the cgroup only once some container has a limit on memory. */
	if (strstr(record, text) || strstr(record, "task_memcg=/,"))
		return true;
	snprintf(text, sizeof(text), "task_memcg=/" CGROUP_PREFIX "%s", id_of(items));
	found = strstr(record, text);
	return found && (found[strlen(text)] == ',' || found[strlen(text)] == '/');
}

static int signal_for_all;

static int signal_members(const char *path, UNUSED const struct stat *status, UNUSED int type, struct FTW *place)
{
	FILE *list = strcmp(path + place->base, "cgroup.procs") ? NULL : fopen(path, "re");
	char line[16];

	if (!list)
		return 0;
	while (fgets(line, sizeof(line), list))
		kill((pid_t)strtol(line, NULL, 10), signal_for_all);
	fclose(list);
	return 0;
}

/* Also in the cgroups that the container has made. */
static void signal_all(const char *id, int number)
{
	char path[PATH_MAX];

	signal_for_all = number;
	nftw(cgroup_path(id, path), signal_members, 8, FTW_PHYS);
}

int container_change(struct item *items, struct vmm_error *error)
{
	const struct item *signal = items_find(items, ITEM_SIGNAL);
	AUTO_CLOSE int first = open_first(id_of(items), error);
	AUTO_CLOSE int cgroup = first < 0 ? first : open_cgroup(id_of(items), error);
	int result = cgroup < 0 ? cgroup : interface_set(items, error);

	if (!result)
		result = set_limits(cgroup, items, error);
	if (result < 0 || !signal)
		return result;
	if (signal->n[1])
		signal_all(id_of(items), (int)signal->n[0]);
	else if (pidfd_send_signal(first, (int)signal->n[0], NULL, 0) < 0)
		return not_running(id_of(items), error);
	return 0;
}
