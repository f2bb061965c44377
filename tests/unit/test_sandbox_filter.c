/* Which addresses a guest behind passt reaches, and what it gets back. */
#include "support/filter_rig.h"

static void public_addresses_pass(UNUSED void **state)
{
	EXPECT(true, "203.0.113.8", "198.51.100.63", "198.51.100.128", "126.255.255.255", "128.0.0.0", "172.15.255.255",
	       "172.32.0.0", "100.128.0.0", "223.255.255.255", "2001:db8::8", "64:ff9b::203.0.113.8");
}

static void the_host_and_special_ranges_never_pass(UNUSED void **state)
{
	for (int opted_in = 0; opted_in < 3; opted_in++) {
		rig->settings.allow_private = opted_in;
		if (opted_in == 2)
			ALLOW("0.0.0.0/0", "::/0", "10.0.0.0/8", "203.0.113.7", "fd00::/8");
		EXPECT(false, "127.0.0.1", "127.255.0.53", "0.0.0.0", "0.1.2.3", "169.254.77.77", "224.0.0.251",
		       "240.0.0.1", "255.255.255.255", "192.0.0.1", GUEST, DNS);
		EXPECT(false, "::1", "::", "fe80::1", "fec0::1", "ff02::1", GUEST6, DNS6);
		EXPECT(false, "203.0.113.7", "198.51.100.64", "198.51.100.127", "10.1.1.1", "2001:db8::7");
		EXPECT(false, "::ffff:127.0.0.1", "::ffff:203.0.113.8", "::127.0.0.1", "64:ff9b::127.0.0.1",
		       "64:ff9b::203.0.113.7", "64:ff9b::169.254.77.77", "2002:7f00:1::1", "2001::1");
		assert_int_equal(rig->lines > 0, opted_in == 2);
	}
}

static void private_ranges_need_the_option(UNUSED void **state)
{
	for (int opted_in = 0; opted_in < 2; opted_in++) {
		rig->settings.allow_private = opted_in;
		EXPECT(opted_in, "10.0.0.1", "10.255.255.255", "172.16.0.0", "172.31.255.255", "192.168.1.1",
		       "100.64.0.1", "198.19.0.1", "fc00::1", "fd00::1", "64:ff9b::10.0.0.1");
	}
}

static void too_many_host_addresses_close_the_way(UNUSED void **state)
{
	for (int i = 0; i < 2 * HOST_MAX_RANGES; i++)
		add_host("203.0.113.7", 32);
	EXPECT(true, "203.0.113.8");
	for (uint32_t i = 0; i <= HOST_MAX_RANGES; i++)
		host_add(&rig->host, address_range_of(AF_INET, &(uint32_t){ htonl(0x0a020000 + i) }, 32));
	EXPECT(false, "203.0.113.8");
}

static void neighbours_can_be_found_and_nothing_else_passes(UNUSED void **state)
{
	assert_true(allows("ff02::1:ff00:1", IPPROTO_ICMPV6, ND_NEIGHBOR_SOLICIT << 8, 0, 0));
	assert_false(allows("::1", IPPROTO_ICMPV6, ICMP6_ECHO_REQUEST << 8, 0, 0));
	assert_true(allows("203.0.113.8", TCP, 40000, 443, TH_SYN));
	put16(rig->ip - 2, ETH_P_ARP);
	assert_true(judge(true));
	put16(rig->ip - 2, ETH_P_8021Q);
	assert_false(judge(true));
}

static void broken_headers_are_dropped(UNUSED void **state)
{
	for (const char *const *address = LIST("203.0.113.8", "2001:db8::8"); *address; address++) {
		assert_true(allows(*address, UDP, 40000, 443, 0));
		rig->ip[0] ^= 0x20; /* the other version */
		assert_false(judge(true));
		rig->ip[0] ^= 0x20;
		while (rig->raw.length--)
			assert_false(judge(true));
	}
	assert_true(allows("203.0.113.8", UDP, 40000, 443, 0));
	rig->ip[0] = 0x44;
	assert_false(judge(true));
	rig->ip[0] = 0x4f;
	assert_false(judge(true));
}

/* ---- Replies to what is refused ---- */

static void a_forbidden_segment_is_reset(UNUSED void **state)
{
	const struct bytes data = { 5, "hello" };
	const uint8_t *tcp;

	assert_false(leaves((struct flight){ "10.0.0.1", TCP, TH_SYN, 40000, 443, UINT32_MAX, 0, NULL }));
	assert_memory_equal(rig->reply.at, "\4\4\4\4\4\4\2\2\2\2\2\2\x08\0", ETH_HLEN);
	tcp = check_frame(&rig->reply, "10.0.0.1", GUEST, TCP);
	assert_memory_equal(tcp, "\x01\xbb\x9c\x40\0\0\0\0\0\0\0\0\x50\x14", 14);

	assert_false(leaves((struct flight){ "fd00::1", TCP, TH_ACK, 40000, 443, 7, 0x01020304, &data }));
	tcp = check_frame(&rig->reply, "fd00::1", GUEST6, TCP);
	assert_memory_equal(tcp + 4, "\1\2\3\4\0\0\0\0\x50\x04", 10);

	assert_false(leaves((struct flight){ "10.0.0.1", TCP, TH_FIN, 40000, 443, 7, 0, &data }));
	assert_int_equal(get32(check_frame(&rig->reply, "10.0.0.1", GUEST, TCP) + 8), 7 + 5 + 1);
}

