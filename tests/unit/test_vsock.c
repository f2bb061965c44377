#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/unix_socket.h"
#include "devices/vsock/internal.h"
#include "support/vsock_guest.h"

#define OP(name) VIRTIO_VSOCK_OP_##name
#define NO_SEND VIRTIO_VSOCK_SHUTDOWN_SEND
#define NO_RECEIVE VIRTIO_VSOCK_SHUTDOWN_RCV

static struct vsock_guest *guest;
static uint8_t pattern[4 * MIB];

static int create(UNUSED void **state)
{
	guest = vsock_guest_create();
	return 0;
}

static int start(void **state)
{
	create(state);
	vsock_guest_start(guest, 64);
	return 0;
}

static int destroy(UNUSED void **state)
{
	vsock_guest_destroy(guest);
	closefrom(STDERR_FILENO + 1);
	return 0;
}

static struct vsock *device(void)
{
	return CONTAINER_OF(guest->driver->device, struct vsock, virtio);
}

static uint64_t open_connections(void)
{
	driver_run(guest->driver);
	return device()->counters.conns_added - device()->counters.conns_removed;
}

static void expect_silence(void)
{
	struct virtio_vsock_hdr header;

	assert_false(vsock_guest_receive(guest, &header));
}

static void host_writes(const struct link *link, const char *text)
{
	assert_int_equal(write(link->fd, text, strlen(text)), strlen(text));
}

/* An empty text stands for the end of the stream. */
static void host_reads(int fd, const char *text)
{
	char got[64] = "";

	driver_run(guest->driver);
	assert_int_equal(read(fd, got, *text ? strlen(text) : 1), strlen(text));
	assert_string_equal(got, text);
}

static void guest_reads(const struct link *link, const char *text)
{
	assert_int_equal(link_expect(guest, link, OP(RW)).len, strlen(text));
	assert_memory_equal(guest->payload, text, strlen(text));
}

static void expect_both_ways(const struct link *link)
{
	host_writes(link, "ping");
	guest_reads(link, "ping");
	link_write(guest, link, "pong", 4);
	host_reads(link->fd, "pong");
}

static int listen_on_port(uint32_t port, int backlog)
{
	char path[64];
	int fd;

	snprintf(path, sizeof(path), "%s_%u", guest->path, port);
	fd = unix_listen(path, NULL);
	assert_int_equal(listen(fd, backlog), 0);
	return fd;
}

static void forget_port(uint32_t port)
{
	char path[64];

	snprintf(path, sizeof(path), "%s_%u", guest->path, port);
	assert_int_equal(unlink(path), 0);
}

static struct link guest_requests(uint32_t host_port, uint32_t guest_port)
{
	struct link link = { -1, host_port, guest_port, GUEST_BUFFER, 0 };

	link_send(guest, &link, OP(REQUEST), 0);
	return link;
}

