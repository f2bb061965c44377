#include "devices/net/mmds.h"

#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"

#define HTTP_PORT 80

/* When all connections are taken, one that has been silent for this long makes way for a new one. */
#define IDLE_NS (2 * NS_PER_S)

struct connection {
	struct mmds_port *port; /* NULL while it is free */
	struct frame_route route;
	uint64_t last_heard;
	struct tcp tcp;
};

struct mmds {
	struct loop *loop;
	in_addr_t address;
	uint32_t references;
	struct counters table;
	struct {
		MMDS_COUNTERS(COUNTER_MEMBER)
	} counters;

	/* Our ends of the sockets that await a connection, or -1. mmds_open adds one and rings the doorbell. */
	_Atomic int sockets[VMM_MMDS_CONNECTIONS];
	struct loop_watch doorbell;

	uint32_t turn; /* the connection that sent last */
	struct connection connections[VMM_MMDS_CONNECTIONS];
};

static const char *const counter_names[] = { MMDS_COUNTERS(COUNTER_NAME) NULL };

static void wake_port(struct tcp *tcp)
{
	struct mmds_port *port = CONTAINER_OF(tcp, struct connection, tcp)->port;

	port->has_output = true;
	loop_defer(port->mmds->loop, port->wake);
}

/* Follows every call that may have closed the connection. */
static void collect(struct mmds *mmds, struct connection *connection)
{
	if (connection->tcp.phase != TCP_PHASE_FREE)
		return;
	connection->port = NULL;
	counter_add(&mmds->counters.connections_destroyed, 1);
}

static void plug(struct mmds *mmds, struct connection *connection)
{
	for (size_t i = 0; i < ARRAY_SIZE(mmds->sockets) && connection->tcp.phase == TCP_PHASE_WAITING; i++) {
		int socket = atomic_exchange(&mmds->sockets[i], -1);

		if (socket >= 0) {
			tcp_plug(&connection->tcp, socket);
			wake_port(&connection->tcp);
		}
	}
}

static void doorbell_rang(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct mmds *mmds = CONTAINER_OF(watch, struct mmds, doorbell);
	uint64_t rings;

	if (read(watch->fd, &rings, sizeof(rings)) < 0)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(mmds->connections); i++)
		plug(mmds, &mmds->connections[i]);
}

int mmds_open(struct mmds *mmds, struct vmm_error *error)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(error, "cannot make a socket for the metadata service");
	for (size_t i = 0; i < ARRAY_SIZE(mmds->sockets); i++) {
		int none = -1;

		if (atomic_compare_exchange_strong(&mmds->sockets[i], &none, ends[0])) {
			fd_signal(mmds->doorbell.fd);
			return ends[1];
		}
	}
	close(ends[0]);
	close(ends[1]);
	return error_set(error, EAGAIN, "%d sockets already await connections to the metadata service",
			 VMM_MMDS_CONNECTIONS);
}

static void reply(struct mmds_port *port, const struct frame_route *route, struct tcp_segment segment)
{
	if (port->reply_count == MMDS_REPLIES) {
		counter_add(&port->mmds->counters.tx_errors, 1);
		return;
	}
	port->replies[port->reply_count++] = (struct mmds_reply){ *route, segment };
	port->has_output = true;
}

/* Answers a segment that has no connection (RFC 9293, 3.10.7.1). */
static void refuse(struct mmds_port *port, const struct frame_route *route, const struct tcp_segment *segment,
		   size_t length)
{
	uint32_t end = segment->sequence + (uint32_t)length + !!(segment->flags & TH_SYN) + !!(segment->flags & TH_FIN);

	if (segment->flags & TH_RST)
		return;
	if (segment->flags & TH_ACK)
		reply(port, route, (struct tcp_segment){ .sequence = segment->acknowledged, .flags = TH_RST });
	else
		reply(port, route, (struct tcp_segment){ .acknowledged = end, .flags = TH_RST | TH_ACK });
}

static struct connection *find(struct mmds_port *port, const struct frame_route *route)
{
	for (size_t i = 0; i < VMM_MMDS_CONNECTIONS; i++) {
		struct connection *connection = &port->mmds->connections[i];

		if (connection->port == port && connection->route.guest_address == route->guest_address &&
		    connection->route.guest_port == route->guest_port && connection->route.own_port == route->own_port)
			return connection;
	}
	return NULL;
}

static struct connection *make_room(struct mmds *mmds)
{
	struct connection *idlest = mmds->connections;

	for (size_t i = 0; i < ARRAY_SIZE(mmds->connections); i++) {
		if (!mmds->connections[i].port)
			return &mmds->connections[i];
		if (mmds->connections[i].last_heard < idlest->last_heard)
			idlest = &mmds->connections[i];
	}
	if (clock_now() - idlest->last_heard < IDLE_NS)
		return NULL;
	reply(idlest->port, &idlest->route, tcp_close(&idlest->tcp));
	wake_port(&idlest->tcp);
	collect(mmds, idlest);
	return idlest;
}

/* Without room the SYN is dropped, and the guest tries again. */
static void accept_syn(struct mmds_port *port, const struct frame_route *route, const struct tcp_segment *syn)
{
	struct mmds *mmds = port->mmds;
	struct connection *connection = make_room(mmds);

	if (!connection) {
		counter_add(&mmds->counters.rx_accepted_unusual, 1);
		return;
	}
	connection->port = port;
	connection->route = *route;
	connection->last_heard = clock_now();
	tcp_open(&connection->tcp, mmds->loop, wake_port, syn);
	counter_add(&mmds->counters.connections_created, 1);
	plug(mmds, connection);
}

