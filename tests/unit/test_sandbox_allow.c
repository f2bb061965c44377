/* The allow-list, and the DNS that feeds it. */
#include "support/filter_rig.h"

/* A | in the name stands for a dot within a label. */
static struct bytes query(const char *name)
{
	struct bytes message = { 12, "\x12\x34\1\0\0\1" };

	for (size_t length; *name; name += length + (name[length] == '.')) {
		length = strcspn(name, ".");
		message.at[message.length++] = (uint8_t)length;
		for (size_t i = 0; i < length; i++)
			message.at[message.length++] = name[i] == '|' ? '.' : (uint8_t)name[i];
	}
	append(&message, "\0\0\1\0\1", 5);
	return message;
}

static void add_record(struct bytes *message, uint8_t type, const void *data, uint8_t length)
{
	append(message, (uint8_t[]){ 0xc0, 12, 0, type, 0, 1, 0, 0, 0, 0, 0, length }, 12);
	append(message, data, length);
	message->at[7]++;
}

/* With an alias before the addresses. */
static struct bytes answer(const char *name, const char *const *addresses)
{
	struct bytes message = query(name);
	uint8_t address[16];

	message.at[2] |= 0x80;
	add_record(&message, 5, "\1x\xc0\x0c", 4);
	for (; *addresses; addresses++) {
		put_address(address, *addresses);
		add_record(&message, strchr(*addresses, ':') ? 28 : 1, address, strchr(*addresses, ':') ? 16 : 4);
	}
	return message;
}

static bool asks_with(struct bytes message)
{
	return leaves((struct flight){ DNS, UDP, 0, 40000, 53, 0, 0, &message });
}

static bool asks(const char *name)
{
	return asks_with(query(name));
}

static void resolve(const char *name, const char *const *addresses)
{
	struct bytes message = answer(name, addresses);

	assert_true(asks(name));
	assert_true(enters((struct flight){ DNS, UDP, 0, 40000, 53, 0, 0, &message }));
}

static bool connects(const char *address, uint16_t port)
{
	return allows(address, TCP, 40000, port, TH_SYN);
}

static void only_plain_queries_reach_the_name_server(UNUSED void **state)
{
	assert_true(allows(DNS6, UDP, 40000, 53, 0));
	assert_false(allows(DNS, UDP, 53, 54, 0));
	assert_false(allows("127.0.0.53", UDP, 40000, 53, 0));
	assert_false(allows("192.0.0.1", UDP, 40000, 53, 0));
	assert_false(allows(DNS6, IPPROTO_DSTOPTS, 40000, 53, 0));

	assert_true(asks("example.org"));
	rig->ip[0] = 0x46; /* what looked like the ports is now an option */
	assert_false(judge(true));
	assert_true(asks("example.org"));
	put16(rig->ip + 6, IP_MF);
	assert_false(judge(true));
	assert_true(asks("example.org"));
	rig->payload[5]--; /* UDP's length */
	assert_false(judge(true));

	rig->filter.resolver.servers[0].outside = in6addr_any;
	assert_false(asks("example.org"));
	check_frame(&rig->reply, "192.0.0.1", GUEST, IPPROTO_ICMP);
}

static void bad_destinations_are_named(UNUSED void **state)
{
	static const char *const cases[][2] = {
		{ "", "1 to 63" },
		{ "a..b", "1 to 63" },
		{ "*", "only at the start" },
		{ "a.*.org", "only at the start" },
		{ "*.", "only at the start" },
		{ "https://example.org", "URL" },
		{ "a.org,b.org", "by itself" },
		{ "b\xc3\xbc"
		  "cher.example",
		  "xn--" },
		{ "example.org\r", "only letters" },
		{ "example.org/path", "not an address" },
		{ "example.org:", "the port" },
		{ "example.org:0", "the port" },
		{ "example.org:65536", "the port" },
		{ "example.org:80-90", "the port" },
		{ "203.0.113", "not an address" },
		{ "203.0.113.256", "not an address" },
		{ "[", "not an address" },
		{ "::ffff:203.0.113.8", "not an address" },
		{ "203.0.113.0/33", "0 to 32" },
		{ "203.0.113.0/", "0 to 32" },
		{ "203.0.113.8/24", "not the first" },
		{ "127.0.0.1:80", "never reaches" },
		{ "169.254.77.77", "never reaches" },
		{ "[::1]:80", "never reaches" },
		{ "fe80::/10", "never reaches" },
	};
	const char *many[ALLOW_MAX_RULES + 2] = { 0 };
	struct vmm_error error;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		if (allow_parse(&rig->settings.allow, LIST(cases[i][0]), &error) != -EINVAL ||
		    !strstr(error.message, cases[i][0]) || !strstr(error.message, cases[i][1]))
			fail_msg("\"%s\" is not refused for \"%s\"", cases[i][0], cases[i][1]);
	for (size_t i = 0; i <= ALLOW_MAX_RULES; i++)
		many[i] = "example.org";
	assert_int_equal(allow_parse(&rig->settings.allow, many, &error), -E2BIG);
}

