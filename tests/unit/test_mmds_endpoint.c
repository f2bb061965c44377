/* The metadata service's ARP and TCP, through the network device. The test plays both the guest and the HTTP server. */
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/fd.h"
#include "support/net_rig.h"

#define GUEST_MAC "\x06\0\0\0\0\x02"
#define GUEST_IP "\xc0\x00\x02\x02"
#define OWN_MAC "\x06\x01\x23\x45\x67\x01"
#define OWN_IP "\xa9\xfe\x4d\x4d"
#define FIRST 0xfffffffa /* the guest's first byte; its numbers soon wrap round */
#define MSS 1000

static const char arp_request[] =
	"\xff\xff\xff\xff\xff\xff" GUEST_MAC "\x08\x06\0\1\x08\0\6\4\0\1" GUEST_MAC GUEST_IP "\0\0\0\0\0\0" OWN_IP;

struct wire {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct tcphdr tcp;
	uint8_t data[ETH_DATA_LEN];
} __attribute__((packed));

#define HEADERS offsetof(struct wire, data)

static struct rig *rig;
static uint8_t frame[NET_MAX_FRAME];
static int server;
static uint16_t guest_port, own_port, window;
static uint32_t base; /* the number of the service's first byte */

/* The code under test has a clock that stands still, far ahead of the real one, so that no timer expires by itself. */
static struct timespec now = { .tv_sec = INT32_MAX };

int __wrap_clock_gettime(clockid_t clock, struct timespec *time);

int __wrap_clock_gettime(UNUSED clockid_t clock, struct timespec *time)
{
	*time = now;
	return 0;
}

static int start(UNUSED void **state)
{
	rig = rig_create((struct vmm_net){ 0 }, true);
	driver_activate(rig->driver, UINT64_MAX);
	rig_add_buffers(rig, 64, 1536);
	server = -1;
	guest_port = 40000;
	own_port = 80;
	window = 60000;
	return 0;
}

static int finish(UNUSED void **state)
{
	assert_int_equal(read(rig->peer, frame, sizeof(frame)), -1); /* nothing reached the tap */
	fd_close(&server);
	rig_destroy(rig);
	return 0;
}

static uint64_t counter(const char *name)
{
	const struct counters *table = mmds_counters(rig->net->mmds.mmds);
	size_t index = 0;

	while (strcmp(table->names[index], name) != 0)
		index++;
	return ((const counter_t *)table->values)[index];
}

/* Offsets count from each side's first byte. */
static struct wire build(uint8_t flags, uint32_t offset, uint32_t acknowledged, const char *data)
{
	size_t length = flags & TH_SYN ? 8 : strlen(data);
	struct wire wire = {
		.ethernet.h_proto = htons(ETH_P_IP),
		.ip = { .version = 4,
			.ihl = 5,
			.protocol = IPPROTO_TCP,
			.saddr = htonl(0xc0000202),
			.daddr = htonl(RIG_MMDS_ADDRESS),
			.tot_len = htons((uint16_t)(HEADERS - ETH_HLEN + length)) },
		.tcp = { .th_sport = htons(guest_port),
			 .th_dport = htons(own_port),
			 .th_seq = htonl(FIRST + offset),
			 .th_ack = htonl(base + acknowledged),
			 .th_off = flags & TH_SYN ? 7 : 5,
			 .th_flags = flags,
			 .th_win = htons(window) },
	};

	memcpy(wire.ethernet.h_dest, OWN_MAC, ETH_ALEN);
	memcpy(wire.ethernet.h_source, GUEST_MAC, ETH_ALEN);
	/* A SYN's options: padding, a window scale, and the segment size. */
	memcpy(wire.data, flags & TH_SYN ? "\1\3\3\7\2\4\x03\xe8" : data, length);
	return wire;
}

/* With Ethernet's padding, which is not data. */
static void send_wire(struct wire wire)
{
	assert_true(rig_transmit(rig, &wire, max_u64(ETH_HLEN + ntohs(wire.ip.tot_len), ETH_ZLEN)));
}

static void guest_sends(uint8_t flags, uint32_t offset, uint32_t acknowledged, const char *data)
{
	send_wire(build(flags, offset, acknowledged, data));
}

static void guest_sends_syn(void)
{
	guest_sends(TH_SYN, UINT32_MAX, 0, "");
}

static size_t sum_modulo(const uint8_t *bytes, size_t length, size_t sum)
{
	for (size_t i = 0; i < length; i += 2)
		sum += bytes[i] * 256U + (i + 1 < length ? bytes[i + 1] : 0);
	return sum % 0xffff;
}

