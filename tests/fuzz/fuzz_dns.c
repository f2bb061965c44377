/*
 * The filter of user networking under an allow-list, with DNS by UDP and TCP in both directions. The target plays passt
 * and the resolver too: it takes the bytes of a connection as passt would, and checks each query that they complete.
 */
#include <arpa/inet.h>
#include <ctype.h>
#include <net/ethernet.h>
#include <netinet/tcp.h>

#include "base/sparse.h"
#include "sandbox/net/filter.h"
#include "tests/fuzz/support/input.h"

#define MAX_DATA 1024
#define GUEST_PORT 40000

struct world {
	struct net_settings settings;
	struct host_network host;
	struct agent_network guest;
	struct filter filter;

	uint32_t guest_next, passt_next;
	bool is_connected;
	uint32_t start; /* of what the resolver has read, in passt's numbers */
	size_t length, checked;
	uint8_t stream[RESOLVER_QUERY_BYTES + MAX_DATA];
};

static void check_line(UNUSED void *context, const struct vmm_log_entry *entry)
{
	for (const char *letter = entry->message; *letter; letter++)
		FUZZ_CHECK(*letter >= ' ' && *letter <= '~');
}

/* The listed names are a.b and *.c. */
static void check_query(const uint8_t *bytes, size_t length)
{
	size_t at = 12, last = 0;

	FUZZ_CHECK(length > at && bytes[2] < 8 && !bytes[4] && bytes[5] == 1);
	for (; bytes[at]; at += 1 + (size_t)bytes[at]) {
		FUZZ_CHECK(bytes[at] < 64 && at + 1 + bytes[at] < length);
		last = at;
	}
	FUZZ_CHECK(last > 12 && bytes[last] == 1);
	FUZZ_CHECK(tolower(bytes[last + 1]) == 'c' || (last == 14 && !strncasecmp((char *)bytes + 12, "\1a\1b", 4)));
}

static void read_as_resolver(struct world *world, const struct packet *packet)
{
	size_t offset = packet->sequence - world->start;

	if (packet->flags & TH_RST) {
		world->is_connected = false;
	} else if ((packet->flags & TH_SYN) && !world->is_connected) {
		world->is_connected = true;
		world->start = packet->sequence + 1;
		world->length = world->checked = 0;
	} else if (world->is_connected && offset <= world->length && offset + packet->length > world->length) {
		FUZZ_CHECK(offset + packet->length <= sizeof(world->stream));
		memcpy(world->stream + world->length, packet->data + world->length - offset,
		       offset + packet->length - world->length);
		world->length = offset + packet->length;
	}
	while (world->checked + 2 <= world->length) {
		const uint8_t *prefix = world->stream + world->checked;
		size_t length = (size_t)prefix[0] << 8 | prefix[1];

		if (world->checked + 2 + length > world->length)
			break;
		check_query(prefix + 2, length);
		world->checked += 2 + length;
	}
}

/* A message that is as a rule sound up to the end of its question, and whatever the input says after that. */
static size_t make_message(struct input *input, bool is_answer, uint8_t *bytes)
{
	static const char questions[][12] = { "\1a\1b\0\0\1\0\1", "\1x\1c\0\0\1\0\1", "\1x\1y\0\0\1\0\1" };
	size_t length = 0, more;

	if (!input_one_in(input, 4)) {
		memcpy(bytes, (uint8_t[12]){ [2] = is_answer ? 0x81 : 1, [5] = 1, [7] = is_answer ? 3 : 0, [11] = 1 },
		       12);
		memcpy(bytes + 12, questions[input_below(input, ARRAY_SIZE(questions))], 9);
		length = 12 + 9;
	}
	more = min_u64(input_below(input, 512), input->length);
	input_fill(input, bytes + length, more);
	return length + more;
}

static void make_segment(struct input *input, struct packet *packet, uint8_t *data, uint32_t *next)
{
	size_t cut = input_one_in(input, 4) ? input_below(input, (uint32_t)packet->length + 2) : 0;

	data[0] = (uint8_t)(packet->length >> 8);
	data[1] = (uint8_t)packet->length;
	packet->protocol = IPPROTO_TCP;
	packet->flags = input_one_in(input, 8) ? (uint8_t)input_number(input, 1) : TH_ACK;
	packet->data = data;
	packet->length += 2 - cut;
	if (input_one_in(input, 4)) {
		packet->flags = TH_SYN;
		packet->length = 0;
	}
	packet->sequence = *next - (input_one_in(input, 4) ? (uint32_t)input_edge(input) : 0);
	*next = packet->sequence + (uint32_t)packet->length + !!(packet->flags & TH_SYN);
}

