/* What a new process does to become a container's command. Each step needs the rights that the next gives up. */
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>

#include "agent/container.h"
#include "base/fd_pass.h"

enum { REPORT_FD = 3, FIRST_FD, FREE_FD };
enum { UID, GID, UMASK, OOM_SCORE };
enum { BOUNDING, PERMITTED, EFFECTIVE, INHERITABLE, AMBIENT };

struct process {
	const struct command *command;
	struct item *items;
	const struct item *user;
	const char *workdir;
	int session_ends[STREAM_COUNT];
	char program[PATH_MAX];
	struct report report;
};

static int set_namespaces(struct item *items, struct vmm_error *error)
{
	const struct item *host = items_find(items, ITEM_HOSTNAME), *domain = items_find(items, ITEM_DOMAINNAME);

	if (unshare(CLONE_NEWCGROUP) < 0)
		return error_errno(error, "the guest cannot make a cgroup namespace");
	if (host && sethostname(host->strings[0], strlen(host->strings[0])) < 0)
		return error_errno(error, "the guest cannot set the hostname \"%s\"", host->strings[0]);
	if (domain && setdomainname(domain->strings[0], strlen(domain->strings[0])) < 0)
		return error_errno(error, "the guest cannot set the domain name \"%s\"", domain->strings[0]);
	FOR_ITEMS(sysctl, items, ITEM_SYSCTL)
		if (!knob_set_sysctl(sysctl->strings[0]))
			return error_errno(error, "the guest cannot set the sysctl %s", sysctl->strings[0]);
	return 0;
}

static int open_streams(struct process *process, bool is_first, struct vmm_error *error)
{
	int own[STREAM_COUNT];
	char terminal[32];

	if (!launch_streams(process->command, (uid_t)process->user->n[UID], own, process->session_ends))
		return error_errno(error, "the guest cannot open the command's streams");
	setsid();
	for (int i = 0; i < STREAM_COUNT; i++)
		dup2(own[i], i);
	if (process->command->mode != START_TERMINAL)
		return 0;
	ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	if (!is_first)
		return 0;
	mknod("/dev/console", S_IFREG | 0600, 0);
	if (ptsname_r(process->session_ends[0], terminal, sizeof(terminal)) ||
	    mount(terminal, "/dev/console", NULL, MS_BIND, NULL) < 0)
		return error_errno(error, "the guest cannot make /dev/console");
	return 0;
}

static int enter(struct process *process, struct vmm_error *error)
{
	const int namespaces = CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;
	struct item *items = process->items;
	bool is_first = items_find(items, ITEM_ROOT);
	int result;

	if (is_first)
		result = set_namespaces(items, error) ?: container_enter_root(items, error);
	else
		result = setns(FIRST_FD, namespaces) < 0 ? error_set(error, ESRCH, "container not running") : 0;
	if (!result)
		result = open_streams(process, is_first, error);
	if (!result && is_first)
		result = container_seal_root(items, process->workdir, error);
	if (!result && chdir(process->workdir) < 0)
		return error_errno(error, "the guest cannot enter the working directory \"%s\"", process->workdir);
	return result;
}

static int set_environment(const struct process *process, struct vmm_error *error)
{
	const struct words *variables = &process->command->settings->environment;
	const char *home;

	clearenv();
	for (size_t i = 0; i < variables->count; i++)
		if (putenv(variables->items[i]) != 0)
			return error_no_memory(error);
	home = getenv("HOME");
	if ((!home || !*home) && setenv("HOME", user_home((uid_t)process->user->n[UID]), 1) < 0)
		return error_no_memory(error);
	return 0;
}

static int set_rlimits(struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(item, items, ITEM_RLIMIT) {
		struct rlimit limit = { item->n[1], item->n[2] };

		if (setrlimit((int)item->n[0], &limit) < 0)
			return error_errno(error, "the guest cannot set resource limit %lu to %lu and %lu", item->n[0],
					   limit.rlim_cur, limit.rlim_max);
	}
	return 0;
}

/* extra is kept until the exec, which computes the sets afresh. */
static bool set_capabilities(const uint64_t *sets, uint64_t extra)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct data[2];
	uint64_t permitted = sets[PERMITTED] | extra, effective = (sets[EFFECTIVE] & permitted) | extra;
	uint64_t inheritable = sets[INHERITABLE] & sets[BOUNDING];

	for (unsigned int i = 0; i < ARRAY_SIZE(data); i++) {
		data[i].permitted = (uint32_t)(permitted >> 32 * i);
		data[i].effective = (uint32_t)(effective >> 32 * i);
		data[i].inheritable = (uint32_t)(inheritable >> 32 * i);
	}
	if (syscall(SYS_capset, &header, data) < 0)
		return false;
	/* Linux allows no others, and the specification asks for no failure then. */
	for (uint64_t left = sets[AMBIENT] & sets[PERMITTED] & inheritable; left; left &= left - 1)
		if (prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, __builtin_ctzll(left), 0, 0) < 0)
			return false;
	return true;
}

