/* The network device and its backends. A device that spins makes driver_run abort, so every test checks that too. */
#include <arpa/inet.h>
#include <linux/virtio_mmio.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/fd.h"
#include "support/net_rig.h"

#define BUFFER_BYTES 1536 /* the size of Linux's receive buffers */

static uint8_t pattern[2 * NET_MAX_PACKET];
static uint8_t got[2 * NET_MAX_PACKET];
static struct rig *rig;

static const struct vmm_net tap = { .backend = VMM_NET_TAP_FD };
static const struct vmm_net stream = { .backend = VMM_NET_STREAM };
static const struct vmm_rate_limiter two_an_hour = { .ops = { .size = 2, .refill_time = 3600000 } };

static void start(struct vmm_net config, uint64_t features)
{
	rig = rig_create(config, false);
	driver_activate(rig->driver, features);
}

static int finish(UNUSED void **state)
{
	rig_destroy(rig);
	return 0;
}

static size_t prefix_length(void)
{
	return rig->config.backend == VMM_NET_STREAM ? sizeof(uint32_t) : NET_HEADER_BYTES;
}

/* Frames are told apart by where in the pattern they start. */
static void host_sends(size_t seed, size_t length)
{
	uint32_t prefix[3] = { rig->config.backend == VMM_NET_STREAM ? htonl((uint32_t)length) : 0 };
	struct iovec parts[] = { { prefix, prefix_length() }, { pattern + seed, length } };

	assert_int_equal(writev(rig->peer, parts, 2), prefix_length() + length);
}

static void host_gets(size_t seed, size_t length)
{
	uint32_t prefix = htonl((uint32_t)length);

	assert_int_equal(read(rig->peer, got, prefix_length() + length), prefix_length() + length);
	if (rig->config.backend == VMM_NET_STREAM)
		assert_memory_equal(got, &prefix, sizeof(prefix));
	assert_memory_equal(got + prefix_length(), pattern + seed, length);
}

static void host_gets_nothing(void)
{
	driver_run(rig->driver);
	assert_int_equal(read(rig->peer, got, sizeof(got)), -1);
}

static void guest_gets(size_t seed, size_t length)
{
	assert_int_equal(rig_receive(rig, got), length);
	assert_memory_equal(got, pattern + seed, length);
}

static void mac_addresses_are_parsed_strictly(UNUSED void **state)
{
	static const char *const bad[] = { "",
					   "06:00:00:00:00",
					   "06:00:00:00:00:01:",
					   "6:0:0:0:0:1",
					   "06-00-00-00-00-01",
					   "06:00:00:00:00:0g",
					   "0x:00:00:00:00:01" };
	uint8_t mac[ETH_ALEN];

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_false(net_parse_mac(bad[i], mac));
	assert_true(net_parse_mac("06:aB:00:10:Ff:01", mac));
	assert_memory_equal(mac, "\x06\xab\x00\x10\xff\x01", ETH_ALEN);
}

static void the_driver_is_offered_what_was_configured(UNUSED void **state)
{
	start((struct vmm_net){ .backend = VMM_NET_STREAM, .guest_mac = "06:00:00:00:02:01", .mtu = 9000 }, UINT64_MAX);
	assert_int_equal(rig->net->virtio.features & (BIT(24) - 1),
			 BIT(VIRTIO_NET_F_MAC) | BIT(VIRTIO_NET_F_MTU) | RIG_MERGEABLE);
	assert_int_equal(driver_read(rig->driver, VIRTIO_MMIO_CONFIG), 6);
	assert_int_equal(driver_read(rig->driver, VIRTIO_MMIO_CONFIG + 4), 0x0102);
	assert_int_equal(driver_read(rig->driver, VIRTIO_MMIO_CONFIG + 8) >> 16, 9000);
	assert_true(rig_transmit(rig, pattern, 60));
	assert_int_equal(rig->net->counters.tx_spoofed_mac_count, 1);
}