static int adopt(enum vmm_vsock_direction direction, uint32_t port)
{
	int pair[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
	assert_int_equal(vsock_adopt(guest->driver->device, direction, port, pair[1]), 0);
	return pair[0];
}

/* Sends the pattern until the credit runs out, and returns how much that was. */
static uint32_t guest_floods(const struct link *link, uint32_t sent, uint32_t *forwarded, uint32_t packet)
{
	struct virtio_vsock_hdr header;

	for (uint32_t length = 1; length; sent += length) {
		while (vsock_guest_receive(guest, &header)) {
			assert_int_equal(header.op, OP(CREDIT_UPDATE));
			*forwarded = header.fwd_cnt;
		}
		length = (uint32_t)min_u64(min_u64(packet, VSOCK_WINDOW - (sent - *forwarded)), sizeof(pattern) - sent);
		link_write(guest, link, pattern + sent, length);
	}
	return sent;
}

/* Reads up to limit more bytes of the pattern, and returns how far it has come. */
static uint32_t host_drains(int fd, uint32_t received, uint32_t limit)
{
	uint8_t bytes[7001];
	ssize_t length;

	for (uint32_t end = received + limit; received < end; received += (uint32_t)length) {
		driver_run(guest->driver);
		length = read(fd, bytes, sizeof(bytes));
		if (length <= 0)
			break;
		assert_memory_equal(bytes, pattern + received, (size_t)length);
	}
	return received;
}

static uint64_t resident_bytes(void)
{
	static uint8_t pages[sizeof(struct vsock_pool) / PAGE_BYTES + 1];
	uint64_t count = 0;

	assert_int_equal(mincore(device()->pool, sizeof(struct vsock_pool), pages), 0);
	for (size_t i = 0; i < sizeof(pages); i++)
		count += pages[i] & 1;
	return count * PAGE_BYTES;
}

static void greeting_comes_in_pieces_with_data_behind(UNUSED void **state)
{
	struct link link = { .fd = vsock_guest_dial(guest, "conn") };

	expect_silence();
	host_writes(&link, "ECT 4294967295\r\nearly");
	link = link_accept(guest, link.fd);
	assert_int_equal(link.guest_port, UINT32_MAX);
	guest_reads(&link, "early");
	host_reads(link.fd, "OK 1073741824\n");
}

static void bad_greetings_are_closed_and_logged_sparingly(UNUSED void **state)
{
	static const char *const lines[] = { "CONNECT -1\n", "CONNECT 4294967296\n",    "CONNECT 5x\n", "LISTEN 1234\n",
					     "CONNECT  \n",  "CONNECT 111111111111111", "CONNECT\n",    "\n" };

	for (size_t i = 0; i < 200; i++) {
		int fd = vsock_guest_dial(guest, lines[i % ARRAY_SIZE(lines)]);

		expect_silence();
		host_reads(fd, "");
		close(fd);
	}
	assert_in_range(guest->driver->log_lines, 1, 50);
	assert_int_equal(open_connections(), 0);
}

static void a_port_that_nobody_listens_on_refuses(UNUSED void **state)
{
	int fd = vsock_guest_dial(guest, "CONNECT 9\n");
	struct link link = { fd, 1U << 30, 9, GUEST_BUFFER, 0 };

	link_expect(guest, &link, OP(REQUEST));
	link_send(guest, &link, OP(RST), 0);
	host_reads(fd, "");
	link = guest_requests(9, 1000);
	link_expect(guest, &link, OP(RST));
	assert_int_equal(open_connections(), 0);
}

static void the_guest_waits_for_room_in_a_listeners_queue(UNUSED void **state)
{
	int server = listen_on_port(52, 0);
	struct link first = guest_requests(52, 1000);
	struct link second = guest_requests(52, 1001);

	link_expect(guest, &first, OP(RESPONSE));
	expect_silence();
	first.fd = accept(server, NULL, NULL);
	while (!TAILQ_EMPTY(&device()->dialing))
		loop_run_once(&guest->driver->loop, -1);
	link_expect(guest, &second, OP(RESPONSE));
	second.fd = accept(server, NULL, NULL);
	expect_both_ways(&first);
	expect_both_ways(&second);
	forget_port(52);
}

static void adopted_sockets_outlast_the_drivers_probe(UNUSED void **state)
{
	int first = adopt(VMM_VSOCK_ACCEPT, 5), outgoing = adopt(VMM_VSOCK_CONNECT, 6);
	int abandoned = adopt(VMM_VSOCK_ACCEPT, 5), second = adopt(VMM_VSOCK_ACCEPT, 5);
	struct link link;

	close(abandoned);
	vsock_guest_start(guest, 0);
	vsock_guest_start(guest, 8);
	link = link_accept(guest, outgoing);
	assert_int_equal(link.guest_port, 6);
	expect_both_ways(&link);
	for (uint32_t i = 0; i < 2; i++) {
		link = guest_requests(5, 1000 + i);
		link.fd = i ? second : first;
		link_expect(guest, &link, OP(RESPONSE));
		expect_both_ways(&link);
	}
}

static void the_host_half_closes(UNUSED void **state)
{
	struct link link = link_open(guest, 1);

	host_writes(&link, "last");
	shutdown(link.fd, SHUT_WR);
	guest_reads(&link, "last");
	assert_int_equal(link_expect(guest, &link, OP(SHUTDOWN)).flags, NO_SEND);
	link_write(guest, &link, "still", 5);
	host_reads(link.fd, "still");
	close(link.fd);
	assert_int_equal(link_expect(guest, &link, OP(SHUTDOWN)).flags, NO_SEND | NO_RECEIVE);
	assert_int_equal(open_connections(), 0);
}

static void the_guest_half_closes(UNUSED void **state)
{
	struct link link = link_open(guest, 1), deaf = link_open(guest, 2);

	link_write(guest, &link, "last", 4);
	link_send(guest, &link, OP(SHUTDOWN), NO_SEND);
	host_reads(link.fd, "last");
	host_reads(link.fd, "");
	host_writes(&link, "still");
	guest_reads(&link, "still");
	link_send(guest, &link, OP(SHUTDOWN), NO_RECEIVE);
	link_expect(guest, &link, OP(RST));

	link_send(guest, &deaf, OP(SHUTDOWN), NO_RECEIVE);
	assert_true(write(deaf.fd, "x", 1) < 0 && errno == EPIPE);
	link_write(guest, &deaf, "still", 5);
	host_reads(deaf.fd, "still");
	assert_int_equal(open_connections(), 1);
}

static void the_guests_credit_is_never_exceeded(UNUSED void **state)
{
	struct link link = link_open(guest, 1);
	struct virtio_vsock_hdr header;
	uint32_t written = 0, received = 0, requests = 0;

	link.buffer = 30001;
	while (received < sizeof(pattern)) {
		ssize_t length = write(link.fd, pattern + written, sizeof(pattern) - written);

		written += length > 0 ? (uint32_t)length : 0;
		link.consumed = received;
		link_send(guest, &link, OP(CREDIT_UPDATE), 0);
		while (vsock_guest_receive(guest, &header)) {
			assert_true(header.op == OP(RW) || header.op == OP(CREDIT_REQUEST));
			assert_memory_equal(guest->payload, pattern + received, header.len);
			received += header.len;
			requests += header.op == OP(CREDIT_REQUEST);
		}
		assert_in_range(received - link.consumed, 1, link.consumed ? link.buffer : GUEST_BUFFER);
	}
	assert_true(requests > 0);
}

static void a_guest_with_a_small_buffer_gets_credit_in_time(UNUSED void **state)
{
	struct link link = link_open(guest, 1);

	link.buffer = 128;
	link_write(guest, &link, pattern, 128);
	assert_int_equal(link_expect(guest, &link, OP(CREDIT_UPDATE)).fwd_cnt, 128);
	link_send(guest, &link, OP(CREDIT_REQUEST), 0);
	assert_int_equal(link_expect(guest, &link, OP(CREDIT_UPDATE)).buf_alloc, VSOCK_WINDOW);
}

static void a_slow_reader_loses_nothing_and_stalls_nobody(UNUSED void **state)
{
	static const uint32_t packets[] = { 32769, 700, 65536, 1025 };
	struct link slow = link_open(guest, 1), other = link_open(guest, 2);
	uint32_t sent = 0, forwarded = 0, received = 0;

	for (size_t round = 0; received < sizeof(pattern); round++) {
		sent = guest_floods(&slow, sent, &forwarded, packets[round % ARRAY_SIZE(packets)]);
		assert_true(round || sent < MIB);
		expect_both_ways(&other);
		received = host_drains(slow.fd, received, 50000);
	}
}

static void what_the_guest_sent_outlives_its_end(UNUSED void **state)
{
	for (int ending = 0; ending < 3; ending++) {
		struct link link = link_open(guest, 1);
		uint32_t forwarded = 0, sent = guest_floods(&link, 0, &forwarded, 60000);

		assert_true(resident_bytes() >= VSOCK_WINDOW / 2);
		if (ending == 2)
			vsock_guest_start(guest, 0);
		else
			link_send(guest, &link, ending ? OP(RST) : OP(SHUTDOWN), NO_SEND | NO_RECEIVE);
		assert_int_equal(host_drains(link.fd, 0, sizeof(pattern)), sent);
		host_reads(link.fd, "");
		assert_int_equal(open_connections(), 0);
		assert_true(resident_bytes() < VSOCK_WINDOW / 2);
		vsock_guest_start(guest, 8);
	}
}

static void a_host_that_closes_mid_send_fails_only_its_connection(UNUSED void **state)
{
	struct link link = link_open(guest, 1), other = link_open(guest, 2);
	uint32_t forwarded = 0;

	guest_floods(&link, 0, &forwarded, 60000);
	host_writes(&link, "goodbye");
	close(link.fd);
	assert_int_equal(link_expect(guest, &link, OP(SHUTDOWN)).flags, NO_RECEIVE);
	guest_reads(&link, "goodbye");
	link_expect(guest, &link, OP(RST));
	expect_both_ways(&other);
	assert_int_equal(open_connections(), 1);
}

static void protocol_errors_reset_one_connection(UNUSED void **state)
{
	struct link other = link_open(guest, 1), link = link_open(guest, 2);
	struct virtio_vsock_hdr header = link_header(&other, OP(RST));

	link_write(guest, &link, pattern, VSOCK_WINDOW + 1);
	link_expect(guest, &link, OP(RST));
	host_reads(link.fd, "");
	link_send(guest, &link, OP(CREDIT_UPDATE), 0);
	link_expect(guest, &link, OP(RST));
	link_send(guest, &link, OP(RST), 0);

	link = link_open(guest, 2);
	link_send(guest, &link, 99, 0);
	link_expect(guest, &link, OP(RST));
	link = link_open(guest, 2);
	link_send(guest, &link, OP(SHUTDOWN), NO_SEND);
	link_write(guest, &link, "late", 4);
	link_expect(guest, &link, OP(RST));

	header.src_cid++;
	vsock_guest_send(guest, header, NULL);
	expect_both_ways(&other);
	assert_false(driver_needs_reset(guest->driver));
	header.len = 1;
	vsock_guest_send(guest, header, NULL);
	assert_true(driver_needs_reset(guest->driver));
}

static void a_flood_leaves_room_for_others(UNUSED void **state)
{
	struct link loud = link_open(guest, 1), quiet = link_open(guest, 2);
	struct virtio_vsock_hdr header = { 0 };
	uint32_t before = 0;

	assert_true(write(loud.fd, pattern, GUEST_BUFFER) > 150000);
	host_writes(&quiet, "me too");
	while (vsock_guest_receive(guest, &header) && header.dst_port == loud.guest_port)
		before += header.len;
	assert_int_equal(header.dst_port, quiet.guest_port);
	assert_in_range(before, 0, 64 * KIB);
}

/* driver_run fails if the device keeps itself busy. */
static void the_device_rests_while_the_guest_has_no_buffers(UNUSED void **state)
{
	struct link link = { -1, 5, 1000, GUEST_BUFFER, 0 };
	uint64_t address = driver_allocate(guest->driver, PAGE_BYTES);
	struct vring_used_elem used;

	link.fd = adopt(VMM_VSOCK_ACCEPT, 5);
	vsock_guest_start(guest, 0);
	driver_post(guest->driver, VSOCK_RX, &(struct driver_buffer){ address, PAGE_BYTES, true }, 1);
	guest_requests(link.host_port, link.guest_port);
	assert_true(driver_take(guest->driver, VSOCK_RX, &used, 0));
	host_writes(&link, "waiting");
	driver_run(guest->driver);
	shutdown(link.fd, SHUT_WR);
	driver_run(guest->driver);
	vsock_guest_post(guest, 1);
	guest_reads(&link, "waiting");
	assert_int_equal(link_expect(guest, &link, OP(SHUTDOWN)).flags, NO_SEND);
}

static void the_table_fills_and_clients_wait(UNUSED void **state)
{
	static struct link links[VSOCK_MAX_CONNECTIONS];
	struct link refused;
	int waiting, pair[2];

	for (uint32_t i = 0; i < ARRAY_SIZE(links); i++)
		links[i] = link_open(guest, i % 7);
	assert_true(resident_bytes() < 512 * KIB);
	for (uint32_t i = 0; i < ARRAY_SIZE(links); i++)
		expect_both_ways(&links[i]);
	assert_true(resident_bytes() < 5 * MIB);

	waiting = vsock_guest_dial(guest, "CONNECT 8\n");
	refused = guest_requests(52, 1000);
	link_expect(guest, &refused, OP(RST));
	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
	assert_int_equal(vsock_adopt(guest->driver->device, VMM_VSOCK_CONNECT, 1, pair[1]), -EAGAIN);
	expect_silence();
	link_send(guest, &links[0], OP(RST), 0);
	assert_int_equal(link_accept(guest, waiting).guest_port, 8);
}

static void running_out_of_descriptors_only_delays_a_client(UNUSED void **state)
{
	int fd = vsock_guest_dial(guest, "CONNECT 8\n");
	struct rlimit limit;

	assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, limit.rlim_max }), 0);
	expect_silence();
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
	assert_non_null(strstr(guest->driver->last_log, "cannot accept a client"));
	while (!open_connections())
		loop_run_once(&guest->driver->loop, -1);
	assert_int_equal(link_accept(guest, fd).guest_port, 8);
}

