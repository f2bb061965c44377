#include "container/launch.h"

#include <fcntl.h>
#include <pty.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/fd_pass.h"
#include "base/unix_socket.h"
#include "cli/terminal.h"
#include "container/cgroups.h"
#include "container/log.h"

enum { RUNTIME_FD = 3, LOG_FD, VM_FD, FIRST_FREE_FD };

/* From the process in between. */
struct birth {
	int result;
	pid_t pid;
	struct vmm_error error;
	char cgroup[PATH_MAX];
};

/* The guest's terminal does the echoing and editing, so ours passes everything through. Returns our end. */
static int open_console(const struct launch *launch, struct vmm_error *error)
{
	struct winsize size = { .ws_row = launch->process->rows, .ws_col = launch->process->columns };
	AUTO_CLOSE int socket = unix_connect(launch->options->console_socket, 0, error);
	AUTO_CLOSE int master = -1;
	AUTO_CLOSE int slave = -1;
	char name[PATH_MAX];
	struct termios mode;

	if (socket < 0)
		return error_prefix(error, socket, "--console-socket");
	if (openpty(&master, &slave, name, NULL, &size) < 0 || tcgetattr(slave, &mode) < 0)
		return error_errno(error, "cannot open a terminal");
	cfmakeraw(&mode);
	if (tcsetattr(slave, TCSANOW, &mode) < 0 || fd_pass_send(socket, name, strlen(name), &master, 1) < 0)
		return error_errno(error, "--console-socket: cannot send the terminal");
	return fd_take(&slave);
}

static int check_terminal(const struct launch *launch, struct vmm_error *error)
{
	const struct launch_options *options = launch->options;

	if (options->console_socket && !launch->process->terminal)
		return error_set(error, EINVAL, "--console-socket is given, but the process wants no terminal");
	if (!options->console_socket && launch->process->terminal && options->detach)
		return error_set(error, EINVAL, "a detached process that wants a terminal needs --console-socket");
	return 0;
}

/* Anything else that we hold would keep a lock, or lead out of the confinement. */
static void arrange_descriptors(int socket, int console, struct oci_state *vm)
{
	int high_socket = fcntl(socket, F_DUPFD, FIRST_FREE_FD), high_vm = fcntl(vm->process, F_DUPFD, FIRST_FREE_FD);

	for (int i = STDIN_FILENO; i <= STDERR_FILENO && console >= 0; i++)
		dup2(console, i);
	runtime_log_move(LOG_FD);
	dup2(high_socket, RUNTIME_FD);
	close(VM_FD);
	vm->process = dup2(high_vm, VM_FD);
	closefrom(FIRST_FREE_FD);
}

static int enter_namespace(const char *path, int type, struct vmm_error *error)
{
	AUTO_CLOSE int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

	if (!path)
		return unshare(type) < 0 ? error_errno(error, "cannot make a namespace") : 0;
	return fd < 0 || setns(fd, type) < 0 ? error_errno(error, "cannot enter the namespace \"%s\"", path) : 0;
}

static int enter_namespaces(const struct spec *spec, struct vmm_error *error)
{
	int result = enter_namespace(spec->network_path, CLONE_NEWNET, error);

	if (!result)
		result = enter_namespace(spec->ipc_path, CLONE_NEWIPC, error);
	if (!result)
		result = enter_namespace(spec->uts_path, CLONE_NEWUTS, error);
	return result ?: enter_namespace(NULL, CLONE_NEWPID, error);
}

static int move_in(const struct launch *launch, char *cgroup, struct vmm_error *error)
{
	AUTO_CLOSE int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
	const struct spec *spec = launch->spec;
	int result = 0;

	/* A rootless engine cannot lower it. The guest's process gets it all the same. */
	dprintf(score, "%d", launch->container->oom_score_adj);
	snprintf(cgroup, PATH_MAX, "%s", launch->state->cgroup ?: "");
	if (spec)
		result = cgroups_enter(cgroup, spec->cgroups_path, &spec->resources, error);
	else if (*cgroup)
		result = cgroups_join(cgroup, error);
	return result < 0 || launch->vm ? result : enter_namespaces(spec, error);
}

