/*
 * The parts of the vsock device. vsock.c moves packets on the rings, connection.c is the protocol of one connection,
 * host.c makes the host's sockets, and table.c keeps the connections.
 */
#pragma once

#include <linux/virtio_vsock.h>
#include <sys/queue.h>
#include <sys/un.h>

#include "devices/vsock/vsock.h"

#define VSOCK_HOST_CID 2
#define VSOCK_SHUTDOWN_BOTH (VIRTIO_VSOCK_SHUTDOWN_RCV | VIRTIO_VSOCK_SHUTDOWN_SEND)
#define VSOCK_BUCKETS 256
#define VSOCK_MAX_RESETS (2 * VSOCK_MAX_CONNECTIONS)

#define VSOCK_COUNTERS(X)                                                                                              \
	X(rx_bytes_count)                                                                                              \
	X(tx_bytes_count)                                                                                              \
	X(rx_packets_count)                                                                                            \
	X(tx_packets_count)                                                                                            \
	X(conns_added)                                                                                                 \
	X(conns_killed)                                                                                                \
	X(conns_removed)                                                                                               \
	X(rx_read_fails)                                                                                               \
	X(tx_write_fails)                                                                                              \
	X(tx_queue_event_fails)                                                                                        \
	X(muxer_event_fails)

enum connection_state {
	CONNECTION_FREE,

	/* The guest does not know of these. */
	CONNECTION_GREETING,   /* a client has yet to finish its CONNECT line */
	CONNECTION_AWAITING,   /* an adopted socket waits for the guest to connect */
	CONNECTION_TO_REQUEST, /* we owe the guest a request */
	CONNECTION_DRAINING,   /* the guest has gone, and the host has yet to read what it sent */

	/* It knows of these. */
	CONNECTION_REQUESTED,  /* it owes us a response */
	CONNECTION_DIALING,    /* it asked, and the host's listener has no room yet */
	CONNECTION_TO_RESPOND, /* we owe it a response */
	CONNECTION_OPEN,
};

struct vsock_ports {
	uint32_t host;
	uint32_t guest;
};

TAILQ_HEAD(connection_list, connection);

struct connection {
	struct vsock *vsock;
	enum connection_state state;
	struct vsock_ports ports;
	LIST_ENTRY(connection) bucket; /* once ports is set */
	bool named;                    /* ports is set */
	TAILQ_ENTRY(connection) link;
	struct connection_list *list; /* that link is on, or NULL */

	struct loop_watch socket;
	bool readable;
	bool muted;     /* epoll has said so twice, and is not asked again until we have caught up */
	bool streaming; /* the last read filled its buffers */
	bool hung_up;

	char greeting[24];
	uint32_t greeting_length; /* 0 for a connection with no handshake */
	uint32_t dials;

	/* VIRTIO_VSOCK_SHUTDOWN_..., by who gave that direction up. */
	uint32_t guest_shutdown;
	uint32_t host_shutdown;
	uint32_t host_shutdown_told;

	/* To the guest (5.10.6.3). Counts wrap. */
	uint32_t guest_buffer;
	uint32_t guest_forwarded;
	uint32_t sent;
	bool credit_requested;

	/* From the guest. The backlog is a ring of VSOCK_WINDOW bytes. */
	uint32_t forwarded;
	uint32_t forwarded_told;
	bool credit_owed;
	uint32_t backlog_start;
	uint32_t backlog_length;
	bool backlog_touched;
	bool blocked; /* the socket is full */
	bool end_written;
};

/* One mapping, of which only what gets used is touched. */
struct vsock_pool {
	uint8_t backlogs[VSOCK_MAX_CONNECTIONS][VSOCK_WINDOW];
	struct connection connections[VSOCK_MAX_CONNECTIONS];
	struct vsock_ports resets[VSOCK_MAX_RESETS];
};

struct vsock {
	struct virtio_device virtio;
	struct {
		VSOCK_COUNTERS(COUNTER_MEMBER)
	} counters;
	uint64_t guest_cid;

	struct sockaddr_un address; /* of the listener */
	struct loop_watch listener;
	struct loop_timer retry;

	struct vsock_pool *pool;
	uint32_t connections_touched;
	uint32_t next_port;
	LIST_HEAD(, connection) buckets[VSOCK_BUCKETS];
	struct connection_list free;
	struct connection_list ready; /* have a packet for the guest, and take turns */
	struct connection_list awaiting;
	struct connection_list dialing;

	uint32_t resets_start; /* a ring of the resets that we owe the guest */
	uint32_t resets_count;

	bool event_owed;
	uint32_t event_buffers; /* while a transport reset is under way: how many the driver had posted */

	/* For snapshots: each connection's ports, by its place in the pool. */
	uint32_t names_count;
	struct vsock_ports names[VSOCK_MAX_CONNECTIONS];
};

/* ---- table.c ---- */

int table_create(struct vsock *vsock, struct vmm_error *error);
void table_destroy(struct vsock *vsock);
bool table_is_full(const struct vsock *vsock);

/* The table must not be full. The connection owns fd. */
struct connection *table_add(struct vsock *vsock, enum connection_state state, int fd);
void table_remove(struct connection *connection);

/* Naming makes a connection findable. For a connection from the host we choose the host's port. */
void table_name(struct connection *connection, struct vsock_ports ports);
void table_name_outgoing(struct connection *connection, uint32_t guest_port);
void table_unname(struct connection *connection);
struct connection *table_find(struct vsock *vsock, struct vsock_ports ports);

/* Takes it off its list, and puts it at the end of another unless that is NULL. */
void table_move(struct connection *connection, struct connection_list *list);

uint8_t *table_backlog(const struct connection *connection);

/* A reset needs no connection, so those for the guest wait in a queue of their own. */
void table_queue_reset(struct vsock *vsock, struct vsock_ports ports);
struct vsock_ports table_take_reset(struct vsock *vsock);

/* After a restore: queues a reset for each connection that there was. */
void table_reset_saved(struct vsock *vsock);

/* ---- connection.c. Each call but the last two may free the connection. ---- */

/* Brings the socket's watch and the ready list in line with the state, after any change to it. */
void connection_update(struct connection *connection);

/* Ends it for the guest, with a reset if tell is set. The host still gets what was sent to it. */
void connection_drop(struct connection *connection, bool tell);

/* Takes in a packet from the guest. connection_flush must follow, which several packets may share. Returns false,
 * having dropped the connection, if the packet ended it. */
bool connection_receive(struct connection *connection, const struct virtio_vsock_hdr *header, struct iov *payload);
void connection_flush(struct connection *connection);

/* Notes that a packet with no payload has gone to the guest. */
void connection_sent(struct connection *connection, uint16_t operation);

/* Reads into buffers that the credit covers. Returns the number of bytes, or -1 having dropped the connection. */
ssize_t connection_read(struct connection *connection, const struct iov *buffers);

/* The VIRTIO_VSOCK_OP_... that it has for the guest next, or INVALID. */
uint16_t connection_next(const struct connection *connection);
uint32_t connection_credit(const struct connection *connection);

/* ---- host.c ---- */

void host_init(struct vsock *vsock, int listener);

/* Accepts clients from now on, if there is a driver and room. */
void host_listen(struct vsock *vsock);

/* Reads more of a client's CONNECT line. */
void host_greet(struct connection *connection);

/* Tells a client that sent such a line that the guest has accepted. */
void host_confirm(struct connection *connection);

/* Finds the guest's request a socket on the host, or refuses it. */
void host_connect(struct vsock *vsock, struct vsock_ports ports, const struct virtio_vsock_hdr *request);
