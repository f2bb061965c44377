/*
 * Process 1 of the guest, started from the initrd as: init root|container IMAGE_DEVICE FILE_SYSTEM
 *
 * It assembles the root, calls the host, and from then on only forks a session for each connection. The kernel reaps
 * its children, orphans included, because it ignores SIGCHLD.
 */
#include <fcntl.h>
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

	settings_add_default(shared, "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", NULL);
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
	AUTO_CLOSE int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

	/* When memory runs out it is the command that must go, not the session that reports its end. */
	dprintf(score, "-1000");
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

static void fork_session(int listener, int fd, struct shared *shared)
{
	if (!fork()) {
		close(listener);
		session_serve(fd, shared, NULL);
		_exit(0);
	}
	close(fd);
}

int main(int argc, char **argv)
{
	struct sockaddr_vm own = { .svm_family = AF_VSOCK, .svm_port = AGENT_PORT, .svm_cid = VMADDR_CID_ANY };
	struct shared *shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
	int first = -1;
	struct vmm_error error;

	if (getpid() != 1 || argc < 4) {
		fputs("vmm-agent: only the kernel of a sandbox starts this program\n", stderr);
		return 1;
	}
	if (shared == MAP_FAILED || bind(listener, (struct sockaddr *)&own, sizeof(own)) < 0 ||
	    listen(listener, SOMAXCONN) < 0 || (first = call_host()) < 0) {
		fprintf(stderr,
			"vmm-agent: cannot reach the host (%m); build the kernel with CONFIG_VIRTIO_VSOCKETS=y\n");
		return 1;
	}
	/* Whatever words of its command line the kernel does not know come first. */
	if (root_assemble(argv[argc - 2], argv[argc - 1], &error) < 0) {
		session_serve(first, shared, &error);
		return 1;
	}
	shared->is_container = !strcmp(argv[argc - 3], "container");
	prepare_for_sessions(shared);
	fork_session(listener, first, shared);
	for (;;) {
		struct sockaddr_vm peer = { 0 };
		int fd = accept4(listener, (struct sockaddr *)&peer, &(socklen_t){ sizeof(peer) }, SOCK_CLOEXEC);

		if (fd >= 0 && peer.svm_cid == VMADDR_CID_HOST)
			fork_session(listener, fd, shared);
		else
			fd_close(&fd);
	}
}
