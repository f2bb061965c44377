/* Keeps a Linux guest's devices and timers busy, and checks what it can. It echoes TCP and vsock port 7, rewrites and
 * verifies /dev/vda from several threads, and sleeps in a loop on each CPU. Each connection to vsock port 8 gets
 * "rounds naps errors", where the first two count the slowest thread of their kind. */
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

enum { WRITERS = 8, SLEEPERS = 2, BLOCK = 16384, ECHO_PORT = 7, REPORT_PORT = 8 };

static atomic_uint rounds[WRITERS], naps[SLEEPERS], errors;

static void start(void *(*function)(void *), intptr_t argument)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, function, (void *)argument) || pthread_detach(thread))
		abort();
}

static void *write_and_verify(void *argument)
{
	_Alignas(4096) char written[BLOCK], found[BLOCK];
	intptr_t index = (intptr_t)argument;
	int disk = open("/dev/vda", O_RDWR | O_DIRECT);

	for (;; rounds[index]++) {
		memset(written, (int)(rounds[index] * WRITERS + index), BLOCK);
		if (pwrite(disk, written, BLOCK, index * BLOCK) != BLOCK ||
		    pread(disk, found, BLOCK, index * BLOCK) != BLOCK || memcmp(written, found, BLOCK) != 0)
			errors++;
		usleep(20000);
	}
	return NULL;
}

static void *nap(void *argument)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET((uintptr_t)argument, &one);
	sched_setaffinity(0, sizeof(one), &one);
	for (;; naps[(intptr_t)argument]++)
		usleep(30000);
	return NULL;
}

static void *echo(void *argument)
{
	int connection = (int)(intptr_t)argument;
	char buffer[BLOCK];

	for (ssize_t length; (length = read(connection, buffer, sizeof(buffer))) > 0;)
		if (send(connection, buffer, (size_t)length, 0) != length)
			break;
	close(connection);
	return NULL;
}

static void *serve_echo(void *listener)
{
	for (;;)
		start(echo, accept((int)(intptr_t)listener, NULL, NULL));
	return NULL;
}

static int listen_on(const void *address)
{
	int listener = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);

	if (bind(listener, address, sizeof(struct sockaddr)) || listen(listener, 8))
		abort();
	return listener;
}

static int listen_on_vsock(unsigned port)
{
	return listen_on(&(struct sockaddr_vm){ .svm_family = AF_VSOCK, .svm_port = port, .svm_cid = VMADDR_CID_ANY });
}

static unsigned least(atomic_uint *counts, size_t count)
{
	unsigned result = counts[0];

	while (count--)
		result = counts[count] < result ? counts[count] : result;
	return result;
}

int main(void)
{
	int tcp = listen_on(&(struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(ECHO_PORT) });
	int vsock = listen_on_vsock(ECHO_PORT);
	int reports = listen_on_vsock(REPORT_PORT);

	signal(SIGPIPE, SIG_IGN);
	if (daemon(0, 0))
		return 1;
	start(serve_echo, tcp);
	start(serve_echo, vsock);
	for (int i = 0; i < WRITERS; i++)
		start(write_and_verify, i);
	for (int i = 0; i < SLEEPERS; i++)
		start(nap, i);
	for (;;) {
		int connection = accept(reports, NULL, NULL);

		dprintf(connection, "%u %u %u\n", least(rounds, WRITERS), least(naps, SLEEPERS), errors);
		close(connection);
	}
}