static void post_event_buffer(void)
{
	uint64_t address = driver_allocate(guest->driver, sizeof(struct virtio_vsock_event));

	driver_post(guest->driver, VSOCK_EVENTS, &(struct driver_buffer){ address, 4, true }, 1);
}

static bool take_event(void)
{
	struct vring_used_elem used;

	return driver_take(guest->driver, VSOCK_EVENTS, &used, 0) && used.len == sizeof(struct virtio_vsock_event);
}

static void a_pause_changes_nothing_and_a_restore_resets(UNUSED void **state)
{
	struct link old = link_open(guest, 1), fresh;
	int fd;

	for (int i = 0; i < 8; i++)
		post_event_buffer();
	driver_pause(guest->driver);
	driver_resume(guest->driver);
	expect_both_ways(&old);
	assert_false(take_event());

	/* The second snapshot catches the first event before the driver has dealt with it. */
	vsock_guest_restore(guest);
	assert_true(take_event());
	vsock_guest_restore(guest);
	assert_true(take_event());
	fd = vsock_guest_dial(guest, "CONNECT 1\n");
	for (int i = 0; i < 2; i++) {
		expect_silence();
		post_event_buffer();
	}
	link_expect(guest, &old, OP(RST));
	fresh = link_accept(guest, fd);
	assert_int_not_equal(fresh.host_port, old.host_port);
	assert_false(take_event());
	link_write(guest, &old, "stale", 5);
	link_expect(guest, &old, OP(RST));
}