static int become_user(const struct process *process, struct vmm_error *error)
{
	const struct item *user = process->user, *capabilities = items_find(process->items, ITEM_CAPABILITIES);
	bool no_new_privs = items_find(process->items, ITEM_NO_NEW_PRIVS);
	bool needs_admin = !no_new_privs && items_find(process->items, ITEM_SECCOMP);

	for (unsigned int i = 0; i <= CAP_LAST_CAP; i++)
		if (!(capabilities->n[BOUNDING] & BIT(i)) && prctl(PR_CAPBSET_DROP, i, 0, 0, 0) < 0)
			return error_errno(error, "the guest cannot drop capability %u", i);
	if (prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0) < 0 ||
	    setgroups(user->length / sizeof(gid_t), (const gid_t *)(const void *)user->bytes) < 0 ||
	    setgid((gid_t)user->n[GID]) < 0 || setuid((uid_t)user->n[UID]) < 0)
		return error_errno(error, "the guest cannot become user %lu:%lu", user->n[UID], user->n[GID]);
	if (!set_capabilities(capabilities->n, needs_admin ? BIT(CAP_SYS_ADMIN) : 0))
		return error_errno(error, "the guest cannot set the capabilities");
	if (no_new_privs && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
		return error_errno(error, "the guest cannot set no_new_privs");
	umask((mode_t)user->n[UMASK]);
	return 0;
}

/* Returns 0 or a positive errno. */
static int check_program(const char *path)
{
	struct stat status;

	if (stat(path, &status) < 0 || access(path, X_OK) < 0)
		return errno;
	return S_ISREG(status.st_mode) ? 0 : EACCES;
}

/* Engines choose their own exit status by these words. */
static int find_program(struct process *process, struct vmm_error *error)
{
	const char *name = process->command->settings->arguments.items[0];
	const char *folders = getenv("PATH") ?: DEFAULT_PATH;
	int code;

	process->report.status = VMM_STATUS_NOT_FOUND;
	while (!strchr(name, '/')) {
		int length = (int)strcspn(folders, ":");

		if (!*folders)
			return error_set(error, ENOEXEC, "exec: \"%s\": executable file not found in $PATH", name);
		snprintf(process->program, PATH_MAX, "%.*s/%s", length, folders, name);
		if (length && !check_program(process->program))
			return 0;
		folders += length + (folders[length] == ':');
	}
	snprintf(process->program, PATH_MAX, "%s", name);
	code = check_program(name);
	if (code == ENOENT || code == ENOTDIR)
		return error_set(error, ENOEXEC, "exec: \"%s\": no such file or directory", name);
	process->report.status = VMM_STATUS_CANNOT_EXECUTE;
	return code ? error_set(error, ENOEXEC, "exec: \"%s\": permission denied", name) : 0;
}

static int prepare(struct process *process, struct vmm_error *error)
{
	char score[16];
	int result;

	if (!process->user || !items_find(process->items, ITEM_CAPABILITIES))
		return error_set(error, EPROTO, "the container's command has no user");
	snprintf(score, sizeof(score), "%d", (int)process->user->n[OOM_SCORE]);
	if (!knob_set_oom_score(score))
		return error_errno(error, "the guest cannot set oom_score_adj");
	umask(0);
	result = enter(process, error) ?: set_environment(process, error);
	if (!result)
		result = set_rlimits(process->items, error) ?: become_user(process, error);
	return result ?: find_program(process, error);
}

/* The filter comes last, so that it need allow none of our own calls. */
static _Noreturn void execute(const struct process *process)
{
	struct item *filter = items_find(process->items, ITEM_SECCOMP);
	struct sock_fprog program = { 0 };

	if (filter)
		program = (struct sock_fprog){ (uint16_t)(filter->length / sizeof(struct sock_filter)),
					       (void *)filter->bytes };
	if (filter && syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) < 0) {
		dprintf(STDERR_FILENO, "cannot install the seccomp filter: %m\n");
		_exit(VMM_STATUS_FAILED);
	}
	execv(process->program, process->command->settings->arguments.items);
	dprintf(STDERR_FILENO, "exec %s: %m\n", process->program);
	_exit(EXIT_FAILURE);
}

void container_become(const struct command *command, int report, int first)
{
	static struct process process;
	sigset_t go;

	process.command = command;
	process.items = command->settings->items;
	process.user = items_find(process.items, ITEM_USER);
	process.workdir = command->settings->workdir ?: "/";
	process.report.status = VMM_STATUS_FAILED;
	/* The container's other processes may see this one, and must not reach the host or the guest's root by it. */
	prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
	first = fcntl(first, F_DUPFD, FREE_FD);
	dup2(report, REPORT_FD);
	close(FIRST_FD);
	dup2(first, FIRST_FD);
	closefrom(FREE_FD);
	signal(SIGPIPE, SIG_DFL);
	sigemptyset(&go);
	sigaddset(&go, SIGCONT);
	sigprocmask(SIG_SETMASK, &go, NULL);

	process.report.code = -prepare(&process, &process.report.error);
	fd_pass_send(REPORT_FD, &process.report, sizeof(process.report), process.session_ends,
		     process.report.code ? 0 : STREAM_COUNT);
	if (process.report.code)
		_exit(EXIT_FAILURE);
	closefrom(REPORT_FD);
	while (items_find(process.items, ITEM_HOLD) && sigwaitinfo(&go, NULL) < 0)
		;
	container_refresh_mounts(process.items);
	sigprocmask(SIG_UNBLOCK, &go, NULL);
	execute(&process);
}
