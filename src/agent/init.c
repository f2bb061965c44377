/*
 * Process 1 of the guest, started from the initrd.
 *
 * It calls the host and assembles the root that the host names. From then on it only forks a session for each
 * connection. The kernel reaps its children, orphans included, because it ignores SIGCHLD.
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "agent/agent.h"
#include "base/fd.h"

/* An image that was made from a container's has that one's environment here. A NUL stands for a newline. */
static void load_environment(struct shared *shared)
{
	FILE *file = fopen("/etc/vmm/env", "re");
	AUTO_FREE char *line = NULL;
	size_t size = 0;
	ssize_t length;

	settings_add_default(shared, "PATH=" DEFAULT_PATH, NULL);
	if (!file)
		return;
	while ((length = getline(&line, &size, file)) > 0) {
		for (char *c = line; c < line + length; c++)
			if (*c == '\n' || *c == '\0')
				*c = *c ? '\0' : '\n';
		if (strchr(line, '='))
			settings_add_default(shared, line, NULL);
	}
	fclose(file);
}

static void prepare_for_sessions(struct shared *shared)
{
	/* When memory runs out it is the command that must go, not the session that reports its end. */
	knob_set_oom_score("-1000");
	limits_set();
	signal(SIGCHLD, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
	umask(022);
	etc_prepare(shared->is_container);
	load_environment(shared);
}

/* A busy host may not be listening yet, or be slow to answer. */
static int call_host(void)
{
	struct sockaddr_vm host = { .svm_family = AF_VSOCK, .svm_port = AGENT_PORT, .svm_cid = VMADDR_CID_HOST };

	for (;;) {
		AUTO_CLOSE int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
		struct timeval patience = { .tv_sec = 600 };

		setsockopt(fd, AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, &patience, sizeof(patience));
		if (!connect(fd, (struct sockaddr *)&host, sizeof(host)))
			return fd_take(&fd);
		if (errno != ECONNRESET)
			return -1;
		usleep(50000);
	}
}

/* Returns -1 if nobody is calling, or if it is not the host. */
static int accept_host(int listener)
{
	struct sockaddr_vm peer = { 0 };
	int fd = accept4(listener, (struct sockaddr *)&peer, &(socklen_t){ sizeof(peer) }, SOCK_CLOEXEC);

	if (peer.svm_cid != VMADDR_CID_HOST)
		fd_close(&fd);
	return fd;
}

static void await_call(int listener)
{
	poll(&(struct pollfd){ listener, POLLIN, 0 }, 1, -1);
}

static int await_host(int listener)
{
	int fd;

	do
		await_call(listener);
	while ((fd = accept_host(listener)) < 0);
	return fd;
}

/* A command may kill the session that holds it. */
static void make_turn(pthread_mutex_t *turn)
{
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(turn, &attributes);
}

static bool take_turn(pthread_mutex_t *turn, bool may_wait)
{
	int result = may_wait ? pthread_mutex_lock(turn) : pthread_mutex_trylock(turn);

	return !result || (result == EOWNERDEAD && !pthread_mutex_consistent(turn));
}

/* A snapshot follows a sync, and each page that a clone touches is a fault on the host. So the session that served the
 * sync stays for the next connection, and no clone has to end it, fork another or make a cgroup. */
static void run_session(int listener, int fd, struct shared *shared)
{
	while (session_serve(shared) && take_turn(&shared->turn_to_accept, false)) {
		cgroup_directory();
		close(fd);
		fd = await_host(listener);
		pthread_mutex_unlock(&shared->turn_to_accept);
		session_open(fd);
	}
	close(fd);
	close(listener);
	command_linger();
}

static void fork_session(int listener, int fd, struct shared *shared)
{
	if (!fork()) {
		run_session(listener, fd, shared);
		_exit(0);
	}
	close(fd);
}

/* A base is saved while this waits. Returns the open session's connection, or -1 once the host knows why not. */
static int enter_root(int listener, int fd, struct shared *shared)
{
	struct agent_root root;
	struct vmm_error error;
	int result = root_prepare(&error);

	session_open(fd);
	while (!result && !session_await_root(&root)) {
		close(fd);
		fd = await_host(listener);
		session_open(fd);
	}
	if (result || root_assemble(&root, &error) < 0) {
		session_refuse(&error);
		return -1;
	}
	shared->is_container = root.is_container;
	return fd;
}

int main(void)
{
	struct sockaddr_vm own = { .svm_family = AF_VSOCK, .svm_port = AGENT_PORT, .svm_cid = VMADDR_CID_ANY };
	struct shared *shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	int first = -1;

	if (getpid() != 1) {
		fputs("vmm-agent: only the kernel of a sandbox starts this program\n", stderr);
		return 1;
	}
	if (shared == MAP_FAILED || bind(listener, (struct sockaddr *)&own, sizeof(own)) < 0 ||
	    listen(listener, SOMAXCONN) < 0 || (first = call_host()) < 0) {
		fprintf(stderr,
			"vmm-agent: cannot reach the host (%m); build the kernel with CONFIG_VIRTIO_VSOCKETS=y\n");
		return 1;
	}
	first = enter_root(listener, first, shared);
	if (first < 0)
		return 1;
	prepare_for_sessions(shared);
	make_turn(&shared->turn_to_accept);
	fork_session(listener, first, shared);
	for (;;) {
		int fd;

		await_call(listener);
		take_turn(&shared->turn_to_accept, true);
		fd = accept_host(listener);
		pthread_mutex_unlock(&shared->turn_to_accept);
		if (fd < 0)
			continue;
		session_open(fd);
		fork_session(listener, fd, shared);
	}
}
