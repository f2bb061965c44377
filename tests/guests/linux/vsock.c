/*
 * vsock echo PORT      listens, goes into the background, and sends each client's bytes back until its end of file
 * vsock connect PORT   joins stdin and stdout to that port of the host, and passes each end of file on
 */
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#define MAX_CLIENTS 2048
#define SEND_BYTES 32769 /* Linux puts such a packet into more than one buffer */

static bool copy(int from, int to)
{
	char buffer[SEND_BYTES];
	ssize_t length;

	while ((length = read(from, buffer, sizeof(buffer))) > 0) {
		for (ssize_t done = 0, written; done < length; done += written) {
			written = write(to, buffer + done, (size_t)(length - done));
			if (written < 0)
				return false;
		}
	}
	return length == 0;
}

static void *echo(void *client)
{
	int fd = *(int *)client;

	free(client);
	copy(fd, fd);
	close(fd);
	return NULL;
}

static _Noreturn void serve(int listener, const struct sockaddr_vm *address)
{
	pthread_attr_t small;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 4 * SEND_BYTES);
	pthread_attr_setguardsize(&small, 0);
	pthread_attr_setdetachstate(&small, PTHREAD_CREATE_DETACHED);
	if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){ MAX_CLIENTS, MAX_CLIENTS }) < 0 ||
	    bind(listener, (const struct sockaddr *)address, sizeof(*address)) < 0 ||
	    listen(listener, MAX_CLIENTS) < 0 || daemon(1, 1) < 0)
		err(1, "listen");
	for (;;) {
		int *client = malloc(sizeof(*client));
		pthread_t thread;

		if (!client || (*client = accept(listener, NULL, NULL)) < 0 ||
		    pthread_create(&thread, &small, echo, client))
			err(1, "accept");
	}
}

static void *send_input(void *connection)
{
	int fd = *(int *)connection;

	if (!copy(STDIN_FILENO, fd))
		err(1, "send");
	shutdown(fd, SHUT_WR);
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_vm address = { .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY };
	int fd = socket(AF_VSOCK, SOCK_STREAM, 0);
	pthread_t sender;

	if (argc != 3 || fd < 0)
		errx(2, "usage: vsock echo|connect PORT");
	signal(SIGPIPE, SIG_IGN);
	address.svm_port = (uint32_t)strtoul(argv[2], NULL, 10);
	if (strcmp(argv[1], "echo") == 0)
		serve(fd, &address);

	/* Linux's own two seconds are little on a busy emulated host. */
	address.svm_cid = VMADDR_CID_HOST;
	if (setsockopt(fd, AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, &(struct timeval){ .tv_sec = 100 },
		       sizeof(struct timeval)) < 0 ||
	    connect(fd, (const struct sockaddr *)&address, sizeof(address)) < 0 ||
	    pthread_create(&sender, NULL, send_input, &fd))
		err(1, "connect");
	if (!copy(fd, STDOUT_FILENO))
		err(1, "receive");
	return pthread_join(sender, NULL);
}
