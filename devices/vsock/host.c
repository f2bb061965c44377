/*
 * Where the host's sockets come from. A client of our listener writes "CONNECT <port>\n" and reads "OK <port>\n"; for
 * the guest's connection to a port we connect to "<path>_<port>"; and an embedder hands sockets in ready made.
 */
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "devices/vsock/internal.h"

#define GREETING "CONNECT "
#define SHORTEST_GREETING (sizeof(GREETING "0\n") - 1)

/* Neither room in a listener's queue nor a free descriptor can be waited for with epoll. */
#define RETRY_NS (10 * NS_PER_MS)
#define MAX_DIALS 200 /* two seconds, after which Linux has given up too */

static void host_retry_later(struct vsock *vsock)
{
	if (!vsock->retry.deadline)
		loop_arm(vsock->virtio.host.loop, &vsock->retry, clock_now() + RETRY_NS);
}

static void host_warn(struct vsock *vsock, const char *action, int code)
{
	counter_add(&vsock->counters.muxer_event_fails, 1);
	virtio_warn(&vsock->virtio, "cannot %s: %s", action, error_text(code));
}

void host_listen(struct vsock *vsock)
{
	bool wanted = vsock->listener.fd >= 0 && vsock->virtio.active && !table_is_full(vsock);
	int result = loop_watch(vsock->virtio.host.loop, &vsock->listener, wanted ? EPOLLIN : 0);

	if (result < 0) {
		host_warn(vsock, "watch the listener", -result);
		host_retry_later(vsock);
	}
}

static void host_accept(struct loop_watch *listener, UNUSED uint32_t events)
{
	struct vsock *vsock = CONTAINER_OF(listener, struct vsock, listener);

	for (uint32_t turn = 0; turn < VIRTIO_BUDGET && vsock->virtio.active && !table_is_full(vsock); turn++) {
		int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		if (fd < 0 && errno == EAGAIN)
			break;
		if (fd < 0) {
			host_warn(vsock, "accept a client", errno);
			loop_watch(vsock->virtio.host.loop, listener, 0);
			host_retry_later(vsock);
			return;
		}
		host_greet(table_add(vsock, CONNECTION_GREETING, fd));
	}
	host_listen(vsock);
}

static bool parse_greeting(const char *line, uint32_t *port)
{
	const char *digits;
	char *end;
	uint64_t value;

	if (strncasecmp(line, GREETING, strlen(GREETING)) != 0)
		return false;
	digits = line + strlen(GREETING);
	digits += strspn(digits, " ");
	if (*digits < '0' || *digits > '9')
		return false;
	value = strtoull(digits, &end, 10);
	*port = (uint32_t)value;
	return value <= UINT32_MAX && strcmp(end + strspn(end, " \r"), "\n") == 0;
}

/* What follows the line is data and has to stay in the socket, so we never read more than must belong to the line. */
void host_greet(struct connection *connection)
{
	uint32_t port;

	while (!memchr(connection->greeting, '\n', connection->greeting_length) &&
	       connection->greeting_length < sizeof(connection->greeting) - 1) {
		size_t have = connection->greeting_length;
		ssize_t length = read(connection->socket.fd, connection->greeting + have,
				      have < SHORTEST_GREETING ? SHORTEST_GREETING - have : 1);

		if (length < 0 && errno == EAGAIN) {
			connection_update(connection);
			return;
		}
		if (length <= 0) {
			connection_drop(connection, false);
			return;
		}
		connection->greeting_length += (uint32_t)length;
	}
	if (!parse_greeting(connection->greeting, &port)) {
		counter_add(&connection->vsock->counters.muxer_event_fails, 1);
		virtio_warn(&connection->vsock->virtio, "a client's first line is not \"CONNECT <port>\"");
		connection_drop(connection, false);
		return;
	}
	connection->state = CONNECTION_TO_REQUEST;
	table_name_outgoing(connection, port);
	connection_update(connection);
}