static void frames_of_every_size_cross(void **state)
{
	static const size_t sizes[] = { 14, 60, 134, 135, 1514, 1524, 1525, 9014, 60, NET_MAX_FRAME, 60, 3060, 3061 };
	size_t total = 0;

	start(*(struct vmm_net *)*state, UINT64_MAX);
	rig_add_buffers(rig, VIRTQ_MAX_SIZE, BUFFER_BYTES);
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		assert_true(rig_transmit(rig, pattern + i, sizes[i]));
		host_gets(i, sizes[i]);
		host_sends(i, sizes[i]);
		total += sizes[i];
	}
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		guest_gets(i, sizes[i]);
	assert_int_equal(rig_receive(rig, got), 0);
	assert_int_equal(rig->net->counters.rx_bytes_count, total);
	assert_int_equal(rig->net->counters.tx_bytes_count, total);
	assert_int_equal(rig->net->counters.rx_packets_count, ARRAY_SIZE(sizes));
	assert_int_equal(rig->net->counters.tx_packets_count, ARRAY_SIZE(sizes));
}

static void a_chain_may_be_split_anywhere(UNUSED void **state)
{
	struct vring_used_elem used;
	uint64_t address;
	uint8_t *bytes;

	start(tap, 0);
	address = driver_allocate(rig->driver, 200);
	bytes = driver_host(rig->driver, address);
	for (uint32_t cut = 1; cut < 200; cut++) {
		struct driver_buffer parts[] = { { address, cut, false }, { address + cut, 200 - cut, false } };

		memcpy(bytes, pattern + cut, 200);
		driver_post(rig->driver, NET_TX_QUEUE, parts, 2);
		assert_true(driver_take(rig->driver, NET_TX_QUEUE, &used, 0));
		assert_int_equal(read(rig->peer, got, sizeof(got)), 200);
		assert_memory_equal(got, pattern + cut, 200);

		parts[0].writable = parts[1].writable = true;
		driver_post(rig->driver, NET_RX_QUEUE, parts, 2);
		host_sends(cut, 200 - NET_HEADER_BYTES);
		assert_true(driver_take(rig->driver, NET_RX_QUEUE, &used, 0));
		assert_int_equal(used.len, 200);
		assert_memory_equal(bytes, "\0\0\0\0\0\0\0\0\0\0\1\0", NET_HEADER_BYTES);
		assert_memory_equal(bytes + NET_HEADER_BYTES, pattern + cut, 200 - NET_HEADER_BYTES);
	}
}

static void bulk_traffic_is_not_copied(UNUSED void **state)
{
	start(tap, RIG_MERGEABLE);
	rig_add_buffers(rig, VIRTQ_MAX_SIZE, BUFFER_BYTES);
	host_sends(0, 60000);
	guest_gets(0, 60000);
	memset(rig->net->spill, 0, sizeof(rig->net->spill));
	for (size_t i = 0; i < 600; i++) {
		host_sends(i, i % 3 ? 60 : NET_MAX_FRAME);
		guest_gets(i, i % 3 ? 60 : NET_MAX_FRAME);
	}
	memset(got, 0, sizeof(got));
	assert_memory_equal(rig->net->spill, got, sizeof(rig->net->spill));
}

static void frames_wait_for_buffers_and_keep_their_order(void **state)
{
	start(*(struct vmm_net *)*state, UINT64_MAX);
	host_sends(1, 4000);
	host_sends(2, 60);
	assert_int_equal(rig_receive(rig, got), 0);
	rig_add_buffers(rig, 2, BUFFER_BYTES);
	assert_int_equal(rig_receive(rig, got), 0);
	assert_true(rig->net->counters.no_rx_avail_buffer >= 2);
	rig_add_buffers(rig, 1, BUFFER_BYTES);
	guest_gets(1, 4000);
	guest_gets(2, 60);
}

static void a_burst_beyond_the_budget_arrives_whole(void **state)
{
	start(*(struct vmm_net *)*state, UINT64_MAX);
	rig_add_buffers(rig, VIRTQ_MAX_SIZE, BUFFER_BYTES);
	rig->net->virtio.host.polling = true; /* for short turns */
	for (size_t i = 0; i < 150; i++)
		host_sends(i, 60);
	driver_run(rig->driver);
	assert_int_equal(rig->net->counters.rx_packets_count, 150);
	for (size_t i = 0; i < 150; i++)
		guest_gets(i, 60);
}

