/*
 * One connection between a socket of the guest and a socket of the host.
 *
 * Nothing waits here on its way to the guest: the host's socket is read only when there is both a buffer and credit.
 * On the way to the host, what the socket does not take goes into the backlog, which the credit that we give bounds.
 * So the transmit queue never stops for one slow reader.
 *
 * Each direction ends by itself, and what was accepted is delivered first. No timer ends a connection, so none is lost
 * to a slow reader or a pause.
 */
#include <sys/socket.h>

#include "devices/vsock/internal.h"

/* Up to this size a copy is cheaper than a system call, so packets are gathered in the backlog. */
#define SMALL_PAYLOAD 1024

uint32_t connection_credit(const struct connection *connection)
{
	uint32_t in_flight = connection->sent - connection->guest_forwarded;

	return in_flight < connection->guest_buffer ? connection->guest_buffer - in_flight : 0;
}

static bool host_sends(const struct connection *connection)
{
	return connection->state == CONNECTION_OPEN && !(connection->host_shutdown & VIRTIO_VSOCK_SHUTDOWN_SEND);
}

/* Linux sends no more than its own buffer's size ahead, however much credit it has. */
static bool credit_is_stale(const struct connection *connection)
{
	return connection->forwarded - connection->forwarded_told >
	       (min_u64(VSOCK_WINDOW, max_u64(connection->guest_buffer, 1)) - 1) / 2;
}

uint16_t connection_next(const struct connection *connection)
{
	bool has_data = host_sends(connection) && connection->readable;

	if (connection->state == CONNECTION_TO_REQUEST)
		return VIRTIO_VSOCK_OP_REQUEST;
	if (connection->state == CONNECTION_TO_RESPOND)
		return VIRTIO_VSOCK_OP_RESPONSE;
	if (connection->state != CONNECTION_OPEN)
		return VIRTIO_VSOCK_OP_INVALID;
	if (connection->host_shutdown != connection->host_shutdown_told)
		return VIRTIO_VSOCK_OP_SHUTDOWN;
	if (has_data && connection_credit(connection))
		return VIRTIO_VSOCK_OP_RW;
	if (has_data && !connection->credit_requested)
		return VIRTIO_VSOCK_OP_CREDIT_REQUEST;
	if (connection->credit_owed || credit_is_stale(connection))
		return VIRTIO_VSOCK_OP_CREDIT_UPDATE;
	return VIRTIO_VSOCK_OP_INVALID;
}

/* The host takes nothing more. What it has sent can still be read. */
static void stop_writing(struct connection *connection)
{
	connection->host_shutdown |= VIRTIO_VSOCK_SHUTDOWN_RCV;
	connection->backlog_start = 0;
	connection->backlog_length = 0;
	connection->blocked = false;
}

/* Returns how many bytes the socket took. */
static uint32_t write_socket(struct connection *connection, const struct iov *data)
{
	ssize_t written = writev(connection->socket.fd, data->segments, (int)data->count);

	if (written < 0 && errno != EAGAIN) {
		counter_add(&connection->vsock->counters.tx_write_fails, 1);
		stop_writing(connection);
		return 0;
	}
	if (written < 0)
		written = 0;
	connection->blocked = (size_t)written < data->length;
	connection->forwarded += (uint32_t)written;
	return (uint32_t)written;
}

/* A range of the backlog, counted from its start. It may wrap. */
static struct iov backlog_range(const struct connection *connection, uint32_t offset, size_t length,
				struct iovec pieces[static 2])
{
	uint8_t *ring = table_backlog(connection);
	uint32_t start = (connection->backlog_start + offset) % VSOCK_WINDOW;
	size_t first = min_u64(length, VSOCK_WINDOW - start);

	pieces[0] = (struct iovec){ ring + start, first };
	pieces[1] = (struct iovec){ ring, length - first };
	return (struct iov){ pieces, first < length ? 2 : 1, length };
}

static void backlog_append(struct connection *connection, struct iov *data)
{
	struct iovec pieces[2];
	struct iov room = backlog_range(connection, connection->backlog_length, data->length, pieces);

	for (uint32_t i = 0; i < room.count && iov_read(data, pieces[i].iov_base, pieces[i].iov_len); i++)
		connection->backlog_length += (uint32_t)pieces[i].iov_len;
	connection->backlog_touched = true;
}