static noreturn void become_proxy(const struct launch *launch, const struct oci_state *vm, const char *cgroup, int gate)
{
	struct proxy proxy = { launch->process, launch->container, .runtime = RUNTIME_FD, .listener = -1 };
	struct vmm_error error;
	int result;

	/* Its report must come second. */
	(void)!read(gate, &result, 1);
	close(gate);
	setsid();
	if (launch->options->console_socket)
		ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	proxy.memory_limit = launch->spec ? cgroups_open_memory_limit(cgroup) : -1;
	result = proxy_prepare(&proxy, &error);
	if (!result && launch->vm)
		result = guest_attach(vm, &proxy.sandbox, &error);
	else if (!result)
		result = guest_boot(launch->state, launch->trees, launch->settings, &proxy.sandbox, &proxy.listener,
				    &error);
	close(vm->process);
	if (result < 0)
		proxy_fail(&proxy, result, &error);
	proxy_run(&proxy);
}

static noreturn void go_between(const struct launch *launch, int socket, int console)
{
	struct oci_state vm = launch->vm ? *launch->vm : (struct oci_state)STATE_NONE;
	struct birth birth = { 0 };
	int gate[2];

	arrange_descriptors(socket, console, &vm);
	birth.result = move_in(launch, birth.cgroup, &birth.error);
	if (!birth.result && (pipe(gate) < 0 || (birth.pid = fork()) < 0))
		birth.result = error_errno(&birth.error, "cannot start a process");
	if (!birth.result && !birth.pid) {
		close(gate[1]);
		become_proxy(launch, &vm, birth.cgroup, gate[0]);
	}
	send(RUNTIME_FD, &birth, sizeof(birth), MSG_NOSIGNAL);
	_exit(0);
}

static int await_birth(struct launch *launch, pid_t between, struct vmm_error *error)
{
	struct birth birth;
	ssize_t length = recv(launch->socket, &birth, sizeof(birth), 0);

	waitpid(between, NULL, 0);
	if (length != sizeof(birth))
		return error_set(error, EIO, "the container's process was killed as it started");
	launch->pid = birth.pid;
	memcpy(launch->cgroup, birth.cgroup, sizeof(birth.cgroup));
	*error = birth.error;
	return birth.result;
}

int launch_begin(struct launch *launch, struct vmm_error *error)
{
	int result = check_terminal(launch, error);
	AUTO_CLOSE int console = !result && launch->options->console_socket ? open_console(launch, error) : -1;
	int ends[2];
	sigset_t set;
	pid_t between;

	launch->socket = -1;
	if (result < 0 || (launch->options->console_socket && console < 0))
		return result ?: console;
	if (!launch->options->detach) {
		proxy_signals(&set);
		sigaddset(&set, SIGCHLD);
		sigprocmask(SIG_BLOCK, &set, NULL);
		prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
	}
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(error, "cannot make a socket");
	between = fork();
	if (!between)
		go_between(launch, ends[1], console);
	launch->socket = ends[0];
	fd_close(&ends[1]);
	return between < 0 ? error_errno(error, "cannot start a process") : await_birth(launch, between, error);
}

int launch_await(struct launch *launch, struct vmm_error *error)
{
	struct proxy_report report;

	if (recv(launch->socket, &report, sizeof(report), 0) != sizeof(report))
		return error_set(error, EIO, "the container's process was killed as it started");
	if (report.result >= 0)
		return 0;
	launch->status = report.status & UINT8_MAX;
	return error_set(error, EIO, "%.*s", (int)sizeof(error->message) - 1, report.error.message);
}

static int write_pid_file(const char *path, pid_t pid, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	char draft[PATH_MAX + sizeof(".new")];

	snprintf(draft, sizeof(draft), "%s.new", path);
	fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);
	if (fd < 0 || dprintf(fd, "%d", pid) < 0 || rename(draft, path) < 0)
		return error_errno(error, "--pid-file: cannot write \"%s\"", path);
	return 0;
}

int launch_commit(struct launch *launch, struct vmm_error *error)
{
	int result = launch->options->pid_file ? write_pid_file(launch->options->pid_file, launch->pid, error) : 0;

	if (!result)
		send(launch->socket, "", 1, MSG_NOSIGNAL);
	fd_close(&launch->socket);
	return result;
}

int launch_follow(const struct launch *launch)
{
	int status = 0;
	sigset_t set;

	proxy_signals(&set);
	sigaddset(&set, SIGCHLD);
	if (launch->process->terminal && !launch->options->console_socket)
		terminal_take(TERMINAL_RAW);
	while (!waitpid(launch->pid, &status, WNOHANG)) {
		int number = sigwaitinfo(&set, NULL);

		if (number > 0 && number != SIGCHLD)
			kill(launch->pid, number);
	}
	terminal_restore();
	return WIFSIGNALED(status) ? VMM_STATUS_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}