static size_t mixed_size(size_t i)
{
	return i % 40 == 39 ? 9000 : 60 + i;
}

static void post_burst(size_t count)
{
	for (size_t i = 0; i < count; i++) {
		uint32_t length = (uint32_t)(NET_HEADER_BYTES + mixed_size(i));
		struct driver_buffer buffer = { driver_allocate(rig->driver, length), length, false };

		memcpy(driver_host(rig->driver, buffer.address + NET_HEADER_BYTES), pattern + i, mixed_size(i));
		driver_post(rig->driver, NET_TX_QUEUE, &buffer, 1);
	}
}

static void bursts_of_mixed_sizes_keep_their_order(void **state)
{
	start(*(struct vmm_net *)*state, UINT64_MAX);
	rig_add_buffers(rig, VIRTQ_MAX_SIZE, BUFFER_BYTES);
	post_burst(100);
	for (size_t i = 0; i < 100; i++)
		host_sends(i, mixed_size(i));
	for (size_t i = 0; i < 100; i++) {
		guest_gets(i, mixed_size(i));
		host_gets(i, mixed_size(i));
	}
	assert_int_equal(rig_receive(rig, got), 0);
	host_gets_nothing();
}

static void a_burst_survives_a_tap_that_fills_up_within_it(UNUSED void **state)
{
	start(tap, UINT64_MAX);
	assert_int_equal(setsockopt(rig->config.fd, SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int)), 0);
	post_burst(39);
	driver_run(rig->driver);
	assert_true(rig->net->congested);
	for (size_t i = 0; i < 39; i++) {
		driver_run(rig->driver);
		host_gets(i, mixed_size(i));
	}
	host_gets_nothing();
}

static void frames_that_were_read_ahead_do_not_reach_the_next_driver(UNUSED void **state)
{
	start(tap, UINT64_MAX);
	for (size_t i = 0; i < 8; i++)
		host_sends(i, 60);
	rig_add_buffers(rig, 5, BUFFER_BYTES);
	driver_run(rig->driver);
	assert_int_equal(recv(rig->config.fd, got, 1, MSG_PEEK), -1);
	driver_activate(rig->driver, 0);
	rig_add_buffers(rig, 5, BUFFER_BYTES);
	host_sends(9, 60);
	guest_gets(9, 60);
}

static void a_frame_that_can_never_fit_is_dropped(UNUSED void **state)
{
	static const uint64_t features[] = { 0, RIG_MERGEABLE };

	rig = rig_create(tap, false);
	for (size_t i = 0; i < ARRAY_SIZE(features); i++) {
		driver_activate(rig->driver, features[i]);
		rig_add_buffers(rig, VIRTQ_MAX_SIZE, 100);
		host_sends(1, features[i] ? 30000 : 89);
		host_sends(2, 88);
		guest_gets(2, 88);
		assert_int_equal(rig->net->counters.rx_fails, i + 1);
	}
}

static void malformed_frames_are_dropped_and_a_tiny_buffer_needs_a_reset(UNUSED void **state)
{
	start(tap, RIG_MERGEABLE);
	assert_true(rig_transmit(rig, pattern, ETH_HLEN - 1));
	assert_true(rig_transmit(rig, pattern, NET_MAX_FRAME + 1));
	host_gets_nothing();
	assert_int_equal(rig->net->counters.tx_malformed_frames, 2);

	rig_add_buffers(rig, 1, NET_HEADER_BYTES - 1);
	host_sends(1, 60);
	driver_run(rig->driver);
	assert_true(driver_needs_reset(rig->driver));
	driver_activate(rig->driver, RIG_MERGEABLE);
	rig_add_buffers(rig, 1, BUFFER_BYTES);
	guest_gets(1, 60);
}

static void a_slow_reader_loses_nothing(void **state)
{
	struct vring_used_elem used;
	size_t sent = 0;

	start(*(struct vmm_net *)*state, UINT64_MAX);
	while (rig_transmit(rig, pattern + sent, 20000))
		assert_true(++sent < 1000);
	rig_add_buffers(rig, 1, BUFFER_BYTES);
	host_sends(1, 60);
	guest_gets(1, 60);
	for (size_t i = 0; i <= sent; i++) {
		driver_run(rig->driver);
		host_gets(i, 20000);
	}
	assert_true(driver_take(rig->driver, NET_TX_QUEUE, &used, 0));
	assert_int_equal(rig->net->counters.tx_packets_count, sent + 1);
}

