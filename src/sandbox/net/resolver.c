/*
 * passt forwards the UDP queries itself. It forwards TCP only since mid-2024, so we readdress those segments to the
 * host's resolver. A passt that takes no loopback address from us is a newer one, and is left to do that itself.
 *
 * Under an allow-list, no query for another name may reach the resolver, since a name can carry data out. A datagram is
 * one query. In a TCP connection (RFC 7766) each query follows its length, and may be cut into segments anywhere:
 *
 *	free --the guest's SYN--> opening --passt's SYN and ACK--> open --a reset, or 64 later connections--> free
 *
 * - All that the guest has sent is kept, and the segment that would complete a forbidden query gets a reset instead.
 * - A segment that is sent again must hold the same bytes, since passt may take any part of either copy.
 * - Each SYN gets a random shift of its sequence numbers, and no data passes until passt has acknowledged the shifted
 *   number. So a second SYN cannot make us count from one byte while passt counts from another.
 *
 * An answer's addresses are opened before the guest gets its last byte.
 */
#include "sandbox/net/resolver.h"

#include <netinet/tcp.h>
#include <string.h>
#include <sys/random.h>

#define PREFIX_BYTES 2

static const struct name_server *server_for(const struct resolver *resolver, const struct packet *packet)
{
	return &resolver->servers[!address_is_ipv4(&packet->source)];
}

/* Where passt is told to connect. */
static const struct in6_addr *far_end(const struct resolver *resolver, const struct packet *packet)
{
	const struct name_server *server = server_for(resolver, packet);

	return address_is_loopback(&server->outside) && !resolver->passt_is_old ? &server->inside : &server->outside;
}

bool resolver_is_asked(const struct resolver *resolver, const struct packet *packet)
{
	return packet->destination_port == DNS_PORT &&
	       address_equal(&packet->destination, &server_for(resolver, packet)->inside);
}

static bool parse_query(struct allow_list *allow, const uint8_t *bytes, size_t length, struct dns_message *query)
{
	if (dns_parse(bytes, length, query) && !query->is_answer)
		return true;
	allow_log(allow, "refused a DNS message that is not a plain query");
	return false;
}

static bool is_listed(struct allow_list *allow, const struct dns_message *query)
{
	if (allow_has_name(allow, query->name))
		return true;
	allow_log(allow, "refused to resolve \"%.400s\": it is not on the allow-list", query->name);
	return false;
}

static enum verdict ask_by_udp(struct allow_list *allow, const struct packet *packet, struct vmm_frame *frame)
{
	uint8_t denial[DNS_MAX_DENIAL];
	struct dns_message query;

	if (!parse_query(allow, packet->data, packet->length, &query))
		return VERDICT_REFUSE;
	if (is_listed(allow, &query))
		return VERDICT_PASS;
	packet_answer(packet, frame, denial, dns_deny(&query, denial));
	return VERDICT_DROP;
}

static struct dns_stream *find_stream(struct resolver *resolver, const struct in6_addr *guest, uint16_t port)
{
	for (struct dns_stream *stream = resolver->streams; stream < resolver->streams + RESOLVER_STREAMS; stream++)
		if (stream->used && stream->guest_port == port && address_equal(&stream->guest, guest)) {
			stream->used = ++resolver->uses;
			return stream;
		}
	return NULL;
}

static struct dns_stream *oldest_stream(struct resolver *resolver)
{
	struct dns_stream *oldest = resolver->streams;

	for (size_t i = 1; i < RESOLVER_STREAMS; i++)
		if (resolver->streams[i].used < oldest->used)
			oldest = &resolver->streams[i];
	return oldest;
}

/* stream is the one that has this port, or NULL. Returns NULL on failure. */
static struct dns_stream *take_syn(struct resolver *resolver, struct dns_stream *stream, const struct packet *packet)
{
	uint32_t shift;

	if (packet->length)
		return NULL;
	if (stream && stream->start == packet->sequence + 1)
		return stream;
	if (getrandom(&shift, sizeof(shift), GRND_NONBLOCK) < 0)
		return NULL;
	stream = stream ? stream : oldest_stream(resolver);
	stream->used = ++resolver->uses;
	stream->guest = packet->source;
	stream->guest_port = packet->source_port;
	stream->is_open = false;
	stream->start = packet->sequence + 1;
	stream->shift = shift;
	stream->sent = stream->checked = stream->received = 0;
	return stream;
}

/* The length of the message that starts there, with its prefix; or more than is there, if that is not known yet. */
static size_t framed_length(const uint8_t *bytes, size_t there)
{
	return PREFIX_BYTES + (there < PREFIX_BYTES ? 0 : (size_t)(bytes[0] << 8 | bytes[1]));
}

