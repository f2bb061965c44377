/*
 * usage: bench_exec VMM KERNEL ROOT [ROUNDS]
 *
 * The time to run `true` in a sandbox that is up: through libvmm, and over HTTP on a connection that stays open. The
 * two take turns. Then the rate at which a file goes in and out over HTTP. The working directory gets the socket and
 * the guests' disks.
 */
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vmm.h>

#include "base/clock.h"
#include "base/util.h"

#define TARGET_MS 3
#define WARM_UP_ROUNDS 5
#define FILE_BYTES (16 * MIB)

static pid_t server;
static struct sockaddr_un address = { .sun_family = AF_UNIX };

static void stop_server(void)
{
	if (server > 0 && kill(server, SIGTERM) == 0)
		waitpid(server, NULL, 0);
}

static void require(bool condition, const char *otherwise)
{
	if (!condition) {
		fprintf(stderr, "bench_exec: %s\n", otherwise);
		exit(1);
	}
}

static int start_server(char *vmm)
{
	int client = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	char *argv[] = { vmm, "--api-sock", address.sun_path, NULL };

	snprintf(address.sun_path, sizeof(address.sun_path), "bench-%d.sock", getpid());
	require(posix_spawn(&server, vmm, NULL, NULL, argv, NULL) == 0, "cannot run vmm");
	atexit(stop_server);
	while (connect(client, (struct sockaddr *)&address, sizeof(address)) < 0) {
		require(waitpid(server, NULL, WNOHANG) == 0, "vmm has ended");
		usleep(1000);
	}
	return client;
}

/* The end of the library's io_uring can cut a long write short. */
static void send_request(int client, const char *start, const char *body, size_t length)
{
	require(dprintf(client, "%s HTTP/1.1\r\nContent-Length: %zu\r\n\r\n", start, length) > 0, "cannot send");
	for (size_t sent = 0; sent < length;) {
		ssize_t count = write(client, body + sent, length - sent);

		require(count > 0, "cannot send");
		sent += (size_t)count;
	}
}

/* Reads a short reply that ends with this text. */
static void expect_reply(int client, const char *status, const char *end)
{
	char reply[1024] = "";
	size_t length = 0;

	while (length < strlen(end) || strcmp(reply + length - strlen(end), end) != 0) {
		ssize_t count = read(client, reply + length, sizeof(reply) - 1 - length);

		require(count > 0 && strstr(reply, status), reply);
		length += (size_t)count;
	}
}

static uint64_t over_http(int client)
{
	static const char body[] = "{\"argv\":[\"true\"]}";
	uint64_t began = clock_now();

	send_request(client, "POST /sandbox/exec", body, strlen(body));
	expect_reply(client, " 200 ", "{\"status\":0,\"stdout\":\"\",\"stderr\":\"\"}");
	return clock_now() - began;
}

static uint64_t through_library(struct vmm_sandbox *sandbox)
{
	const struct vmm_command command = { .size = sizeof(command),
					     .argv = (const char *[]){ "true", NULL },
					     .stdin_fd = -1,
					     .stdout_fd = STDOUT_FILENO,
					     .stderr_fd = STDERR_FILENO };
	struct vmm_error error = { .message = "true has failed" };
	uint64_t began = clock_now();

	require(vmm_sandbox_spawn(sandbox, &command, NULL, &error) == 0, error.message);
	return clock_now() - began;
}

static int compare(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void print_times(const char *name, uint64_t *times, size_t count)
{
	const size_t middle = count / 2;

	qsort(times, count, sizeof(*times), compare);
	printf("%-24s%6.2f ms  (%.2f to %.2f; target: under %d)\n", name, (double)times[middle] / NS_PER_MS,
	       (double)times[0] / NS_PER_MS, (double)times[count - 1] / NS_PER_MS, TARGET_MS);
}

static void print_rate(const char *name, uint64_t began)
{
	printf("%-24s%6.0f MiB/s\n", name, (double)FILE_BYTES / MIB * NS_PER_S / (double)(clock_now() - began));
}

/* The GET is in HTTP/1.0, so that its reply ends with the connection. */
static void measure_files(int client)
{
	AUTO_FREE char *bytes = malloc(FILE_BYTES);
	uint64_t began, total = 0;
	ssize_t count;

	require(bytes, "out of memory");
	memset(bytes, 'x', FILE_BYTES);
	began = clock_now();
	send_request(client, "PUT /sandbox/files?path=file", bytes, FILE_BYTES);
	expect_reply(client, " 204 ", "\r\n\r\n");
	print_rate("a file in, over HTTP", began);

	began = clock_now();
	dprintf(client, "GET /sandbox/files?path=file HTTP/1.0\r\n\r\n");
	while ((count = read(client, bytes, MIB)) > 0)
		total += (uint64_t)count;
	require(total > FILE_BYTES, "the file came out short");
	print_rate("a file out, over HTTP", began);
}

int main(int argc, char **argv)
{
	struct vmm_sandbox_options options = { .size = sizeof(options), .scratch_dir = "." };
	size_t rounds = argc > 4 ? strtoul(argv[4], NULL, 10) : 50;
	AUTO_FREE uint64_t *times = calloc(2 * rounds + 1, sizeof(*times));
	AUTO_FREE char *body = NULL;
	struct vmm_sandbox *sandbox;
	struct vmm_error error;
	int client;

	require(argc >= 4 && rounds && times, "usage: bench_exec VMM KERNEL ROOT [ROUNDS]");
	options.kernel = argv[2];
	options.root = argv[3];
	require(asprintf(&body, "{\"kernel\":\"%s\",\"root\":\"%s\",\"scratch_dir\":\".\"}", argv[2], argv[3]) > 0,
		"out of memory");
	client = start_server(argv[1]);
	send_request(client, "PUT /sandbox", body, strlen(body));
	expect_reply(client, " 204 ", "\r\n\r\n");
	require(vmm_sandbox_create(&options, &sandbox, &error) == 0, error.message);

	for (size_t i = 0; i < WARM_UP_ROUNDS; i++) {
		through_library(sandbox);
		over_http(client);
	}
	for (size_t i = 0; i < rounds; i++) {
		times[i] = through_library(sandbox);
		times[rounds + i] = over_http(client);
	}
	print_times("an exec through libvmm", times, rounds);
	print_times("an exec over HTTP", times + rounds, rounds);
	vmm_sandbox_destroy(sandbox);
	measure_files(client);
	return 0;
}
