#include "api/fork.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <vmm_fork.h>

#include "base/fd.h"
#include "base/fd_pass.h"
#include "base/unix_socket.h"

#define REQUEST "POST /fork HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
#define INTERIM "HTTP/1.1 100 Continue\r\n\r\n"
#define END_OF_HEADERS "\r\n\r\n"

struct delivery {
	int connection;
	int failure; /* an errno */
};

static void deliver(void *context, int fork)
{
	struct delivery *delivery = context;

	if (fd_pass_send(delivery->connection, INTERIM, strlen(INTERIM), &fork, 1) < 0)
		delivery->failure = errno;
}

static int make_fork(const struct api *api, const struct vmm_fork_request *request, struct vmm_error *error)
{
	if (api->sandbox)
		return vmm_sandbox_fork(api->sandbox, request, error);
	if (!api->may_fork)
		return error_set(error, EPERM,
				 "the seccomp filter forbids forking this VM; start vmm with --allow-fork");
	return vmm_fork(api->vm, request, error);
}

int post_fork(struct call *call, struct vmm_error *error)
{
	struct delivery delivery = { .connection = call->connection };
	const struct vmm_fork_request request = { sizeof(request), -1, deliver, &delivery };
	AUTO_CLOSE int fork = make_fork(call->api, &request, error);

	if (fork < 0)
		return fork;
	if (delivery.failure)
		return error_set(error, delivery.failure, "cannot send the fork: %s", error_text(delivery.failure));
	return 0;
}

int fork_await(int connection, struct vmm_error *error)
{
	struct pollfd answer = { .fd = connection, .events = POLLIN };
	int ready;

	do
		ready = poll(&answer, 1, FORK_WAIT_MS);
	while (ready < 0 && errno == EINTR);
	return ready > 0 ? 0 : error_set(error, ETIMEDOUT, "it does not answer");
}

static int explain_refusal(const char *reply, struct vmm_error *error)
{
	const char *body = strstr(reply, END_OF_HEADERS);
	json_auto_t *fault = body ? json_loads(body, 0, NULL) : NULL;
	const char *message = json_string_value(json_object_get(fault, "fault_message"));

	if (message)
		return error_set(error, EREMOTE, "%s", message);
	if (!strncmp(reply, INTERIM, strlen(INTERIM)))
		return error_set(error, EMFILE, "its answer brought no descriptor");
	return error_set(error, ECONNRESET, *reply ? "its answer is not that of vmm's API" : "it has ended");
}

static int receive_fork(int connection, struct vmm_error *error)
{
	char reply[4 * KIB] = "";
	size_t used = 0;
	ssize_t length;

	do {
		int result = fork_await(connection, error);
		int fork;

		if (result < 0)
			return result;
		length = fd_pass_receive(connection, reply + used, sizeof(reply) - 1 - used, &fork, 1);
		if (fork >= 0)
			return fork;
		used += length > 0 ? (size_t)length : 0;
	} while (length > 0 && used < sizeof(reply) - 1);
	return explain_refusal(reply, error);
}

int fork_fetch(const char *socket_path, struct vmm_error *error)
{
	AUTO_CLOSE int connection = unix_connect(socket_path, SOCK_NONBLOCK, error);
	int result;

	if (connection < 0)
		return connection;
	if (unix_peer(connection) == getpid())
		return error_set(error, EDEADLK, "\"%s\" is this process's own socket; name the parent's", socket_path);
	if (send(connection, REQUEST, strlen(REQUEST), MSG_NOSIGNAL) < 0)
		result = error_errno(error, "cannot ask it");
	else
		result = receive_fork(connection, error);
	return result < 0 ? error_prefix(error, result, "cannot fork the VM at \"%s\"", socket_path) : result;
}