static struct packet make_packet(struct world *world, struct input *input, bool from_guest, uint8_t *data)
{
	bool is_ipv6 = input_one_in(input, 8);
	struct in6_addr guest = is_ipv6 ? world->guest.address6 : address_from_ipv4(&world->guest.address);
	struct in6_addr server = world->filter.resolver.servers[is_ipv6].inside;
	struct packet packet = { .source = from_guest ? guest : server,
				 .destination = from_guest ? server : guest,
				 .protocol = IPPROTO_UDP,
				 .source_port = from_guest ? GUEST_PORT : DNS_PORT,
				 .destination_port = from_guest ? DNS_PORT : GUEST_PORT,
				 .acknowledged = world->start,
				 .data = data + 2,
				 .length = make_message(input, !from_guest, data + 2) };

	if (!is_ipv6 && input_one_in(input, 2))
		make_segment(input, &packet, data, from_guest ? &world->guest_next : &world->passt_next);
	return packet;
}

static void check_passed(struct world *world, const struct vmm_frame *frame)
{
	struct packet packet;
	struct in6_addr own = address_from_ipv4(&world->guest.address);

	if (!packet_parse(frame, &packet) || packet_is(&packet, IPPROTO_ICMPV6))
		return;
	if (!resolver_is_asked(&world->filter.resolver, &packet))
		FUZZ_CHECK(address_scope(&packet.destination) != ADDRESS_PRIVATE &&
			   !address_is_loopback(&packet.destination));
	else if (packet.protocol == IPPROTO_UDP)
		check_query(packet.data, packet.length);
	else if (packet.source_port == GUEST_PORT && address_equal(&packet.source, &own))
		read_as_resolver(world, &packet);
}

/* The frame and its reply have allocations of their own, so that ASan sees an overrun. */
static void judge(struct world *world, const uint8_t *bytes, size_t length, bool from_guest)
{
	AUTO_FREE uint8_t *copy = malloc(length + !length);
	AUTO_FREE uint8_t *reply = malloc(VMM_MAX_REPLY);
	struct vmm_frame frame = { copy, length, from_guest ? reply : NULL, 0, from_guest };
	struct packet packet;

	FUZZ_CHECK(copy && reply);
	memcpy(copy, bytes, length);
	if (filter_inspect(&world->filter, &frame) && from_guest)
		check_passed(world, &frame);
	frame = (struct vmm_frame){ .bytes = reply, .length = frame.reply_length };
	FUZZ_CHECK(!frame.length || (packet_parse(&frame, &packet) && packet.is_plain));
}

static void step(struct world *world, struct input *input)
{
	uint8_t data[MAX_DATA], bytes[PACKET_MAX_HEADERS + MAX_DATA] = { 0 };
	bool from_guest = !input_one_in(input, 2);
	struct packet packet = make_packet(world, input, from_guest, data);
	size_t length = packet_build(&packet, bytes);

	/* What comes from passt is sound up to its data. */
	for (int i = 0; from_guest && i < 4 && input_one_in(input, 8); i++)
		bytes[input_below(input, PACKET_MAX_HEADERS)] = (uint8_t)input_number(input, 1);
	if (input_one_in(input, 32))
		length = input_below(input, (uint32_t)length);
	judge(world, bytes, length, from_guest);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct vmm_sandbox_options options = { .net = VMM_SANDBOX_NET_USER,
					       .allow = (const char *const[]){ "a.b", "*.c:443", NULL },
					       .log = check_line };
	struct world *world = sparse_map(sizeof(*world));
	struct input input = { data, size };

	FUZZ_CHECK(world && !net_settings_parse(&world->settings, &options, NULL));
	inet_pton(AF_INET, "192.0.0.1", &world->guest.gateway);
	inet_pton(AF_INET, "192.0.0.2", &world->guest.address);
	inet_pton(AF_INET, "192.0.0.3", &world->guest.dns);
	inet_pton(AF_INET6, "fd76:6d6d::2", &world->guest.address6);
	inet_pton(AF_INET6, "fd76:6d6d::3", &world->guest.dns6);
	address_parse("127.0.0.53", &world->host.resolvers[0]);
	address_parse("::1", &world->host.resolvers[1]);
	filter_init(&world->filter, &world->settings, &world->host, &world->guest);
	while (input.length)
		step(world, &input);
	sparse_unmap(world, sizeof(*world));
	return 0;
}
