/* The frames here are only ever judged, never sent. */
#include <arpa/inet.h>
#include <net/ethernet.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "sandbox/filter.h"

#include <cmocka.h>

#define PUBLISHED 80
#define PAYLOAD_BYTES 20

struct raw {
	size_t length;
	uint8_t *ip, *payload;
	uint8_t bytes[128];
};

static struct net_settings options;
static struct agent_network guest;
static struct filter filter;
static struct raw raw;

static void put16(uint8_t *at, uint16_t value)
{
	at[0] = (uint8_t)(value >> 8);
	at[1] = (uint8_t)value;
}

static void add_host(const char *text, uint8_t bits)
{
	int family = strchr(text, ':') ? AF_INET6 : AF_INET;
	struct in6_addr address;

	assert_int_equal(inet_pton(family, text, &address), 1);
	filter_add_host(&filter, family, &address, bits);
}

static int set_up(UNUSED void **state)
{
	options = (struct net_settings){ .port_count = 1, .ports = { { .host = 8080, .guest = PUBLISHED } } };
	inet_pton(AF_INET, "192.0.0.3", &guest.dns);
	inet_pton(AF_INET6, "fd76:6d6d::2", &guest.address6);
	inet_pton(AF_INET6, "fd76:6d6d::3", &guest.dns6);
	filter.settings = &options;
	filter.guest = &guest;
	filter.host_count = 0;
	memset(filter.flows, 0, sizeof(filter.flows));
	add_host("203.0.113.7", 32);
	add_host("198.51.100.64", 26);
	add_host("10.1.1.1", 32);
	add_host("2001:db8::7", 128);
	return 0;
}

static void build(const char *destination, uint8_t protocol, uint16_t from, uint16_t to, uint8_t tcp_flags)
{
	bool is_ipv6 = strchr(destination, ':');
	size_t header = is_ipv6 ? 40 : 20;

	raw = (struct raw){
		ETH_HLEN + header + PAYLOAD_BYTES, raw.bytes + ETH_HLEN, raw.bytes + ETH_HLEN + header, { 0 }
	};
	put16(raw.bytes + 12, is_ipv6 ? ETH_P_IPV6 : ETH_P_IP);
	raw.ip[0] = is_ipv6 ? 0x60 : 0x45;
	put16(raw.ip + (is_ipv6 ? 4 : 2), is_ipv6 ? PAYLOAD_BYTES : 20 + PAYLOAD_BYTES);
	raw.ip[is_ipv6 ? 6 : 9] = protocol;
	assert_int_equal(inet_pton(is_ipv6 ? AF_INET6 : AF_INET, destination, raw.ip + (is_ipv6 ? 24 : 16)), 1);
	put16(raw.payload, from);
	put16(raw.payload + 2, to);
	raw.payload[13] = tcp_flags;
}

/* From an allocation of the exact size, for the sanitizer's sake. */
static bool passes(void)
{
	AUTO_FREE uint8_t *copy = malloc(raw.length + !raw.length);

	assert_non_null(copy);
	return filter_allows(&filter, memcpy(copy, raw.bytes, raw.length), raw.length);
}

static bool allows(const char *destination, uint8_t protocol, uint16_t from, uint16_t to, uint8_t tcp_flags)
{
	build(destination, protocol, from, to, tcp_flags);
	return passes();
}

static void expect(bool verdict, const char *const *addresses)
{
	static const uint8_t protocols[] = { IPPROTO_TCP, IPPROTO_UDP, IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_HOPOPTS };

	for (; *addresses; addresses++)
		for (size_t i = 0; i < ARRAY_SIZE(protocols); i++)
			if (allows(*addresses, protocols[i], 40000, 443, TH_SYN) != verdict)
				fail_msg("%s is %s for protocol %d", *addresses, verdict ? "dropped" : "passed",
					 protocols[i]);
}

#define EXPECT(verdict, ...) expect(verdict, (const char *const[]){ __VA_ARGS__, NULL })

static void public_addresses_pass(UNUSED void **state)
{
	EXPECT(true, "203.0.113.8", "198.51.100.63", "198.51.100.128", "126.255.255.255", "128.0.0.0", "172.15.255.255",
	       "172.32.0.0", "100.128.0.0", "223.255.255.255", "2001:db8::8", "64:ff9b::203.0.113.8");
}