static void take_segment(struct mmds_port *port, const struct frame_route *route, const struct tcp_segment *segment,
			 struct iov *payload)
{
	bool opens = (segment->flags & (TH_SYN | TH_ACK | TH_RST)) == TH_SYN;
	struct connection *connection = find(port, route);

	/* The guest uses the port anew, so it has forgotten the old connection. */
	if (connection && opens && segment->sequence != connection->tcp.guest_syn) {
		tcp_close(&connection->tcp);
		collect(port->mmds, connection);
		connection = NULL;
	}
	if (connection) {
		connection->last_heard = clock_now();
		tcp_input(&connection->tcp, segment, payload);
		collect(port->mmds, connection);
		port->has_output = true;
	} else if (opens && route->own_port == htons(HTTP_PORT)) {
		accept_syn(port, route, segment);
	} else {
		refuse(port, route, segment, payload->length);
	}
}

bool mmds_claims(const struct mmds_port *port, const uint8_t *frame, size_t length)
{
	return port->mmds && frame_is_for(frame, length, port->mmds->address);
}

void mmds_input(struct mmds_port *port, struct iov *frame)
{
	struct mmds *mmds = port->mmds;
	struct frame_route route = { 0 };
	struct tcp_segment segment = { 0 };

	counter_add(&mmds->counters.rx_accepted, 1);
	switch (frame_parse(frame, &route, &segment)) {
	case FRAME_BROKEN:
		counter_add(&mmds->counters.rx_accepted_err, 1);
		return;
	case FRAME_UNUSUAL:
		counter_add(&mmds->counters.rx_accepted_unusual, 1);
		return;
	case FRAME_ARP_REQUEST:
		reply(port, &route, segment);
		break;
	case FRAME_TCP:
		take_segment(port, &route, &segment, frame);
		break;
	}
	counter_add(&mmds->counters.rx_count, 1);
}

static size_t output_reply(struct mmds_port *port, uint8_t *frame)
{
	const struct mmds_reply *next = &port->replies[--port->reply_count];

	if (!next->segment.flags)
		return frame_build_arp_reply(frame, &next->route);
	return frame_build_tcp(frame, &next->route, &next->segment, (struct iovec){ 0 });
}

/* The port's connections take turns. */
static size_t output_segment(struct mmds_port *port, uint8_t *frame)
{
	struct mmds *mmds = port->mmds;

	for (size_t i = 0; i < ARRAY_SIZE(mmds->connections); i++) {
		struct connection *connection = &mmds->connections[++mmds->turn % VMM_MMDS_CONNECTIONS];
		struct tcp_segment segment;
		struct iovec payload;
		bool due;

		if (connection->port != port)
			continue;
		due = tcp_output(&connection->tcp, &segment, &payload);
		collect(mmds, connection);
		if (due)
			return frame_build_tcp(frame, &connection->route, &segment, payload);
	}
	return 0;
}

size_t mmds_output(struct mmds_port *port, uint8_t *frame)
{
	size_t length = port->reply_count ? output_reply(port, frame) : output_segment(port, frame);

	port->has_output = length;
	if (length) {
		counter_add(&port->mmds->counters.tx_count, 1);
		counter_add(&port->mmds->counters.tx_frames, 1);
		counter_add(&port->mmds->counters.tx_bytes, length);
	}
	return length;
}

const struct counters *mmds_counters(const struct mmds *mmds)
{
	return &mmds->table;
}

int mmds_create(struct loop *loop, in_addr_t address, struct mmds **created, struct vmm_error *error)
{
	AUTO_CLOSE int doorbell = fd_event(error);
	struct mmds *mmds;
	int result;

	if (doorbell < 0)
		return fd_take(&doorbell);
	mmds = calloc(1, sizeof(*mmds));
	if (!mmds)
		return error_no_memory(error);
	mmds->loop = loop;
	mmds->address = address;
	mmds->references = 1;
	mmds->table = (struct counters){ "mmds", counter_names, &mmds->counters };
	for (size_t i = 0; i < ARRAY_SIZE(mmds->sockets); i++)
		mmds->sockets[i] = -1;
	mmds->doorbell = (struct loop_watch){ .ready = doorbell_rang, .fd = fd_take(&doorbell) };
	result = loop_watch(loop, &mmds->doorbell, EPOLLIN);
	if (result < 0) {
		mmds_release(mmds);
		return error_set(error, -result, "cannot start the metadata service: %s", error_text(-result));
	}
	*created = mmds;
	return 0;
}

void mmds_release(struct mmds *mmds)
{
	if (--mmds->references)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(mmds->sockets); i++)
		if (mmds->sockets[i] >= 0)
			close(mmds->sockets[i]);
	loop_close(mmds->loop, &mmds->doorbell);
	free(mmds);
}

void mmds_join(struct mmds *mmds, struct mmds_port *port, struct loop_task *wake)
{
	mmds->references++;
	port->mmds = mmds;
	port->wake = wake;
}

void mmds_leave(struct mmds_port *port)
{
	struct mmds *mmds = port->mmds;

	if (!mmds)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(mmds->connections); i++) {
		if (mmds->connections[i].port == port) {
			tcp_close(&mmds->connections[i].tcp);
			collect(mmds, &mmds->connections[i]);
		}
	}
	port->mmds = NULL;
	mmds_release(mmds);
}