static void an_empty_list_allows_nothing(UNUSED void **state)
{
	ALLOW(NULL);
	EXPECT(false, "203.0.113.8");
	assert_false(asks("example.org"));
}

static void ranges_open_their_addresses_and_ports(UNUSED void **state)
{
	ALLOW("203.0.113.8", "198.51.100.128/25:443", "2001:db8:1::/48:443", "[2001:db8::8]:80", "2001:db8::9",
	      "[2001:db8:2::/48]:80", "::/0:22", "0.0.0.0/0:25", "10.2.0.0/16", "[fd00::1]");
	EXPECT(true, "203.0.113.8", "64:ff9b::203.0.113.8", "2001:db8::9", "10.2.255.255", "fd00::1");
	EXPECT(false, "203.0.113.9", "2001:db8::a", "10.3.0.0");
	assert_true(connects("198.51.100.255", 443) && connects("2001:db8:1:ffff::", 443) &&
		    connects("2001:db8::8", 80));
	assert_true(connects("2001:db8:2::1", 80) && connects("2001:db8:3::", 22) && connects("203.0.113.9", 25));
	assert_false(connects("198.51.100.255", 80) || connects("2001:db8::8", 443) || connects("203.0.113.9", 22));
	assert_false(connects("10.3.0.0", 25) || connects("fd00::2", 22));
	rig->settings.allow_private = true;
	assert_true(connects("10.3.0.0", 25) && !connects("10.3.0.0", 26));

	assert_true(allows("198.51.100.255", UDP, 40000, 443, 0));
	put16(rig->ip + 6, IP_MF); /* its port is not known for sure */
	assert_false(judge(true));
}

static void only_listed_names_are_asked_for(UNUSED void **state)
{
	struct bytes message;

	ALLOW("Example.ORG.", "*.wild.example:443", "203.0.113.8");
	assert_true(asks("example.org") && asks("eXaMpLe.oRg") && asks("a.wild.example") && asks("_a.b.wild.example"));
	for (const char *const *name =
		     LIST("", "org", "www.example.org", "example.org.x", "example|org", "wild.example", "awild.example",
			  "a|wild.example", "evil.org|.wild.example", "203.0.113.8");
	     *name; name++)
		assert_false(asks(*name));

	for (size_t place = 2; place <= 9; place++) {
		message = query("example.org");
		message.at[place] ^= place == 2 ? 0x28 : 2; /* an update; or counts of other records */
		assert_int_equal(asks_with(message), place == 3);
	}
	message = query("example.org");
	while (message.length--)
		assert_false(asks_with(message));
}

static void another_name_does_not_exist(UNUSED void **state)
{
	struct bytes message = query("Other.example"), denial = message;
	const uint8_t *udp;

	ALLOW("example.org");
	memcpy(denial.at + 2, "\x81\x83", 2);
	for (int with_edns = 0; with_edns < 2; with_edns++) {
		assert_false(asks_with(message));
		udp = check_frame(&rig->reply, DNS, GUEST, UDP);
		assert_int_equal(get32(udp), 53 << 16 | 40000);
		assert_int_equal(get32(udp + 4) >> 16, 8 + denial.length);
		assert_memory_equal(udp + 8, denial.at, denial.length);
		append(&message, "\0\0\x29\x10\0\0\0\0\0\0\4\0\x0c\0\0", 15);
		append(&denial, "\0\0\x29\x04\xd0\0\0\0\0\0\0", 11);
		message.at[11] = denial.at[11] = 1;
	}
}