static struct wire take(uint8_t flags, size_t length)
{
	struct wire wire;

	assert_int_equal(rig_receive(rig, frame), HEADERS + length);
	memcpy(&wire, frame, sizeof(wire));
	assert_memory_equal(frame, GUEST_MAC OWN_MAC "\x08\0", ETH_HLEN);
	assert_memory_equal(frame + ETH_HLEN + 12, OWN_IP GUEST_IP, 8);
	assert_int_equal(sum_modulo(frame + ETH_HLEN, 20, 0), 0);
	assert_int_equal(sum_modulo(frame + ETH_HLEN + 12, 8 + 20 + length, IPPROTO_TCP + 20 + length), 0);
	assert_int_equal(wire.ip.ttl, 1);
	assert_int_equal(wire.tcp.th_flags & ~TH_PUSH, flags);
	return wire;
}

static struct wire guest_gets(uint8_t flags, uint32_t offset, uint32_t acknowledged, size_t length)
{
	struct wire wire = take(flags, length);

	assert_int_equal(ntohl(wire.tcp.th_seq) - base, offset);
	assert_int_equal(ntohl(wire.tcp.th_ack) - FIRST, acknowledged);
	return wire;
}

static void guest_gets_syn(void)
{
	struct wire wire = take(TH_SYN | TH_ACK, 4);

	assert_int_equal(ntohl(wire.tcp.th_ack), FIRST);
	base = ntohl(wire.tcp.th_seq) + 1;
}

static void guest_gets_nothing(void)
{
	assert_int_equal(rig_receive(rig, frame), 0);
}

static void server_opens(void)
{
	server = mmds_open(rig->net->mmds.mmds, NULL);
	assert_true(server >= 0);
}

static void server_sends(const void *data, size_t length)
{
	assert_int_equal(write(server, data, length), length);
}

/* "" stands for the end of the stream. */
static void server_gets(const char *text)
{
	assert_int_equal(read(server, frame, sizeof(frame)), strlen(text));
	assert_memory_equal(frame, text, strlen(text));
}

static void establish(void)
{
	server_opens();
	guest_sends_syn();
	guest_gets_syn();
	guest_sends(TH_ACK, 0, 0, "");
}

static void arp_is_answered(UNUSED void **state)
{
	assert_true(rig_transmit(rig, arp_request, 42));
	assert_int_equal(rig_receive(rig, frame), 42);
	assert_memory_equal(frame, GUEST_MAC OWN_MAC "\x08\x06\0\1\x08\0\6\4\0\2" OWN_MAC OWN_IP GUEST_MAC GUEST_IP,
			    42);
}

static void answers_are_bounded_while_the_guest_has_no_buffers(UNUSED void **state)
{
	driver_activate(rig->driver, UINT64_MAX);
	for (int i = 0; i < 100; i++)
		assert_true(rig_transmit(rig, arp_request, 42));
	assert_int_equal(counter("tx_errors"), 100 - MMDS_REPLIES - 1);
	rig_add_buffers(rig, 1, 1536);
	assert_int_equal(rig_receive(rig, frame), 42);
}

static void only_other_addresses_reach_the_tap(UNUSED void **state)
{
	struct wire wire = build(TH_ACK, 0, 0, "some data");
	struct wire odd[] = { wire, wire, wire, wire, wire };

	odd[0].ip.protocol = IPPROTO_UDP;
	odd[1].ip.frag_off = htons(IP_MF);
	odd[2].ip.ihl = 4;
	odd[3].ip.ihl = 15;
	odd[4].tcp.th_off = 15;
	for (size_t i = 0; i < ARRAY_SIZE(odd); i++)
		send_wire(odd[i]);
	assert_true(rig_transmit(rig, &wire, HEADERS));
	assert_int_equal(counter("rx_accepted_unusual"), 2);
	assert_int_equal(counter("rx_accepted_err"), 4);

	for (size_t tags = 1; tags < 60; tags++) {
		uint32_t tag = htonl((uint32_t)(tags % 2 ? ETH_P_8021Q : ETH_P_8021AD) << 16);

		memcpy(frame + 8 + 4 * tags, &tag, sizeof(tag));
		memcpy(frame + 12 + 4 * tags, (char *)&wire + 12, 100);
		assert_true(rig_transmit(rig, frame, 112 + 4 * tags));
	}
	guest_gets_nothing();
	assert_int_equal(read(rig->peer, frame, sizeof(frame)), -1);

	wire.ip.daddr = htonl(RIG_MMDS_ADDRESS + 1);
	send_wire(wire);
	assert_int_equal(read(rig->peer, frame, sizeof(frame)), NET_HEADER_BYTES + HEADERS + 9);
}