static bool check_whole_queries(struct allow_list *allow, struct dns_stream *stream)
{
	for (;;) {
		const uint8_t *bytes = stream->queries + stream->checked;
		size_t there = stream->sent - stream->checked, length = framed_length(bytes, there);
		struct dns_message query;

		if (length > there)
			return true;
		if (!parse_query(allow, bytes + PREFIX_BYTES, length - PREFIX_BYTES, &query) ||
		    !is_listed(allow, &query))
			return false;
		stream->checked += length;
	}
}

static enum verdict take_queries(struct allow_list *allow, struct dns_stream *stream, const struct packet *packet)
{
	size_t offset = packet->sequence - stream->start, known;

	if (!stream->is_open || offset > stream->sent)
		return VERDICT_DROP;
	known = min_u64(stream->sent - offset, packet->length);
	if (offset + packet->length > sizeof(stream->queries) ||
	    memcmp(stream->queries + offset, packet->data, known) != 0)
		return VERDICT_REFUSE;
	memcpy(stream->queries + offset, packet->data, packet->length);
	stream->sent += packet->length - known;
	return check_whole_queries(allow, stream) ? VERDICT_PASS : VERDICT_REFUSE;
}

static enum verdict ask_by_tcp(struct resolver *resolver, struct packet packet, struct vmm_frame *frame)
{
	struct dns_stream *stream = find_stream(resolver, &packet.source, packet.source_port);
	enum verdict verdict = VERDICT_PASS;

	if (packet.flags & TH_SYN)
		stream = take_syn(resolver, stream, &packet);
	if (!stream)
		return VERDICT_REFUSE;
	if (resolver->allow->is_on && packet.length)
		verdict = take_queries(resolver->allow, stream, &packet);
	if (verdict == VERDICT_REFUSE || (packet.flags & TH_RST))
		stream->used = 0;
	if (verdict != VERDICT_PASS)
		return verdict;
	packet.destination = *far_end(resolver, &packet);
	packet.sequence += stream->shift;
	packet_store(&packet, frame);
	return VERDICT_PASS;
}

enum verdict resolver_ask(struct resolver *resolver, const struct packet *packet, struct vmm_frame *frame)
{
	if (IN6_IS_ADDR_UNSPECIFIED(&server_for(resolver, packet)->outside))
		return VERDICT_REFUSE;
	if (packet->protocol == IPPROTO_TCP)
		return ask_by_tcp(resolver, *packet, frame);
	return resolver->allow->is_on ? ask_by_udp(resolver->allow, packet, frame) : VERDICT_PASS;
}

/* Returns false for a segment that comes after a gap. passt sends it again. */
static bool take_answers(struct allow_list *allow, struct dns_stream *stream, const struct packet *packet)
{
	size_t at = stream->next_answer - packet->sequence;

	if (!stream->is_open || at > INT32_MAX)
		return false;
	while (at < packet->length) {
		size_t missing = framed_length(stream->answer, stream->received) - stream->received;
		size_t count = min_u64(missing, packet->length - at);

		memcpy(stream->answer + stream->received, packet->data + at, count);
		at += count;
		stream->next_answer += (uint32_t)count;
		stream->received += count;
		if (stream->received < framed_length(stream->answer, stream->received))
			continue;
		allow_learn(allow, stream->answer + PREFIX_BYTES, stream->received - PREFIX_BYTES);
		stream->received = 0;
	}
	return true;
}

static bool deliver_by_tcp(struct resolver *resolver, struct packet packet, struct vmm_frame *frame)
{
	struct dns_stream *stream = find_stream(resolver, &packet.destination, packet.destination_port);

	if (!stream)
		return true;
	packet.acknowledged -= stream->shift;
	/* It is of another connection: the guest has used the port again, to reach the resolver's own address. */
	if ((packet.flags & TH_SYN) && packet.acknowledged != stream->start) {
		stream->used = 0;
		return true;
	}
	if ((packet.flags & TH_SYN) && !stream->is_open) {
		stream->is_open = true;
		stream->next_answer = packet.sequence + 1;
	}
	if (resolver->allow->is_on && packet.length && !take_answers(resolver->allow, stream, &packet))
		return false;
	packet.source = server_for(resolver, &packet)->inside;
	packet_store(&packet, frame);
	return true;
}

bool resolver_deliver(struct resolver *resolver, const struct packet *packet, struct vmm_frame *frame)
{
	if (packet->source_port != DNS_PORT)
		return true;
	if (packet->protocol == IPPROTO_TCP && address_equal(&packet->source, far_end(resolver, packet)))
		return deliver_by_tcp(resolver, *packet, frame);
	if (packet->protocol == IPPROTO_UDP && address_equal(&packet->source, &server_for(resolver, packet)->inside))
		allow_learn(resolver->allow, packet->data, packet->length);
	return true;
}