static void a_name_opens_what_it_resolves_to(UNUSED void **state)
{
	struct bytes forged = answer("example.org", LIST("203.0.113.11"));

	ALLOW("example.org", "*.wild.example:443", "a.wild.example:80");
	EXPECT(false, "203.0.113.8");
	resolve("example.org", LIST("203.0.113.8", "2001:db8::8", "10.0.0.1"));
	EXPECT(true, "203.0.113.8", "2001:db8::8");
	EXPECT(false, "203.0.113.9", "10.0.0.1");
	resolve("a.wild.example", LIST("203.0.113.9"));
	resolve("b.wild.example", LIST("203.0.113.10"));
	assert_true(connects("203.0.113.9", 80) && connects("203.0.113.9", 443) && connects("203.0.113.10", 443));
	assert_false(connects("203.0.113.9", 22) || connects("203.0.113.10", 80));

	rig->settings.allow_private = true;
	resolve("example.org", LIST("203.0.113.7", "127.0.0.1", "169.254.77.77", "fe80::7", "::1", "10.1.1.1",
				    "::ffff:127.0.0.1", "64:ff9b::169.254.77.77"));
	EXPECT(false, "203.0.113.7", "127.0.0.1", "169.254.77.77", "fe80::7", "::1", "10.1.1.1",
	       "64:ff9b::169.254.77.77");
	EXPECT(true, "10.0.0.1");

	/* Only the name server is believed, and only about listed names. */
	assert_true(allows("203.0.113.8", UDP, 40000, 53, 0));
	assert_true(enters((struct flight){ "203.0.113.8", UDP, 0, 40000, 53, 0, 0, &forged }));
	forged = answer("other.example", LIST("203.0.113.11"));
	assert_true(enters((struct flight){ DNS, UDP, 0, 40000, 53, 0, 0, &forged }));
	EXPECT(false, "203.0.113.11");
}

static void refusals_are_logged_as_text_and_bounded(UNUSED void **state)
{
	ALLOW("example.org");
	assert_false(asks("\33[2J\n\"%s|\xc2\x9b.Example"));
	assert_string_equal(rig->line, "refused to resolve \"\\027\\0912j\\010\\034\\037s\\046\\194\\155.example\": "
				       "it is not on the allow-list");
	assert_false(connects("2001:db8::8", 443) || connects("2001:db8::8", 443));
	assert_string_equal(rig->line, "refused TCP to [2001:db8::8]:443: it is not on the allow-list");
	assert_int_equal(rig->lines, 2);
	for (uint16_t port = 1; port < 1000; port++)
		assert_true(!connects("203.0.113.8", port) && rig->reply.length);
	assert_in_range(rig->lines, 10, 20);
}

/* ---- DNS over TCP ---- */

#define START 1000
#define PASST_START (UINT32_MAX - 20)

static struct bytes framed(struct bytes message)
{
	struct bytes whole = { 2, "" };

	put16(whole.at, message.length);
	append(&whole, message.at, message.length);
	return whole;
}

/* Returns the sequence number that passt sees. */
static uint32_t send_syn(const char *server, uint32_t start)
{
	assert_true(leaves((struct flight){ server, TCP, TH_SYN, 40000, 53, start - 1, 0, NULL }));
	return get32(rig->payload + 4);
}

static void accept_syn(const char *far_end, uint32_t seen)
{
	assert_true(
		enters((struct flight){ far_end, TCP, TH_SYN | TH_ACK, 40000, 53, PASST_START - 1, seen + 1, NULL }));
}

static struct bytes part(const struct bytes *stream, size_t from, size_t to)
{
	struct bytes bytes = { 0 };

	append(&bytes, stream->at + from, to - from);
	return bytes;
}

static bool writes(const struct bytes *stream, size_t from, size_t to)
{
	struct bytes data = part(stream, from, to);

	return leaves((struct flight){ DNS, TCP, TH_ACK, 40000, 53, START + (uint32_t)from, PASST_START, &data });
}

static bool reads(const struct bytes *stream, size_t from, size_t to)
{
	struct bytes data = part(stream, from, to);

	return enters((struct flight){ DNS, TCP, TH_ACK, 40000, 53, PASST_START + (uint32_t)from, 0, &data });
}

