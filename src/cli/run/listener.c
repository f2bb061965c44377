#include "cli/run/listener.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/fd_pass.h"
#include "base/unix_socket.h"

#define PIPE_BYTES (64 * KIB)
/* Release 1 sends this much, with only the first descriptor, and waits for a byte first. */
#define ENVELOPE_BYTES 24

enum { POLL_CLIENTS = LISTENER_POLL_COUNT - 2, POLL_FORKS };

int listener_open(struct listener *listener, const char *name, struct vmm_error *error)
{
	int result = names_find(&listener->paths, name, error);

	if (result < 0)
		return result;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, listener->fork_requests) < 0)
		return error_errno(error, "cannot make a socket");
	result = unix_listen(listener->paths.socket, error);
	if (result == -EADDRINUSE || result == -EEXIST)
		return error_set(error, EEXIST,
				 "a VM named %s is already running; choose another --name, or `vmm stop %s`", name,
				 name);
	if (result < 0)
		return result;
	listener->fd = result;
	socket_file_note(&listener->socket, listener->paths.socket);
	result = record_create(&listener->record, listener->paths.record, error);
	socket_file_note(&listener->record_file, listener->paths.record);
	return result;
}

static int open_pipe(int *output, int *end, struct vmm_error *error)
{
	int pair[2];

	if (pipe2(pair, O_CLOEXEC | O_NONBLOCK) < 0)
		return error_errno(error, "cannot make a pipe");
	*output = pair[0];
	*end = pair[1];
	return 0;
}

int listener_open_outputs(struct listener *listener, int *ends, struct vmm_error *error)
{
	return open_pipe(&listener->outputs[0], &ends[0], error) ?: open_pipe(&listener->outputs[1], &ends[1], error);
}

int listener_open_notices(struct listener *listener, struct vmm_error *error)
{
	return open_pipe(&listener->outputs[2], &listener->notices, error);
}

void listener_prepare(const struct listener *listener, struct pollfd *fds)
{
	bool is_open = listener->sandbox && listener->fd >= 0;

	for (size_t i = 0; i < ARRAY_SIZE(listener->outputs); i++)
		fds[i] = (struct pollfd){ listener->outputs[i], POLLIN, 0 };
	fds[POLL_CLIENTS] = (struct pollfd){ is_open ? listener->fd : -1, POLLIN, 0 };
	fds[POLL_FORKS] = (struct pollfd){ is_open ? listener->fork_requests[0] : -1, POLLIN, 0 };
}

static void keep_output(struct listener *listener, size_t index)
{
	char bytes[PIPE_BYTES];
	ssize_t count = read(listener->outputs[index], bytes, sizeof(bytes));

	if (count > 0)
		record_append(&listener->record, index ? STDERR_FILENO : STDOUT_FILENO, bytes, (size_t)count);
	else if (!count)
		fd_close(&listener->outputs[index]);
}

/* It reads nothing from the client, and so waits for none. */
static void hand_over(const struct listener *listener)
{
	AUTO_CLOSE int client = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	AUTO_CLOSE int agent = client < 0 ? -1 : vmm_sandbox_connect(listener->sandbox, NULL);
	const int fds[] = { agent, vmm_sandbox_event_fd(listener->sandbox), listener->fork_requests[1] };
	const char envelope[ENVELOPE_BYTES] = "";

	fd_pass_send(client, envelope, sizeof(envelope), fds, ARRAY_SIZE(fds));
}

void listener_serve(struct listener *listener, const struct pollfd *fds)
{
	for (size_t i = 0; i < ARRAY_SIZE(listener->outputs); i++)
		if (fds[i].revents)
			keep_output(listener, i);
	if (fds[POLL_CLIENTS].revents)
		hand_over(listener);
	if (fds[POLL_FORKS].revents)
		forks_serve(listener->fork_requests[0], listener->sandbox,
			    (struct fork_traits){ listener->record.header.grace_ms, true, listener->has_command });
}

void listener_note(struct listener *listener, enum record_state state, int status)
{
	if (listener->record.fd < 0)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(listener->outputs); i++)
		keep_output(listener, i);
	listener->record.header.state = state;
	if (listener->record.header.status < 0)
		listener->record.header.status = status;
	record_update(&listener->record);
}

void listener_close(const struct listener *listener)
{
	if (listener->record.header.state != RECORD_FAILED)
		socket_file_remove(&listener->record_file);
	socket_file_remove(&listener->socket);
}

ssize_t listener_receive(int connection, int *fds, size_t count)
{
	char envelope[ENVELOPE_BYTES];

	return fd_pass_receive(connection, envelope, sizeof(envelope), fds, count);
}