static void a_forbidden_datagram_is_quoted_in_an_error(UNUSED void **state)
{
	const struct bytes large = { 2001, "start" };
	const uint8_t *icmp;

	assert_false(leaves((struct flight){ "10.0.0.1", UDP, 0, 40000, 443, 0, 0, &large }));
	icmp = check_frame(&rig->reply, "192.0.0.1", GUEST, IPPROTO_ICMP);
	assert_memory_equal(icmp, "\3\15", 2);
	assert_int_equal(rig->reply.length, ETH_HLEN + 576);
	assert_memory_equal(icmp + 8, rig->ip, 576 - 28);

	assert_false(leaves((struct flight){ "fd00::1", UDP, 0, 40000, 443, 0, 0, &large }));
	icmp = check_frame(&rig->reply, "fe80::1", GUEST6, IPPROTO_ICMPV6);
	assert_memory_equal(icmp, "\1\1", 2);
	assert_int_equal(rig->reply.length, ETH_HLEN + 1280);
	assert_memory_equal(icmp + 8, rig->ip, 1280 - 48);

	assert_false(allows("10.0.0.1", IPPROTO_ICMP, ICMP_ECHO << 8, 0, 0));
	check_frame(&rig->reply, "192.0.0.1", GUEST, IPPROTO_ICMP);
}

static void errors_fragments_and_multicasts_get_no_reply(UNUSED void **state)
{
	static const struct flight flights[] = {
		{ "10.0.0.1", TCP, TH_RST, 40000, 443, 0, 0, NULL },
		{ "10.0.0.1", IPPROTO_ICMP, 0, ICMP_DEST_UNREACH << 8, 0, 0, 0, NULL },
		{ "fd00::1", IPPROTO_ICMPV6, 0, ICMP6_DST_UNREACH << 8, 0, 0, 0, NULL },
		{ "224.0.0.251", UDP, 0, 5353, 5353, 0, 0, NULL },
		{ "255.255.255.255", UDP, 0, 68, 67, 0, 0, NULL },
		{ "ff02::fb", UDP, 0, 5353, 5353, 0, 0, NULL },
	};

	ALLOW("example.org");
	for (size_t i = 0; i < ARRAY_SIZE(flights); i++)
		assert_true(!leaves(flights[i]) && !rig->reply.length);
	build((struct flight){ "10.0.0.1", UDP, 0, 40000, 443, 0, 0, NULL }, true);
	put16(rig->ip + 6, 1);
	assert_true(!judge(true) && !rig->reply.length);
	assert_int_equal(rig->lines, 0);
}

static void a_reset_from_an_old_passt_gets_its_flag(UNUSED void **state)
{
	assert_true(enters((struct flight){ "203.0.113.8", TCP, TH_RST, 40000, 443, 1, 2, NULL }));
	assert_int_equal(check_frame(&rig->raw, "203.0.113.8", GUEST, TCP)[13], TH_RST | TH_ACK);
}

static uint32_t passed_acknowledgement(uint8_t flags, uint32_t acknowledged)
{
	assert_true(leaves((struct flight){ "203.0.113.8", TCP, flags, 40000, 443, 1, acknowledged, NULL }));
	return get32(rig->payload + 8);
}

static void an_old_passt_hears_of_nothing_read_after_a_fin(UNUSED void **state)
{
	assert_int_equal(passed_acknowledgement(TH_FIN | TH_ACK, 10), 10);
	assert_int_equal(passed_acknowledgement(TH_ACK, 20), 20);
	answer_probe();
	assert_int_equal(passed_acknowledgement(TH_ACK, 5), 5);
	assert_int_equal(passed_acknowledgement(TH_FIN | TH_ACK, 10), 10);
	assert_int_equal(passed_acknowledgement(TH_ACK, 20), 10);
	check_frame(&rig->raw, GUEST, "203.0.113.8", TCP);
	assert_true(enters((struct flight){ "203.0.113.8", TCP, TH_FIN | TH_ACK, 40000, 443, 10, 2, NULL }));
	assert_int_equal(passed_acknowledgement(TH_ACK, 11), 11);

	passed_acknowledgement(TH_FIN | TH_ACK, 11);
	passed_acknowledgement(TH_SYN, 0);
	assert_int_equal(passed_acknowledgement(TH_ACK, 500), 500);
}

