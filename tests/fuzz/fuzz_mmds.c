/* The metadata service's ARP and TCP behind the network device, with a guest that mostly follows its connections. */
#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "devices/net/net.h"
#include "tests/fuzz/support/device.h"

#define ADDRESS htonl(0xa9fe4d4d) /* 169.254.77.77 */
#define PORTS (VMM_MMDS_CONNECTIONS + 4)

static int tap[2] = { -1, -1 };
static int servers[PORTS];
static struct mmds_port *port;

/* For each of the guest's ports, what would follow the service's last segment. */
static struct tcp_segment answers[PORTS];

static struct virtio_device *create(struct fuzz *fuzz)
{
	struct vmm_net config = { .iface_id = "eth0", .backend = VMM_NET_TAP_FD };
	struct mmds *mmds;
	struct net *net;

	if (tap[0] < 0) {
		FUZZ_CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, tap) == 0);
		memset(servers, -1, sizeof(servers));
		memset(answers, 0, sizeof(answers));
	}
	config.fd = tap[0];
	FUZZ_CHECK(mmds_create(&fuzz->driver->loop, ADDRESS, &mmds, NULL) == 0);
	FUZZ_CHECK(net_create(&config, mmds, &fuzz->driver->host, &net, NULL) == 0);
	mmds_release(mmds);
	port = &net->mmds;
	return &net->virtio;
}

/* Most traffic is on few ports, so that connections get far. */
static uint32_t any_port(struct input *input)
{
	return input_below(input, input_one_in(input, 4) ? PORTS : 2);
}

static size_t compose_segment(struct input *input, uint8_t *frame, struct frame_route *route)
{
	static const uint8_t flags[] = { TH_ACK, TH_SYN, TH_ACK, TH_ACK | TH_FIN, TH_RST };
	static uint8_t payload[TCP_MAX_PAYLOAD - 4];
	uint32_t number = any_port(input);
	struct tcp_segment segment = answers[number];

	route->own_port = htons((uint16_t)number);
	segment.flags = flags[input_below(input, ARRAY_SIZE(flags))];
	segment.sequence -= (uint32_t)input_mostly(input, 0);
	segment.acknowledged -= (uint32_t)input_mostly(input, 0);
	segment.window = (uint16_t)input_mostly(input, UINT16_MAX);
	segment.mss = segment.flags == TH_SYN ? (uint16_t)input_mostly(input, TCP_MAX_PAYLOAD) : 0;
	return frame_build_tcp(frame, route, &segment,
			       (struct iovec){ payload, input_below(input, 3) * sizeof(payload) / 2 });
}

/* The service's own builders serve, with the two ends swapped. */
static void compose(struct fuzz *fuzz, uint32_t queue, struct fuzz_request *request)
{
	struct frame_route route = { .guest_address = ADDRESS, .guest_port = htons(80) };
	uint8_t *frame = request->bytes + NET_HEADER_BYTES;
	struct input *input = &fuzz->input;
	size_t length;

	if (queue == NET_RX_QUEUE) {
		request->writable = (uint32_t)input_mostly(input, NET_HEADER_BYTES + ETH_FRAME_LEN);
		return;
	}
	if (input_one_in(input, 16)) {
		length = frame_build_arp_reply(frame, &route);
		frame[ETH_HLEN + offsetof(struct arphdr, ar_op) + 1] = ARPOP_REQUEST;
	} else {
		length = compose_segment(input, frame, &route);
	}
	request->readable = (uint32_t)input_mostly(input, NET_HEADER_BYTES + length);
	while (input_one_in(input, 8)) {
		uint32_t place = input_below(input, FRAME_MAX_HEADERS);

		frame[place] = (uint8_t)input_number(input, 1);
	}
}

static void note_answer(const void *bytes, size_t length)
{
	struct iovec whole = { (void *)bytes, length };
	struct iov frame = { &whole, 1, length };
	struct tcp_segment segment;
	struct frame_route route;
	struct tcp_segment *answer;

	if (frame_parse(&frame, &route, &segment) != FRAME_TCP)
		return;
	answer = &answers[ntohs(route.own_port) % PORTS];
	answer->sequence = segment.acknowledged;
	answer->acknowledged = segment.sequence + (uint32_t)frame.length + !!(segment.flags & (TH_SYN | TH_FIN));
}

static void used(UNUSED struct fuzz *fuzz, uint32_t queue, const void *bytes, size_t length)
{
	if (queue == NET_RX_QUEUE && length > NET_HEADER_BYTES)
		note_answer((const uint8_t *)bytes + NET_HEADER_BYTES, length - NET_HEADER_BYTES);
}

/* Chance alone would seldom get through a handshake, so this makes one behind the rings' back. */
static void connect_port(uint32_t number)
{
	struct frame_route route = { .guest_address = ADDRESS,
				     .guest_port = htons(80),
				     .own_port = htons((uint16_t)number) };
	struct tcp_segment segment = { .flags = TH_SYN };
	uint8_t frame[ETH_FRAME_LEN];

	for (int round = 0; round < 2; round++) {
		struct iovec whole = { frame, frame_build_tcp(frame, &route, &segment, (struct iovec){ 0 }) };

		mmds_input(port, &(struct iov){ &whole, 1, whole.iov_len });
		note_answer(frame, mmds_output(port, frame));
		segment = answers[number];
		segment.flags = TH_ACK;
		segment.window = UINT16_MAX;
	}
}

static void act(struct fuzz *fuzz)
{
	static char data[3 * TCP_BUFFER_BYTES];
	uint32_t number = any_port(&fuzz->input);
	size_t length = input_one_in(&fuzz->input, 2) ? sizeof(data) : 10;
	int *server = &servers[number];

	if (*server < 0) {
		*server = mmds_open(port->mmds, NULL);
		FUZZ_CHECK(*server >= 0 || fd_take(server) == -EAGAIN);
		if (!input_one_in(&fuzz->input, 4))
			connect_port(number);
	} else if (input_one_in(&fuzz->input, 4)) {
		fd_close(server);
	} else if (input_one_in(&fuzz->input, 3)) {
		recv(*server, data, length, 0);
	} else {
		send(*server, data, length, 0);
	}
}

static void finish(UNUSED struct fuzz *fuzz)
{
	uint8_t packet[NET_HEADER_BYTES + ETH_HLEN + sizeof(struct iphdr)];
	const uint8_t *frame = packet + NET_HEADER_BYTES;

	/* No IPv4 packet for the service has reached the tap. */
	while (recv(tap[1], packet, sizeof(packet), 0) == sizeof(packet))
		FUZZ_CHECK(memcmp(frame + offsetof(struct ethhdr, h_proto), "\x08\0", 2) != 0 ||
			   memcmp(frame + ETH_HLEN + offsetof(struct iphdr, daddr), "\xa9\xfe\x4d\x4d", 4) != 0);
	for (size_t i = 0; i < PORTS; i++)
		fd_close(&servers[i]);
	fd_close(&tap[0]);
	fd_close(&tap[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { create, compose, used, act, finish };

	return fuzz_device(&target, data, size);
}