static void a_request_is_answered_and_the_server_closes(UNUSED void **state)
{
	establish();
	guest_sends(TH_ACK, 0, 0, "question");
	server_gets("question");
	guest_gets(TH_ACK, 0, 8, 0);
	server_sends("yes", 3);
	assert_memory_equal(guest_gets(TH_ACK, 0, 8, 3).data, "yes", 3);
	fd_close(&server);
	guest_gets(TH_ACK | TH_FIN, 3, 8, 0);
	guest_sends(TH_ACK, 8, 3, "unwanted");
	guest_gets(TH_ACK, 4, 16, 0);
	rig_expire(rig);
	guest_gets(TH_ACK | TH_FIN, 3, 16, 0);
	guest_sends(TH_ACK | TH_FIN, 16, 4, "");
	guest_gets(TH_ACK, 4, 17, 0);
	assert_int_equal(counter("connections_destroyed"), 1);
	assert_false(rig_expire(rig));
}

static void a_guest_that_closes_first_still_gets_its_answer(UNUSED void **state)
{
	establish();
	guest_sends(TH_ACK | TH_FIN, 0, 0, "q");
	server_gets("q");
	server_gets("");
	guest_gets(TH_ACK, 0, 2, 0);
	server_sends("a", 1);
	guest_gets(TH_ACK, 0, 2, 1);
	fd_close(&server);
	guest_gets(TH_ACK | TH_FIN, 1, 2, 0);
	guest_sends(TH_ACK, 2, 2, "");
	guest_gets_nothing();
	assert_int_equal(counter("connections_destroyed"), 1);
}

static void the_handshake_survives_losses_and_waits_for_a_socket(UNUSED void **state)
{
	guest_sends_syn();
	guest_sends_syn();
	guest_gets_nothing();
	server_opens();
	guest_gets_syn();
	guest_sends_syn();
	guest_gets(TH_SYN | TH_ACK, UINT32_MAX, 0, 4);
	rig_expire(rig);
	guest_gets(TH_SYN | TH_ACK, UINT32_MAX, 0, 4);
	guest_sends(TH_ACK, 0, 0, "data");
	server_gets("data");
	assert_int_equal(counter("connections_created"), 1);
}

static void repeated_early_and_overlapping_data_is_delivered_once(UNUSED void **state)
{
	establish();
	guest_sends(TH_ACK | TH_FIN, 8, 0, "ijkl");
	guest_gets(TH_ACK, 0, 0, 0);
	for (int i = 0; i < 2; i++) {
		guest_sends(TH_ACK, 0, 0, "abcd");
		guest_gets(TH_ACK, 0, 4, 0);
	}
	guest_sends_syn();
	guest_sends(TH_ACK, 2, 0, "cdefgh");
	guest_gets(TH_ACK, 0, 8, 0);
	guest_sends(TH_ACK, 7, 0, ""); /* a keep-alive */
	guest_gets(TH_ACK, 0, 8, 0);
	for (int i = 0; i < 2; i++) {
		guest_sends(TH_ACK | TH_FIN, 8, 0, "ijkl");
		guest_gets(TH_ACK, 0, 13, 0);
	}
	server_gets("abcdefghijkl");
	server_gets("");
}

static void only_what_the_server_takes_is_acknowledged(UNUSED void **state)
{
	char data[MSS + 1] = { 0 };
	uint32_t taken = 0;
	ssize_t length;

	memset(data, 'x', MSS);
	establish();
	for (uint32_t before = 1; taken != before;) {
		before = taken;
		guest_sends(TH_ACK, taken, 0, data);
		taken = ntohl(take(TH_ACK, 0).tcp.th_ack) - FIRST;
	}
	assert_true(taken >= MSS);
	while ((length = read(server, frame, sizeof(frame))) > 0)
		taken -= (uint32_t)length;
	assert_int_equal(taken, 0);
}