static void the_host_and_special_ranges_never_pass(UNUSED void **state)
{
	for (int opted_in = 0; opted_in < 2; opted_in++) {
		options.allow_private = opted_in;
		EXPECT(false, "127.0.0.1", "127.255.0.53", "0.0.0.0", "0.1.2.3", "169.254.77.77", "224.0.0.251",
		       "240.0.0.1", "255.255.255.255", "192.0.0.1", "192.0.0.2", "192.0.0.3");
		EXPECT(false, "::1", "::", "fe80::1", "fec0::1", "ff02::1", "fd76:6d6d::2", "fd76:6d6d::3");
		EXPECT(false, "203.0.113.7", "198.51.100.64", "198.51.100.127", "10.1.1.1", "2001:db8::7");
		EXPECT(false, "::ffff:127.0.0.1", "::ffff:203.0.113.8", "::127.0.0.1", "64:ff9b::127.0.0.1",
		       "64:ff9b::203.0.113.7", "64:ff9b::169.254.77.77", "2002:7f00:1::1", "2001::1");
	}
}

static void private_ranges_need_the_option(UNUSED void **state)
{
	for (int opted_in = 0; opted_in < 2; opted_in++) {
		options.allow_private = opted_in;
		EXPECT(opted_in, "10.0.0.1", "10.255.255.255", "172.16.0.0", "172.31.255.255", "192.168.1.1",
		       "100.64.0.1", "198.19.0.1", "fc00::1", "fd00::1", "64:ff9b::10.0.0.1");
	}
}

static void only_plain_queries_reach_the_forwarder(UNUSED void **state)
{
	assert_true(allows("192.0.0.3", IPPROTO_UDP, 40000, 53, 0));
	assert_true(allows("fd76:6d6d::3", IPPROTO_UDP, 40000, 53, 0));
	assert_false(allows("192.0.0.3", IPPROTO_UDP, 53, 54, 0));
	assert_false(allows("192.0.0.3", IPPROTO_TCP, 40000, 53, TH_SYN));
	assert_false(allows("127.0.0.53", IPPROTO_UDP, 40000, 53, 0));
	assert_false(allows("192.0.0.1", IPPROTO_UDP, 40000, 53, 0));
	assert_false(allows("fd76:6d6d::3", IPPROTO_DSTOPTS, 40000, 53, 0));

	build("192.0.0.3", IPPROTO_UDP, 40000, 53, 0);
	raw.ip[0] = 0x46; /* what looked like the ports is now an option */
	assert_false(passes());
	build("192.0.0.3", IPPROTO_UDP, 40000, 53, 0);
	put16(raw.ip + 6, IP_MF);
	assert_false(passes());
	put16(raw.ip + 6, 1);
	assert_false(passes());

	guest.dns6 = in6addr_any;
	assert_false(allows("::", IPPROTO_UDP, 40000, 53, 0));
}

static void a_published_port_can_answer_but_not_call(UNUSED void **state)
{
	assert_true(allows("192.0.0.1", IPPROTO_TCP, PUBLISHED, 40000, TH_SYN | TH_ACK));
	assert_true(allows("10.0.0.1", IPPROTO_TCP, PUBLISHED, 40000, TH_ACK));
	assert_true(allows("192.0.0.1", IPPROTO_TCP, PUBLISHED, 40000, TH_RST));
	assert_false(allows("127.0.0.1", IPPROTO_TCP, PUBLISHED, 22, TH_SYN));
	assert_false(allows("127.0.0.1", IPPROTO_TCP, PUBLISHED, 22, TH_SYN | TH_RST));
	assert_false(allows("127.0.0.1", IPPROTO_UDP, PUBLISHED, 22, TH_ACK));
	assert_false(allows("192.0.0.1", IPPROTO_TCP, PUBLISHED + 1, 40000, TH_ACK));
}

static bool admits(const char *source, uint8_t protocol, uint16_t from, uint16_t to)
{
	bool is_ipv6 = strchr(source, ':');

	build(is_ipv6 ? "fd76:6d6d::2" : "192.0.0.2", protocol, from, to, 0);
	assert_int_equal(inet_pton(is_ipv6 ? AF_INET6 : AF_INET, source, raw.ip + (is_ipv6 ? 8 : 12)), 1);
	return filter_admits(&filter, raw.bytes, raw.length);
}

