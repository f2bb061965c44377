/*
 * As little TCP as a correct server needs on a link without delay.
 *
 * The socket is the receive buffer: bytes that come in order are written to it at once, and only what it took is
 * acknowledged. Anything else is dropped, and the guest sends it again. Bytes for the guest stay in a small buffer
 * until they are acknowledged; after a timeout all of them are sent again. There is no congestion control, no option
 * but the segment size, and no TIME-WAIT: a late segment finds no connection and gets a reset.
 *
 * Nothing is queued. tcp_output works out the next segment from the state, whenever the guest has room for one.
 */
#include "devices/net/tcp.h"

#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

#define WINDOW 16384
#define DEFAULT_MSS 536
#define FIRST_TIMEOUT_NS (100 * NS_PER_MS)
#define MAX_DOUBLINGS 5
#define MAX_TIMEOUTS 15 /* about 35 seconds */

/* Whether the guest is owed a SYN, data or a FIN that it has not acknowledged. */
static bool tcp_owes(const struct tcp *tcp)
{
	return tcp->phase == TCP_PHASE_OPENING || tcp->buffered || (tcp->host_done && !tcp->fin_acknowledged);
}

/* Brings the watch and the timer in line with the state. */
static void tcp_wait(struct tcp *tcp)
{
	bool reading = tcp->phase == TCP_PHASE_OPEN && !tcp->host_done && tcp->buffered < sizeof(tcp->buffer);

	if (loop_watch(tcp->loop, &tcp->socket, reading ? EPOLLIN : 0) < 0)
		tcp->phase = TCP_PHASE_FAILED;
	if (tcp->phase == TCP_PHASE_FAILED || !tcp_owes(tcp))
		loop_disarm(tcp->loop, &tcp->timer);
	else if (!tcp->timer.deadline)
		loop_arm(tcp->loop, &tcp->timer,
			 clock_now() + (FIRST_TIMEOUT_NS << min_u64(tcp->timeouts, MAX_DOUBLINGS)));
}

static void tcp_socket_ready(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct tcp *tcp = CONTAINER_OF(watch, struct tcp, socket);
	ssize_t got = read(watch->fd, tcp->buffer + tcp->buffered, sizeof(tcp->buffer) - tcp->buffered);

	if (got > 0)
		tcp->buffered += (uint32_t)got;
	else if (!got || errno != EAGAIN)
		tcp->host_done = true;
	tcp_wait(tcp);
	tcp->wake(tcp);
}

static void tcp_timed_out(struct loop_timer *timer)
{
	struct tcp *tcp = CONTAINER_OF(timer, struct tcp, timer);

	if (++tcp->timeouts > MAX_TIMEOUTS)
		tcp->phase = TCP_PHASE_FAILED;
	tcp->next = tcp->unacknowledged;
	/* One byte into a closed window, in case the news that it opened was lost. */
	if (!tcp->window)
		tcp->window = 1;
	tcp_wait(tcp);
	tcp->wake(tcp);
}

void tcp_open(struct tcp *tcp, struct loop *loop, void (*wake)(struct tcp *tcp), const struct tcp_segment *syn)
{
	uint32_t initial = (uint32_t)(clock_now() / 64);

	memset(tcp, 0, offsetof(struct tcp, buffer));
	tcp->phase = TCP_PHASE_WAITING;
	tcp->loop = loop;
	tcp->wake = wake;
	tcp->socket = (struct loop_watch){ .ready = tcp_socket_ready, .fd = -1 };
	tcp->timer.expired = tcp_timed_out;
	tcp->guest_syn = syn->sequence;
	tcp->expected = syn->sequence + 1;
	tcp->unacknowledged = initial;
	tcp->next = initial;
	tcp->highest = initial;
	tcp->mss = syn->mss ? (uint32_t)min_u64(syn->mss, TCP_MAX_PAYLOAD) : DEFAULT_MSS;
}

void tcp_plug(struct tcp *tcp, int socket)
{
	tcp->socket.fd = socket;
	tcp->phase = TCP_PHASE_OPENING;
	tcp_wait(tcp);
}

struct tcp_segment tcp_close(struct tcp *tcp)
{
	loop_close(tcp->loop, &tcp->socket);
	loop_disarm(tcp->loop, &tcp->timer);
	tcp->phase = TCP_PHASE_FREE;
	return (struct tcp_segment){ .sequence = tcp->highest,
				     .acknowledged = tcp->expected,
				     .flags = TH_RST | TH_ACK };
}