static void a_closed_peer_is_survived(void **state)
{
	unsigned lines;

	start(*(struct vmm_net *)*state, UINT64_MAX);
	lines = rig->driver->log_lines;
	host_sends(1, 60);
	fd_close(&rig->peer);
	driver_run(rig->driver);
	rig_add_buffers(rig, 4, BUFFER_BYTES);
	guest_gets(1, 60);
	for (size_t i = 0; i < 100; i++)
		assert_true(rig_transmit(rig, pattern, 60));
	assert_int_equal(rig->net->counters.tx_fails, 100);
	assert_int_equal(rig->driver->log_lines, lines + 1);
	assert_false(driver_needs_reset(rig->driver));
}

static void limiters_hold_frames_until_they_change(UNUSED void **state)
{
	start((struct vmm_net){ .rx_rate_limiter = two_an_hour, .tx_rate_limiter = two_an_hour }, UINT64_MAX);
	rig_add_buffers(rig, 8, BUFFER_BYTES);
	for (size_t i = 0; i < 3; i++) {
		host_sends(i, 60);
		assert_int_equal(rig_transmit(rig, pattern + i, 60), i < 2);
	}
	for (size_t i = 0; i < 2; i++) {
		guest_gets(i, 60);
		host_gets(i, 60);
	}
	assert_int_equal(rig_receive(rig, got), 0);
	throttle_configure(&rig->net->rx_throttle, &(struct vmm_rate_limiter){ 0 });
	guest_gets(2, 60);
	host_gets_nothing();
	throttle_configure(&rig->net->tx_throttle, &(struct vmm_rate_limiter){ 0 });
	driver_run(rig->driver);
	host_gets(2, 60);
}

static void a_paused_device_leaves_memory_alone_and_goes_on_after_a_restore(UNUSED void **state)
{
	struct net *fresh;

	start(tap, UINT64_MAX);
	rig_add_buffers(rig, 8, BUFFER_BYTES);
	host_sends(1, 5000);
	guest_gets(1, 5000);
	driver_pause(rig->driver);
	host_sends(2, 5000);
	assert_int_equal(rig_receive(rig, got), 0);
	assert_int_equal(net_create(&rig->config, NULL, &rig->driver->host, &fresh, NULL), 0);
	assert_int_equal(driver_migrate(rig->driver, &fresh->virtio, NULL), 0);
	assert_int_equal(rig_receive(rig, got), 0);
	driver_resume(rig->driver);
	guest_gets(2, 5000);
}

static void a_stream_may_arrive_byte_by_byte(UNUSED void **state)
{
	static const char bytes[] = "\0\0\0\0"
				    "\0\0\0\x10"
				    "0123456789abcdef";

	start(stream, UINT64_MAX);
	rig_add_buffers(rig, 1, BUFFER_BYTES);
	for (size_t i = 0; i < sizeof(bytes) - 1; i++) {
		assert_int_equal(rig_receive(rig, got), 0);
		assert_int_equal(write(rig->peer, bytes + i, 1), 1);
	}
	assert_int_equal(rig_receive(rig, got), 16);
	assert_memory_equal(got, bytes + 8, 16);

	assert_int_equal(write(rig->peer, "\x7f\0\0\0", 4), 4);
	driver_run(rig->driver);
	assert_non_null(strstr(rig->driver->last_log, "is gone"));
}

/* Plays a guest that rewrites its buffer while the filter looks. */
static bool allow_even_lengths(void *context, const uint8_t *frame, size_t length)
{
	assert_ptr_equal(context, pattern);
	memset(driver_host(rig->driver, rig->tx_buffer), 0, NET_HEADER_BYTES + length);
	assert_memory_equal(frame, pattern, length);
	return length % 2 == 0;
}

