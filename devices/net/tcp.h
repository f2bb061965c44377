/* One TCP connection that a guest has opened, joined to a stream socket on the host (RFC 9293). IO thread only. */
#pragma once

#include "base/iov.h"
#include "io/loop.h"

#define TCP_MAX_PAYLOAD 1460
#define TCP_BUFFER_BYTES (8 * KIB)

/* A header's fields, in host order. */
struct tcp_segment {
	uint32_t sequence;
	uint32_t acknowledged;
	uint16_t window;
	uint16_t mss;  /* with TH_SYN; 0 for none */
	uint8_t flags; /* TH_... */
};

enum tcp_phase {
	TCP_PHASE_FREE,
	TCP_PHASE_WAITING, /* for a socket, before which the guest's SYN gets no answer */
	TCP_PHASE_OPENING,
	TCP_PHASE_OPEN,
	TCP_PHASE_FAILED, /* all that is left is to send a reset */
};

struct tcp {
	enum tcp_phase phase;
	struct loop *loop;
	void (*wake)(struct tcp *tcp); /* the socket or the timer has given tcp_output work */
	struct loop_watch socket;
	struct loop_timer timer;
	uint32_t timeouts; /* since the last progress */

	/* From the guest. */
	uint32_t guest_syn;
	uint32_t expected;
	bool guest_done;
	bool must_acknowledge;

	/* To the guest. These are sequence numbers, in rising order. The buffer starts at the first. */
	uint32_t unacknowledged;
	uint32_t next;
	uint32_t highest;
	uint32_t window;
	uint32_t mss;
	bool host_done; /* a FIN follows the buffer */
	bool fin_acknowledged;
	uint32_t buffered;
	uint8_t buffer[TCP_BUFFER_BYTES];
};

/* Starts a free connection from the guest's SYN. */
void tcp_open(struct tcp *tcp, struct loop *loop, void (*wake)(struct tcp *tcp), const struct tcp_segment *syn);

/* Gives a waiting connection a non-blocking socket, which it takes over. */
void tcp_plug(struct tcp *tcp, int socket);

/* Call tcp_output after this, and after tcp_plug. Either this or that may leave the connection free. */
void tcp_input(struct tcp *tcp, const struct tcp_segment *segment, struct iov *payload);

/* Returns whether there is a segment to send. Its payload holds until the next call. */
bool tcp_output(struct tcp *tcp, struct tcp_segment *segment, struct iovec *payload);

/* Frees the connection, and returns the reset that would tell the guest so. */
struct tcp_segment tcp_close(struct tcp *tcp);