static void tcp_take_acknowledgement(struct tcp *tcp, const struct tcp_segment *segment)
{
	uint32_t count = segment->acknowledged - tcp->unacknowledged;
	uint32_t bytes = (uint32_t)min_u64(count, tcp->buffered);

	if (count > tcp->highest - tcp->unacknowledged)
		return; /* old, or for something never sent */
	tcp->window = segment->window;
	if (!count) {
		/* A guest that keeps its window shut is slow, not dead. */
		if (!tcp->window)
			tcp->timeouts = (uint32_t)min_u64(tcp->timeouts, MAX_DOUBLINGS);
		return;
	}
	if (tcp->phase == TCP_PHASE_OPENING)
		tcp->phase = TCP_PHASE_OPEN;
	else if (count > bytes)
		tcp->fin_acknowledged = true;
	tcp->buffered -= bytes;
	memmove(tcp->buffer, tcp->buffer + bytes, tcp->buffered);
	if (count > tcp->next - tcp->unacknowledged)
		tcp->next = segment->acknowledged;
	tcp->unacknowledged = segment->acknowledged;
	tcp->timeouts = 0;
	loop_disarm(tcp->loop, &tcp->timer);
}

static void tcp_take_data(struct tcp *tcp, const struct tcp_segment *segment, struct iov *payload)
{
	/* For a segment that comes early this wraps round, to more than any payload. */
	uint32_t repeated = tcp->expected - segment->sequence;
	bool fin = segment->flags & TH_FIN;

	/* An empty segment from just before the window is a keep-alive probe. */
	if (payload->length || fin || repeated == 1)
		tcp->must_acknowledge = true;
	if (tcp->guest_done || !iov_skip(payload, repeated))
		return;
	if (payload->length) {
		ssize_t taken = writev(tcp->socket.fd, payload->segments, (int)payload->count);

		/* A server that has stopped reading may still have an answer on its way. */
		if (taken < 0)
			taken = errno == EAGAIN ? 0 : (ssize_t)payload->length;
		tcp->expected += (uint32_t)taken;
		if ((size_t)taken < payload->length)
			return;
	}
	if (fin) {
		tcp->expected++;
		tcp->guest_done = true;
		shutdown(tcp->socket.fd, SHUT_WR);
	}
}

void tcp_input(struct tcp *tcp, const struct tcp_segment *segment, struct iov *payload)
{
	if (segment->flags & TH_RST) {
		if (segment->sequence - tcp->expected <= WINDOW)
			tcp_close(tcp);
		return;
	}
	if (tcp->phase == TCP_PHASE_WAITING || tcp->phase == TCP_PHASE_FAILED)
		return;
	if (segment->flags & TH_SYN) {
		if (tcp->phase == TCP_PHASE_OPENING)
			tcp->next = tcp->unacknowledged;
		return;
	}
	if (!(segment->flags & TH_ACK))
		return;
	tcp_take_acknowledgement(tcp, segment);
	if (tcp->phase == TCP_PHASE_OPEN)
		tcp_take_data(tcp, segment, payload);
	tcp_wait(tcp);
}

/* Adds what the guest's window allows of the data and the FIN. Returns how many sequence numbers that takes. */
static uint32_t tcp_fill(struct tcp *tcp, struct tcp_segment *segment, struct iovec *payload)
{
	uint32_t sent = tcp->next - tcp->unacknowledged;
	uint32_t allowed = (uint32_t)min_u64(tcp->buffered, tcp->window);
	uint32_t length = sent < allowed ? (uint32_t)min_u64(allowed - sent, tcp->mss) : 0;

	if (length) {
		*payload = (struct iovec){ tcp->buffer + sent, length };
		segment->flags |= TH_PUSH;
	}
	if (!tcp->host_done || tcp->fin_acknowledged || sent + length != tcp->buffered)
		return length;
	segment->flags |= TH_FIN;
	return length + 1;
}

bool tcp_output(struct tcp *tcp, struct tcp_segment *segment, struct iovec *payload)
{
	uint32_t count = 0;
	bool due;

	*payload = (struct iovec){ tcp->buffer, 0 };
	*segment = (struct tcp_segment){ tcp->next, tcp->expected, .window = WINDOW, .flags = TH_ACK };
	switch (tcp->phase) {
	case TCP_PHASE_FREE:
	case TCP_PHASE_WAITING:
		return false;
	case TCP_PHASE_FAILED:
		*segment = tcp_close(tcp);
		return true;
	case TCP_PHASE_OPENING:
		segment->flags |= TH_SYN;
		segment->mss = TCP_MAX_PAYLOAD;
		count = tcp->next == tcp->unacknowledged;
		break;
	case TCP_PHASE_OPEN:
		count = tcp_fill(tcp, segment, payload);
		break;
	}
	tcp->next += count;
	if (tcp->next - tcp->unacknowledged > tcp->highest - tcp->unacknowledged)
		tcp->highest = tcp->next;
	due = count || tcp->must_acknowledge;
	tcp->must_acknowledge = false;
	if (tcp->guest_done && tcp->fin_acknowledged)
		tcp_close(tcp);
	return due;
}