static void a_driver_without_event_buffers_goes_on_after_a_restore(UNUSED void **state)
{
	struct link closed = link_open(guest, 1), link = link_open(guest, 1);

	link_send(guest, &closed, OP(RST), 0);
	vsock_guest_restore(guest);
	link_expect(guest, &link, OP(RST));
	link = link_open(guest, 1);
	expect_both_ways(&link);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, destroy)
#define TEST_UNSTARTED(name) cmocka_unit_test_setup_teardown(name, create, destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(greeting_comes_in_pieces_with_data_behind),
		TEST(bad_greetings_are_closed_and_logged_sparingly),
		TEST(a_port_that_nobody_listens_on_refuses),
		TEST(the_guest_waits_for_room_in_a_listeners_queue),
		TEST_UNSTARTED(adopted_sockets_outlast_the_drivers_probe),
		TEST(the_host_half_closes),
		TEST(the_guest_half_closes),
		TEST(the_guests_credit_is_never_exceeded),
		TEST(a_guest_with_a_small_buffer_gets_credit_in_time),
		TEST(a_slow_reader_loses_nothing_and_stalls_nobody),
		TEST(what_the_guest_sent_outlives_its_end),
		TEST(a_host_that_closes_mid_send_fails_only_its_connection),
		TEST(protocol_errors_reset_one_connection),
		TEST(a_flood_leaves_room_for_others),
		TEST_UNSTARTED(the_device_rests_while_the_guest_has_no_buffers),
		TEST(the_table_fills_and_clients_wait),
		TEST(running_out_of_descriptors_only_delays_a_client),
		TEST(a_pause_changes_nothing_and_a_restore_resets),
		TEST(a_driver_without_event_buffers_goes_on_after_a_restore),
	};
	struct rlimit files;

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	signal(SIGPIPE, SIG_IGN);
	for (uint32_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i * 2654435761U >> 24);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