static void backlog_write(struct connection *connection)
{
	struct iovec pieces[2];
	struct iov data;
	uint32_t written;

	if (!connection->backlog_length || connection->blocked)
		return;
	data = backlog_range(connection, 0, connection->backlog_length, pieces);
	written = write_socket(connection, &data);
	connection->backlog_length -= written;
	connection->backlog_start =
		connection->backlog_length ? (connection->backlog_start + written) % VSOCK_WINDOW : 0;
}

static void connection_ready(struct loop_watch *watch, uint32_t events)
{
	struct connection *connection = CONTAINER_OF(watch, struct connection, socket);

	if (connection->state == CONNECTION_GREETING) {
		host_greet(connection);
		return;
	}
	if (events & (EPOLLHUP | EPOLLERR)) {
		connection->hung_up = true;
		if (connection->backlog_length)
			counter_add(&connection->vsock->counters.tx_write_fails, 1);
		stop_writing(connection);
	}
	if (events & (EPOLLIN | EPOLLHUP | EPOLLERR)) {
		connection->muted = connection->readable;
		connection->readable = true;
	}
	if (events & EPOLLOUT)
		connection->blocked = false;
	connection_flush(connection);
}

static uint32_t wanted_events(const struct connection *connection)
{
	if (connection->state == CONNECTION_DIALING || connection->hung_up)
		return 0;
	if (connection->state == CONNECTION_GREETING)
		return EPOLLIN;
	return EPOLLHUP | (host_sends(connection) && !connection->muted ? EPOLLIN : 0) |
	       (connection->blocked ? EPOLLOUT : 0);
}

static int watch_socket(struct connection *connection)
{
	struct virtio_device *device = &connection->vsock->virtio;
	int result;

	connection->socket.ready = connection_ready;
	result = loop_watch(device->host.loop, &connection->socket, wanted_events(connection));
	if (result < 0)
		virtio_warn(device, "cannot watch a socket: %s", error_text(-result));
	return result;
}

void connection_drop(struct connection *connection, bool tell)
{
	struct vsock *vsock = connection->vsock;

	if (tell && connection->state >= CONNECTION_REQUESTED)
		table_queue_reset(vsock, connection->ports);
	backlog_write(connection);
	if (connection->backlog_length) {
		connection->state = CONNECTION_DRAINING;
		table_unname(connection);
		table_move(connection, NULL);
		/* A host that is stuck in a write would never come to read. */
		shutdown(connection->socket.fd, SHUT_RD);
		if (watch_socket(connection) == 0)
			return;
	}
	table_remove(connection);
	host_listen(vsock);
}

static void connection_kill(struct connection *connection)
{
	counter_add(&connection->vsock->counters.conns_killed, 1);
	connection_drop(connection, true);
}

void connection_update(struct connection *connection)
{
	struct vsock *vsock = connection->vsock;

	if (watch_socket(connection) < 0) {
		connection_kill(connection);
	} else if (connection_next(connection) != VIRTIO_VSOCK_OP_INVALID) {
		if (connection->list != &vsock->ready) {
			table_move(connection, &vsock->ready);
			virtio_schedule(&vsock->virtio);
		}
	} else if (connection->list == &vsock->ready) {
		table_move(connection, NULL);
	}
}

void connection_flush(struct connection *connection)
{
	backlog_write(connection);
	if (!connection->backlog_length) {
		if (connection->state == CONNECTION_DRAINING || connection->guest_shutdown == VSOCK_SHUTDOWN_BOTH ||
		    (connection->state == CONNECTION_AWAITING && connection->hung_up)) {
			connection_drop(connection, true);
			return;
		}
		if (connection->guest_shutdown & VIRTIO_VSOCK_SHUTDOWN_SEND && !connection->end_written) {
			shutdown(connection->socket.fd, SHUT_WR);
			connection->end_written = true;
		}
	}
	connection_update(connection);
}

