#include "filter_rig.h"

#include "base/sparse.h"

struct filter_rig *rig;

void put16(uint8_t *at, size_t value)
{
	at[0] = (uint8_t)(value >> 8);
	at[1] = (uint8_t)value;
}

static void put32(uint8_t *at, uint32_t value)
{
	put16(at, value >> 16);
	put16(at + 2, value);
}

uint32_t get32(const uint8_t *at)
{
	return (uint32_t)at[0] << 24 | (uint32_t)at[1] << 16 | (uint32_t)at[2] << 8 | at[3];
}

void append(struct bytes *bytes, const void *more, size_t length)
{
	memcpy(bytes->at + bytes->length, more, length);
	bytes->length += length;
}

void put_address(uint8_t *at, const char *text)
{
	assert_int_equal(inet_pton(strchr(text, ':') ? AF_INET6 : AF_INET, text, at), 1);
}

void add_host(const char *text, uint8_t bits)
{
	uint8_t address[16];

	put_address(address, text);
	host_add(&rig->host, address_range_of(strchr(text, ':') ? AF_INET6 : AF_INET, address, bits));
}

static void keep_line(UNUSED void *context, const struct vmm_log_entry *entry)
{
	rig->lines++;
	snprintf(rig->line, sizeof(rig->line), "%s", entry->message);
}

int set_up(UNUSED void **state)
{
	struct vmm_sandbox_options options = { .net = VMM_SANDBOX_NET_USER,
					       .publish = LIST("8080:80", "5514:514/udp"),
					       .log = keep_line };

	sparse_unmap(rig, sizeof(*rig));
	rig = sparse_map(sizeof(*rig));
	assert_int_equal(net_settings_parse(&rig->settings, &options, NULL), 0);
	inet_pton(AF_INET, "192.0.0.1", &rig->guest.gateway);
	inet_pton(AF_INET, DNS, &rig->guest.dns);
	inet_pton(AF_INET6, "fe80::1", &rig->guest.gateway6);
	inet_pton(AF_INET6, DNS6, &rig->guest.dns6);
	address_parse("127.0.0.53", &rig->host.resolvers[0]);
	address_parse("fd00::53", &rig->host.resolvers[1]);
	filter_init(&rig->filter, &rig->settings, &rig->host, &rig->guest);
	add_host("203.0.113.7", 32);
	add_host("198.51.100.64", 26);
	add_host("10.1.1.1", 32);
	add_host("2001:db8::7", 128);
	return 0;
}

void build(struct flight flight, bool from_guest)
{
	bool is_ipv6 = strchr(flight.peer, ':');
	size_t header = is_ipv6 ? 40 : 20, size = is_ipv6 ? 16 : 4;
	uint8_t *ip = rig->raw.at + ETH_HLEN, *payload = ip + header;
	size_t length;

	rig->raw = (struct bytes){ ETH_HLEN + header + (flight.protocol == UDP ? 8 : 20), "\2\2\2\2\2\2\4\4\4\4\4\4" };
	rig->ip = ip;
	rig->payload = payload;
	if (flight.data)
		append(&rig->raw, flight.data->at, flight.data->length);
	length = rig->raw.length - ETH_HLEN - header;
	put16(ip - 2, is_ipv6 ? ETH_P_IPV6 : ETH_P_IP);
	ip[0] = is_ipv6 ? 0x60 : 0x45;
	put16(ip + (is_ipv6 ? 4 : 2), is_ipv6 ? length : header + length);
	ip[is_ipv6 ? 6 : 9] = flight.protocol;
	put_address(payload - (from_guest ? 2 : 1) * size, is_ipv6 ? GUEST6 : GUEST);
	put_address(payload - (from_guest ? 1 : 2) * size, flight.peer);
	put16(payload + (from_guest ? 0 : 2), flight.guest_port);
	put16(payload + (from_guest ? 2 : 0), flight.peer_port);
	if (flight.protocol == UDP) {
		put16(payload + 4, length);
		return;
	}
	put32(payload + 4, flight.sequence);
	put32(payload + 8, flight.acknowledged);
	payload[12] = 5 << 4;
	payload[13] = flight.flags;
}

bool judge(bool from_guest)
{
	AUTO_FREE uint8_t *copy = malloc(rig->raw.length + !rig->raw.length);
	AUTO_FREE uint8_t *reply = malloc(VMM_MAX_REPLY);
	struct vmm_frame frame = { copy, rig->raw.length, from_guest ? reply : NULL, 0, from_guest };
	bool passes;

	if (!copy || !reply)
		abort();
	memcpy(copy, rig->raw.at, rig->raw.length);
	passes = filter_inspect(&rig->filter, &frame);
	memcpy(rig->raw.at, copy, rig->raw.length);
	rig->reply.length = 0;
	append(&rig->reply, reply, frame.reply_length);
	return passes;
}

bool leaves(struct flight flight)
{
	build(flight, true);
	return judge(true);
}

bool enters(struct flight flight)
{
	build(flight, false);
	return judge(false);
}

bool allows(const char *peer, uint8_t protocol, uint16_t from, uint16_t to, uint8_t flags)
{
	return leaves((struct flight){ peer, protocol, flags, from, to, 0, 0, NULL });
}

bool admits(const char *peer, uint8_t protocol, uint16_t from, uint16_t to)
{
	return enters((struct flight){ peer, protocol, 0, to, from, 0, 0, NULL });
}

static size_t ones_sum(const uint8_t *at, size_t length, size_t sum)
{
	for (size_t i = 0; i < length; i += 2)
		sum += (size_t)at[i] << 8 | (i + 1 < length ? at[i + 1] : 0);
	return sum % UINT16_MAX;
}

const uint8_t *check_frame(const struct bytes *frame, const char *source, const char *destination, int protocol)
{
	bool is_ipv6 = strchr(source, ':');
	size_t header = is_ipv6 ? 40 : 20, size = is_ipv6 ? 16 : 4, length = frame->length - ETH_HLEN - header;
	const uint8_t *ip = frame->at + ETH_HLEN, *payload = ip + header;
	uint8_t addresses[32];

	assert_in_range(frame->length, ETH_HLEN + header + 8, sizeof(frame->at));
	put_address(addresses, source);
	put_address(addresses + size, destination);
	assert_memory_equal(payload - 2 * size, addresses, 2 * size);
	assert_int_equal(ip[is_ipv6 ? 6 : 9], protocol);
	assert_int_equal(get32(ip + (is_ipv6 ? 2 : 0)) & UINT16_MAX, is_ipv6 ? length : header + length);
	assert_true(is_ipv6 || !ones_sum(ip, header, 0));
	assert_int_equal(
		ones_sum(payload, length,
			 protocol == IPPROTO_ICMP ? 0 : ones_sum(addresses, 2 * size, (size_t)protocol + length)),
		0);
	return payload;
}

void expect(bool verdict, const char *const *addresses)
{
	static const uint8_t protocols[] = { TCP, UDP, IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_HOPOPTS };

	for (; *addresses; addresses++)
		for (size_t i = 0; i < ARRAY_SIZE(protocols); i++)
			if (allows(*addresses, protocols[i], 40000, 443, TH_SYN) != verdict)
				fail_msg("%s is %s for protocol %d", *addresses, verdict ? "dropped" : "passed",
					 protocols[i]);
}

void answer_probe(void)
{
	assert_false(enters((struct flight){ "127.0.0.1", TCP, TH_RST, 1, 0, 0, 0, NULL }));
}