/* These are the socket's first bytes, so they fit. A client that has gone is noticed by its hang-up. */
void host_confirm(struct connection *connection)
{
	char line[sizeof("OK 4294967295\n")];
	int length = snprintf(line, sizeof(line), "OK %u\n", connection->ports.host);

	if (connection->greeting_length && write(connection->socket.fd, line, (size_t)length) < 0)
		counter_add(&connection->vsock->counters.tx_write_fails, 1);
}

static void host_dial(struct connection *connection)
{
	struct vsock *vsock = connection->vsock;
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t length = (size_t)snprintf(address.sun_path, sizeof(address.sun_path), "%s_%u", vsock->address.sun_path,
					 connection->ports.host);
	int code = ENAMETOOLONG;

	if (length < sizeof(address.sun_path))
		code = connect(connection->socket.fd, (struct sockaddr *)&address, sizeof(address)) < 0 ? errno : 0;
	if (!code) {
		connection->state = CONNECTION_TO_RESPOND;
		connection_update(connection);
	} else if (code == EAGAIN && ++connection->dials < MAX_DIALS) {
		host_retry_later(vsock);
	} else {
		if (code != ENOENT && code != ECONNREFUSED)
			host_warn(vsock, "connect the guest to the socket for its port", code);
		connection_drop(connection, true);
	}
}

static void host_retry(struct loop_timer *timer)
{
	struct vsock *vsock = CONTAINER_OF(timer, struct vsock, retry);
	struct connection *next;

	for (struct connection *connection = TAILQ_FIRST(&vsock->dialing); connection; connection = next) {
		next = TAILQ_NEXT(connection, link);
		host_dial(connection);
	}
	host_listen(vsock);
}

/* An adopted socket that waits for this port, or else a new one to dial with, or else NULL. */
static struct connection *host_find_socket(struct vsock *vsock, uint32_t port)
{
	struct connection *connection;
	int fd;

	TAILQ_FOREACH(connection, &vsock->awaiting, link) {
		if (connection->ports.host == port)
			return connection;
	}
	if (vsock->listener.fd < 0)
		return NULL;
	if (table_is_full(vsock)) {
		virtio_warn(&vsock->virtio, "the guest cannot have more than %d connections", VSOCK_MAX_CONNECTIONS);
		return NULL;
	}
	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (fd < 0) {
		host_warn(vsock, "make a socket", errno);
		return NULL;
	}
	return table_add(vsock, CONNECTION_DIALING, fd);
}

void host_connect(struct vsock *vsock, struct vsock_ports ports, const struct virtio_vsock_hdr *request)
{
	struct connection *connection = host_find_socket(vsock, ports.host);

	if (!connection) {
		table_queue_reset(vsock, ports);
		return;
	}
	table_name(connection, ports);
	connection->guest_buffer = request->buf_alloc;
	connection->guest_forwarded = request->fwd_cnt;
	if (connection->state == CONNECTION_DIALING) {
		table_move(connection, &vsock->dialing);
		host_dial(connection);
	} else {
		connection->state = CONNECTION_TO_RESPOND;
		connection_update(connection);
	}
}

int vsock_adopt(struct virtio_device *device, enum vmm_vsock_direction direction, uint32_t port, int fd)
{
	struct vsock *vsock = CONTAINER_OF(device, struct vsock, virtio);
	struct connection *connection;

	if (table_is_full(vsock)) {
		close(fd);
		return -EAGAIN;
	}
	if (direction == VMM_VSOCK_CONNECT) {
		connection = table_add(vsock, CONNECTION_TO_REQUEST, fd);
		table_name_outgoing(connection, port);
	} else {
		connection = table_add(vsock, CONNECTION_AWAITING, fd);
		connection->ports.host = port;
		table_move(connection, &vsock->awaiting);
	}
	connection_update(connection);
	return connection->state == CONNECTION_FREE ? -ENOMEM : 0;
}

void host_init(struct vsock *vsock, int listener)
{
	vsock->listener = (struct loop_watch){ .ready = host_accept, .fd = listener };
	vsock->retry.expired = host_retry;
}