static void tcp_is_readdressed_to_the_resolver(UNUSED void **state)
{
	static const char *const ways[][3] = {
		{ GUEST, DNS, DNS },
		{ GUEST, DNS, "127.0.0.53" },
		{ GUEST6, DNS6, "fd00::53" },
	};

	for (uint32_t i = 0; i < ARRAY_SIZE(ways); i++) {
		uint32_t seen = send_syn(ways[i][1], START + i);

		check_frame(&rig->raw, ways[i][0], ways[i][2], TCP);
		assert_int_equal(send_syn(ways[i][1], START + i), seen);
		accept_syn(ways[i][2], seen);
		assert_int_equal(get32(check_frame(&rig->raw, ways[i][1], ways[i][0], TCP) + 8), START + i);
		answer_probe();
	}
}

static void queries_and_answers_may_be_cut_anywhere(UNUSED void **state)
{
	struct bytes queries = framed(query("example.org")), other = framed(query("other.example"));
	struct bytes answers = framed(answer("example.org", LIST("203.0.113.8")));
	struct bytes second = framed(answer("example.org", LIST("203.0.113.9")));
	size_t allowed = 2 * queries.length;

	append(&queries, queries.at, queries.length);
	append(&queries, other.at, other.length);
	append(&answers, second.at, second.length);
	for (size_t cut = 1; cut < allowed; cut++) {
		set_up(NULL);
		ALLOW("example.org");
		accept_syn(DNS, send_syn(DNS, START));
		assert_true(!writes(&queries, cut, allowed) && !rig->reply.length);
		assert_true(writes(&queries, 0, cut) && writes(&queries, cut - 1, allowed) &&
			    writes(&queries, 0, allowed));

		assert_false(reads(&answers, cut, answers.length));
		assert_true(reads(&answers, 0, cut) && reads(&answers, cut - 1, answers.length - 1));
		assert_true(connects("203.0.113.8", 443) && !connects("203.0.113.9", 443));
		assert_true(reads(&answers, 0, answers.length) && connects("203.0.113.9", 443));

		assert_true(writes(&queries, allowed, queries.length - 1));
		assert_false(writes(&queries, queries.length - 1, queries.length));
		assert_int_equal(check_frame(&rig->reply, DNS, GUEST, TCP)[13], TH_RST);
	}
}

static void no_trick_makes_the_resolver_read_other_bytes(UNUSED void **state)
{
	struct bytes listed = framed(query("example.org")), other = framed(query("exfiltr.org"));
	uint32_t first;

	ALLOW("example.org");
	assert_false(leaves((struct flight){ DNS, TCP, TH_SYN, 40000, 53, START - 1, 0, &listed }));
	first = send_syn(DNS, START);
	assert_false(writes(&listed, 0, listed.length));

	/* A second copy that differs. */
	accept_syn(DNS, first);
	assert_true(writes(&other, 0, other.length - 1));
	assert_false(writes(&listed, 0, listed.length));
	assert_false(writes(&other, other.length - 1, other.length));

	/* A new start, of which passt knows nothing, with an acknowledgement of the old one that was kept waiting. */
	assert_int_not_equal(send_syn(DNS, START), first);
	accept_syn(DNS, first);
	assert_false(writes(&listed, 0, listed.length));
}

static void a_connection_carries_a_bounded_amount_of_queries(UNUSED void **state)
{
	struct bytes listed = framed(query("example.org"));
	uint32_t sent = 0;

	ALLOW("example.org");
	accept_syn(DNS, send_syn(DNS, START));
	while (leaves((struct flight){ DNS, TCP, TH_ACK, 40000, 53, START + sent, 0, &listed }))
		sent += (uint32_t)listed.length;
	assert_int_equal(sent / listed.length, RESOLVER_QUERY_BYTES / listed.length);
	assert_int_not_equal(rig->reply.length, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(only_plain_queries_reach_the_name_server),
		TEST(bad_destinations_are_named),
		TEST(an_empty_list_allows_nothing),
		TEST(ranges_open_their_addresses_and_ports),
		TEST(only_listed_names_are_asked_for),
		TEST(another_name_does_not_exist),
		TEST(a_name_opens_what_it_resolves_to),
		TEST(refusals_are_logged_as_text_and_bounded),
		TEST(tcp_is_readdressed_to_the_resolver),
		TEST(queries_and_answers_may_be_cut_anywhere),
		TEST(no_trick_makes_the_resolver_read_other_bytes),
		TEST(a_connection_carries_a_bounded_amount_of_queries),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