static bool receive_data(struct connection *connection, struct iov *payload)
{
	if (connection->guest_shutdown & VIRTIO_VSOCK_SHUTDOWN_SEND ||
	    payload->length > VSOCK_WINDOW - connection->backlog_length)
		return false;
	counter_add(&connection->vsock->counters.tx_bytes_count, payload->length);
	if (payload->length > SMALL_PAYLOAD) {
		backlog_write(connection);
		if (!connection->backlog_length)
			iov_skip(payload, write_socket(connection, payload));
	}
	if (payload->length && !(connection->host_shutdown & VIRTIO_VSOCK_SHUTDOWN_RCV))
		backlog_append(connection, payload);
	return true;
}

static void receive_shutdown(struct connection *connection, uint32_t flags)
{
	connection->guest_shutdown |= flags & VSOCK_SHUTDOWN_BOTH;
	if (flags & VIRTIO_VSOCK_SHUTDOWN_RCV) {
		shutdown(connection->socket.fd, SHUT_RD);
		connection->host_shutdown |= VIRTIO_VSOCK_SHUTDOWN_SEND;
		connection->host_shutdown_told |= VIRTIO_VSOCK_SHUTDOWN_SEND;
	}
}

/* Returns whether the packet keeps to the protocol. */
static bool receive_packet(struct connection *connection, const struct virtio_vsock_hdr *header, struct iov *payload)
{
	if (connection->state == CONNECTION_REQUESTED && header->op == VIRTIO_VSOCK_OP_RESPONSE) {
		connection->state = CONNECTION_OPEN;
		host_confirm(connection);
		return true;
	}
	if (connection->state != CONNECTION_OPEN)
		return false;
	switch (header->op) {
	case VIRTIO_VSOCK_OP_RW:
		return receive_data(connection, payload);
	case VIRTIO_VSOCK_OP_SHUTDOWN:
		receive_shutdown(connection, header->flags);
		return true;
	case VIRTIO_VSOCK_OP_CREDIT_REQUEST:
		connection->credit_owed = true;
		return true;
	default:
		return header->op == VIRTIO_VSOCK_OP_CREDIT_UPDATE;
	}
}

bool connection_receive(struct connection *connection, const struct virtio_vsock_hdr *header, struct iov *payload)
{
	if (header->op == VIRTIO_VSOCK_OP_RST) {
		connection_drop(connection, false);
		return false;
	}
	connection->guest_buffer = header->buf_alloc;
	connection->guest_forwarded = header->fwd_cnt;
	if (receive_packet(connection, header, payload))
		return true;
	connection_kill(connection);
	return false;
}

/* Every packet carries our credit. */
static void credit_told(struct connection *connection)
{
	connection->forwarded_told = connection->forwarded;
	connection->credit_owed = false;
}

void connection_sent(struct connection *connection, uint16_t operation)
{
	credit_told(connection);
	if (operation == VIRTIO_VSOCK_OP_REQUEST)
		connection->state = CONNECTION_REQUESTED;
	else if (operation == VIRTIO_VSOCK_OP_RESPONSE)
		connection->state = CONNECTION_OPEN;
	else if (operation == VIRTIO_VSOCK_OP_CREDIT_REQUEST)
		connection->credit_requested = true;
	else if (operation == VIRTIO_VSOCK_OP_SHUTDOWN)
		connection->host_shutdown_told = connection->host_shutdown;

	/* The guest's answer, a reset, would tell us nothing, and Linux holds it back until its program has read all.
	 */
	if (connection->host_shutdown_told == VSOCK_SHUTDOWN_BOTH)
		connection_drop(connection, false);
	else
		connection_update(connection);
}

ssize_t connection_read(struct connection *connection, const struct iov *buffers)
{
	ssize_t length = readv(connection->socket.fd, buffers->segments, (int)buffers->count);

	if (length < 0 && errno != EAGAIN) {
		counter_add(&connection->vsock->counters.rx_read_fails, 1);
		connection_kill(connection);
		return -1;
	}
	if (length == 0)
		connection->host_shutdown |= VIRTIO_VSOCK_SHUTDOWN_SEND;
	connection->streaming = (size_t)length == buffers->length;
	/* After a short read epoll tells us of more, unless the socket has hung up and is not watched. */
	if (!connection->streaming && (!connection->hung_up || length < 0)) {
		connection->readable = false;
		connection->muted = false;
	}
	if (length <= 0)
		return 0;
	connection->sent += (uint32_t)length;
	connection->credit_requested = false;
	credit_told(connection);
	return length;
}