static void a_long_answer_survives_losses(UNUSED void **state)
{
	static uint8_t answer[50000];
	uint32_t received = 0;

	for (size_t i = 0; i < sizeof(answer); i++)
		answer[i] = (uint8_t)(i % 251);
	window = 4500;
	establish();
	server_sends(answer, sizeof(answer));
	for (unsigned count = 1; received < sizeof(answer); count++) {
		size_t length = rig_receive(rig, frame);
		struct wire wire;

		memcpy(&wire, frame, sizeof(wire));
		if (!length) {
			assert_true(rig_expire(rig));
			continue;
		}
		length -= HEADERS;
		assert_in_range(length, 1, MSS);
		assert_true((int32_t)(ntohl(wire.tcp.th_seq) + length - base - received) <= window);
		if (count % 7 && ntohl(wire.tcp.th_seq) - base == received) {
			assert_memory_equal(wire.data, answer + received, length);
			received += (uint32_t)length;
		}
		if (count % 3)
			guest_sends(TH_ACK, 0, received, "");
		guest_sends(TH_ACK, 0, count % 2 ? received - 5000 : received + 20000, ""); /* old, or made up */
	}
	assert_true(counter("tx_bytes") > sizeof(answer) * 5 / 4);
}

static void a_closed_window_is_probed_for_as_long_as_the_guest_answers(UNUSED void **state)
{
	window = 0;
	establish();
	server_sends("abc", 3);
	for (int i = 0; i < 50; i++) {
		guest_gets_nothing();
		rig_expire(rig);
		guest_gets(TH_ACK, 0, 0, 1);
		guest_sends(TH_ACK, 0, 0, "");
	}
	window = 100;
	guest_sends(TH_ACK, 0, 1, "");
	assert_memory_equal(guest_gets(TH_ACK, 1, 0, 2).data, "bc", 2);
}

static void a_silent_guest_is_given_up(UNUSED void **state)
{
	establish();
	server_sends("abc", 3);
	for (int i = 0; i < 16; i++) {
		guest_gets(TH_ACK, 0, 0, 3);
		rig_expire(rig);
	}
	guest_gets(TH_RST | TH_ACK, 3, 0, 0);
	server_gets("");
	assert_false(rig_expire(rig));
}

static void resets_go_both_ways(UNUSED void **state)
{
	establish();
	guest_sends(TH_RST, 1000000, 0, "");
	assert_int_equal(counter("connections_destroyed"), 0);
	guest_sends(TH_RST, 0, 0, "");
	server_gets("");
	guest_sends(TH_RST, 0, 0, "");
	guest_gets_nothing();
	guest_sends(TH_ACK, 0, 7, "late");
	assert_int_equal(ntohl(take(TH_RST, 0).tcp.th_seq), base + 7);
	own_port = 81;
	guest_sends_syn();
	assert_int_equal(ntohl(take(TH_RST | TH_ACK, 0).tcp.th_ack), FIRST);
}

static void a_port_that_is_used_anew_replaces_its_connection(UNUSED void **state)
{
	establish();
	guest_sends(TH_SYN, 5000, 0, "");
	server_gets("");
	fd_close(&server);
	server_opens();
	assert_int_equal(ntohl(take(TH_SYN | TH_ACK, 4).tcp.th_ack), FIRST + 5001);
}

static void connections_and_sockets_are_bounded(UNUSED void **state)
{
	int servers[VMM_MMDS_CONNECTIONS];

	for (size_t i = 0; i < ARRAY_SIZE(servers); i++, guest_port++) {
		establish();
		servers[i] = fd_take(&server);
	}
	server_opens();
	guest_sends_syn();
	guest_gets_nothing();
	now.tv_sec += 2;
	guest_sends_syn();
	assert_int_equal(ntohs(take(TH_RST | TH_ACK, 0).tcp.th_dport), 40000);
	guest_gets_syn();
	for (size_t i = 0; i < ARRAY_SIZE(servers); i++) {
		assert_int_equal(read(servers[i], frame, 1), i ? -1 : 0);
		close(servers[i]);
		assert_int_equal(close(mmds_open(rig->net->mmds.mmds, NULL)), 0);
	}
	assert_int_equal(mmds_open(rig->net->mmds.mmds, NULL), -EAGAIN);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, finish)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(arp_is_answered),
		TEST(answers_are_bounded_while_the_guest_has_no_buffers),
		TEST(only_other_addresses_reach_the_tap),
		TEST(a_request_is_answered_and_the_server_closes),
		TEST(a_guest_that_closes_first_still_gets_its_answer),
		TEST(the_handshake_survives_losses_and_waits_for_a_socket),
		TEST(repeated_early_and_overlapping_data_is_delivered_once),
		TEST(only_what_the_server_takes_is_acknowledged),
		TEST(a_long_answer_survives_losses),
		TEST(a_closed_window_is_probed_for_as_long_as_the_guest_answers),
		TEST(a_silent_guest_is_given_up),
		TEST(resets_go_both_ways),
		TEST(a_port_that_is_used_anew_replaces_its_connection),
		TEST(connections_and_sockets_are_bounded),
	};

	(void)signal(SIGPIPE, SIG_IGN);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