static void only_replies_to_the_guests_datagrams_come_in(UNUSED void **state)
{
	static const char *const peers[][2] = { { "203.0.113.8", "192.0.0.1" }, { "2001:db8::8", "fe80::1" } };

	for (size_t i = 0; i < ARRAY_SIZE(peers); i++) {
		assert_false(admits(peers[i][0], IPPROTO_UDP, 123, 8125));
		assert_true(allows(peers[i][0], IPPROTO_UDP, 8125, 123, 0));
		assert_true(admits(peers[i][0], IPPROTO_UDP, 123, 8125));
		assert_false(admits(peers[i][0], IPPROTO_UDP, 124, 8125));
		assert_false(admits(peers[i][0], IPPROTO_UDP, 123, 8126));
		/* passt gives the host's loopback the gateway's address. Trying to send there opens nothing. */
		assert_false(allows(peers[i][1], IPPROTO_UDP, 8125, 123, 0));
		assert_false(admits(peers[i][1], IPPROTO_UDP, 123, 8125));
		assert_true(admits(peers[i][1], IPPROTO_TCP, 123, PUBLISHED));
	}
}

static void a_flow_in_use_outlasts_many_others(UNUSED void **state)
{
	assert_true(allows("203.0.113.8", IPPROTO_UDP, 500, 443, 0));
	for (uint16_t port = 1024; port < 60000; port++) {
		assert_true(allows("192.0.0.3", IPPROTO_UDP, port, 53, 0));
		assert_true(admits("192.0.0.3", IPPROTO_UDP, 53, port));
		assert_true(port % 500 || admits("203.0.113.8", IPPROTO_UDP, 443, 500));
	}
}

static void neighbours_can_be_found_and_nothing_else_passes(UNUSED void **state)
{
	assert_true(allows("ff02::1:ff00:1", IPPROTO_ICMPV6, ND_NEIGHBOR_SOLICIT << 8, 0, 0));
	assert_false(allows("::1", IPPROTO_ICMPV6, ICMP6_ECHO_REQUEST << 8, 0, 0));
	build("203.0.113.8", IPPROTO_TCP, 40000, 443, TH_SYN);
	put16(raw.bytes + 12, ETH_P_ARP);
	assert_true(passes());
	put16(raw.bytes + 12, ETH_P_8021Q);
	assert_false(passes());
}

static void broken_headers_are_dropped(UNUSED void **state)
{
	static const char *const addresses[] = { "203.0.113.8", "2001:db8::8" };

	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
		assert_true(allows(addresses[i], IPPROTO_UDP, 40000, 443, 0));
		raw.ip[0] ^= 0x20; /* the other version */
		assert_false(passes());
		raw.ip[0] ^= 0x20;
		while (raw.length--)
			assert_false(passes());
	}
	build(addresses[0], IPPROTO_UDP, 40000, 443, 0);
	raw.ip[0] = 0x44;
	assert_false(passes());
	raw.ip[0] = 0x4f;
	assert_false(passes());
}

static void too_many_host_addresses_close_the_way(UNUSED void **state)
{
	for (int i = 0; i < 2 * FILTER_HOST_RANGES; i++)
		add_host("203.0.113.7", 32);
	EXPECT(true, "203.0.113.8");
	for (uint32_t i = 0; i <= FILTER_HOST_RANGES; i++)
		filter_add_host(&filter, AF_INET, &(uint32_t){ htonl(0x0a020000 + i) }, 32);
	EXPECT(false, "203.0.113.8");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(public_addresses_pass, set_up),
		cmocka_unit_test_setup(the_host_and_special_ranges_never_pass, set_up),
		cmocka_unit_test_setup(private_ranges_need_the_option, set_up),
		cmocka_unit_test_setup(only_plain_queries_reach_the_forwarder, set_up),
		cmocka_unit_test_setup(a_published_port_can_answer_but_not_call, set_up),
		cmocka_unit_test_setup(only_replies_to_the_guests_datagrams_come_in, set_up),
		cmocka_unit_test_setup(a_flow_in_use_outlasts_many_others, set_up),
		cmocka_unit_test_setup(neighbours_can_be_found_and_nothing_else_passes, set_up),
		cmocka_unit_test_setup(broken_headers_are_dropped, set_up),
		cmocka_unit_test_setup(too_many_host_addresses_close_the_way, set_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