static void the_filter_judges_the_copy_that_is_sent(UNUSED void **state)
{
	start((struct vmm_net){ .backend = VMM_NET_STREAM, .filter = allow_even_lengths, .filter_context = pattern },
	      0);
	assert_true(rig_transmit(rig, pattern, 1001));
	assert_true(rig_transmit(rig, pattern, 1000));
	host_gets(0, 1000);
	host_gets_nothing();
	assert_int_equal(rig->net->counters.tx_filtered_frames, 1);
}

/* Drops odd lengths both ways, answers those from the guest, and turns a frame of pattern into one of pattern + 1. */
static bool inspect_and_answer(UNUSED void *context, struct vmm_frame *frame)
{
	memcpy(frame->bytes, pattern + 1, frame->length);
	if (frame->from_guest) {
		memcpy(frame->reply, pattern + 2, frame->length);
		frame->reply_length = frame->length;
	}
	return frame->length % 2 == 0;
}

static void an_inspector_changes_drops_and_answers(UNUSED void **state)
{
	start((struct vmm_net){ .backend = VMM_NET_STREAM, .inspect = inspect_and_answer }, 0);
	rig_add_buffers(rig, 3, BUFFER_BYTES);
	assert_true(rig_transmit(rig, pattern, 1000));
	host_gets(1, 1000);
	assert_true(rig_transmit(rig, pattern, 1001));
	host_gets_nothing();
	guest_gets(2, 1001);
	host_sends(0, 501);
	host_sends(0, 500);
	guest_gets(1, 500);
}

static void replies_that_the_guest_leaves_waiting_are_bounded(UNUSED void **state)
{
	start((struct vmm_net){ .backend = VMM_NET_STREAM, .inspect = inspect_and_answer }, 0);
	for (int i = 0; i < 100; i++)
		assert_true(rig_transmit(rig, pattern, 1019));
	host_sends(0, 500);
	rig_add_buffers(rig, 1, BUFFER_BYTES);
	for (int i = 0; i < 64; i++)
		guest_gets(2, 1019);
	guest_gets(1, 500);
}

static void descriptors_of_the_wrong_kind_are_refused(UNUSED void **state)
{
	struct vmm_error error;

	start(tap, 0);
	assert_int_equal(net_tap_adopt(rig->peer, &error), -EINVAL);
	assert_non_null(strstr(error.message, "is not a tap"));
	assert_int_equal(net_stream_adopt(rig->peer, &error), -EINVAL);
	assert_non_null(strstr(error.message, "is not a stream socket"));
}

#define TEST(name) cmocka_unit_test_teardown(name, finish)
#define ON(backend, test)                                                                                              \
	{                                                                                                              \
#test " on a " #backend, test, NULL, finish, (void *)&(backend)                                        \
	}
#define ON_BOTH(test) ON(tap, test), ON(stream, test)

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(mac_addresses_are_parsed_strictly),
		TEST(the_driver_is_offered_what_was_configured),
		ON_BOTH(frames_of_every_size_cross),
		TEST(a_chain_may_be_split_anywhere),
		TEST(bulk_traffic_is_not_copied),
		ON_BOTH(frames_wait_for_buffers_and_keep_their_order),
		ON_BOTH(a_burst_beyond_the_budget_arrives_whole),
		ON_BOTH(bursts_of_mixed_sizes_keep_their_order),
		TEST(a_burst_survives_a_tap_that_fills_up_within_it),
		TEST(frames_that_were_read_ahead_do_not_reach_the_next_driver),
		TEST(a_frame_that_can_never_fit_is_dropped),
		TEST(malformed_frames_are_dropped_and_a_tiny_buffer_needs_a_reset),
		ON_BOTH(a_slow_reader_loses_nothing),
		ON_BOTH(a_closed_peer_is_survived),
		TEST(limiters_hold_frames_until_they_change),
		TEST(a_paused_device_leaves_memory_alone_and_goes_on_after_a_restore),
		TEST(a_stream_may_arrive_byte_by_byte),
		TEST(the_filter_judges_the_copy_that_is_sent),
		TEST(an_inspector_changes_drops_and_answers),
		TEST(replies_that_the_guest_leaves_waiting_are_bounded),
		TEST(descriptors_of_the_wrong_kind_are_refused),
	};

	(void)signal(SIGPIPE, SIG_IGN);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i % 251 + i / 251);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