/* ---- Published ports, and what comes in ---- */

static void a_published_port_can_answer_but_not_call(UNUSED void **state)
{
	ALLOW("example.org");
	assert_true(allows("192.0.0.1", TCP, PUBLISHED, 40000, TH_SYN | TH_ACK));
	assert_true(allows("10.0.0.1", TCP, PUBLISHED, 40000, TH_ACK));
	assert_true(allows("192.0.0.1", TCP, PUBLISHED, 40000, TH_RST));
	assert_false(allows("127.0.0.1", TCP, PUBLISHED, 22, TH_SYN));
	assert_false(allows("127.0.0.1", TCP, PUBLISHED, 22, TH_SYN | TH_RST));
	assert_false(allows("127.0.0.53", TCP, PUBLISHED, 53, TH_ACK));
	assert_false(allows("127.0.0.1", UDP, PUBLISHED, 22, 0));
	assert_false(allows("192.0.0.1", TCP, PUBLISHED + 1, 40000, TH_ACK));
	assert_false(allows("192.0.0.1", TCP, PUBLISHED_UDP, 40000, TH_ACK));
}

static void a_published_udp_port_answers_only_its_callers(UNUSED void **state)
{
	assert_false(allows("192.0.0.1", UDP, PUBLISHED_UDP, 40000, 0));
	assert_false(admits("192.0.0.1", UDP, 40000, PUBLISHED));
	assert_false(admits("fe80::1", UDP, 40000, PUBLISHED_UDP));
	assert_true(admits("192.0.0.1", UDP, 40000, PUBLISHED_UDP));
	assert_false(allows("192.0.0.1", UDP, PUBLISHED_UDP, 40001, 0));
	assert_false(allows("192.0.0.1", UDP, PUBLISHED_UDP + 1, 40000, 0));
	assert_true(allows("192.0.0.1", UDP, PUBLISHED_UDP, 40000, 0));
	assert_int_equal(get32(rig->ip + 16), 0xc0000001);
	answer_probe();
	assert_true(allows("192.0.0.1", UDP, PUBLISHED_UDP, 40000, 0));
	check_frame(&rig->raw, GUEST, "127.0.0.1", UDP);

	for (size_t i = 0; i < FLOWS_BUCKETS; i++)
		rig->filter.callers.buckets[i][0].added -= 181;
	assert_false(allows("192.0.0.1", UDP, PUBLISHED_UDP, 40000, 0));
}

static void only_replies_to_the_guests_datagrams_come_in(UNUSED void **state)
{
	static const char *const peers[][2] = { { "203.0.113.8", "192.0.0.1" }, { "2001:db8::8", "fe80::1" } };

	for (size_t i = 0; i < ARRAY_SIZE(peers); i++) {
		assert_false(admits(peers[i][0], UDP, 123, 8125));
		assert_true(allows(peers[i][0], UDP, 8125, 123, 0));
		assert_true(admits(peers[i][0], UDP, 123, 8125));
		assert_false(admits(peers[i][0], UDP, 124, 8125));
		assert_false(admits(peers[i][0], UDP, 123, 8126));
		/* passt gives the host's loopback the gateway's address. Trying to send there opens nothing. */
		assert_false(allows(peers[i][1], UDP, 8125, 123, 0));
		assert_false(admits(peers[i][1], UDP, 123, 8125));
		assert_true(admits(peers[i][1], TCP, 123, PUBLISHED));
	}
}

static void a_flow_in_use_outlasts_many_others(UNUSED void **state)
{
	assert_true(allows("203.0.113.8", UDP, 500, 443, 0));
	for (uint16_t port = 1024; port < 20000; port++) {
		assert_true(allows(DNS, UDP, port, 53, 0));
		assert_true(admits(DNS, UDP, 53, port));
		assert_true(port % 500 || admits("203.0.113.8", UDP, 443, 500));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(public_addresses_pass),
		TEST(the_host_and_special_ranges_never_pass),
		TEST(private_ranges_need_the_option),
		TEST(too_many_host_addresses_close_the_way),
		TEST(neighbours_can_be_found_and_nothing_else_passes),
		TEST(broken_headers_are_dropped),
		TEST(a_forbidden_segment_is_reset),
		TEST(a_forbidden_datagram_is_quoted_in_an_error),
		TEST(errors_fragments_and_multicasts_get_no_reply),
		TEST(a_reset_from_an_old_passt_gets_its_flag),
		TEST(an_old_passt_hears_of_nothing_read_after_a_fin),
		TEST(a_published_port_can_answer_but_not_call),
		TEST(a_published_udp_port_answers_only_its_callers),
		TEST(only_replies_to_the_guests_datagrams_come_in),
		TEST(a_flow_in_use_outlasts_many_others),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
