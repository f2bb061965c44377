/* The network device on either backend. A socket of packets stands in for the tap. */
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "devices/net/net.h"
#include "tests/fuzz/support/device.h"

static int ends[2] = { -1, -1 }; /* the device's and the host's */

static bool is_stream(const struct fuzz *fuzz)
{
	return fuzz->variant & 1;
}

static bool filter(UNUSED void *context, const uint8_t *frame, size_t length)
{
	FUZZ_CHECK(length >= ETH_HLEN && length <= NET_MAX_FRAME);
	return (frame[0] ^ frame[length - 1]) % 4 != 1;
}

static struct virtio_device *create(struct fuzz *fuzz)
{
	struct vmm_net config = { .iface_id = "eth0", .backend = is_stream(fuzz) ? VMM_NET_STREAM : VMM_NET_TAP_FD };
	struct net *net;

	if (ends[0] < 0)
		FUZZ_CHECK(!socketpair(AF_UNIX, (is_stream(fuzz) ? SOCK_STREAM : SOCK_SEQPACKET) | SOCK_NONBLOCK, 0,
				       ends));
	config.fd = ends[0];
	config.filter = fuzz->variant & 2 ? filter : NULL;
	config.guest_mac = fuzz->variant & 4 ? "06:00:00:00:00:01" : NULL;
	config.mtu = fuzz->variant & 8 ? 9000 : 0;
	config.rx_rate_limiter = fuzz_rate_limiter(&fuzz->input);
	config.tx_rate_limiter = fuzz_rate_limiter(&fuzz->input);
	FUZZ_CHECK(net_create(&config, NULL, &fuzz->driver->host, &net, NULL) == 0);
	return &net->virtio;
}

static uint32_t any_length(struct input *input)
{
	static const uint32_t lengths[] = { 1526, 72, NET_HEADER_BYTES, 9026, NET_MAX_FRAME, NET_MAX_PACKET };

	return (uint32_t)input_mostly(input, lengths[input_below(input, ARRAY_SIZE(lengths))]);
}

static void compose(struct fuzz *fuzz, uint32_t queue, struct fuzz_request *request)
{
	if (queue == NET_RX_QUEUE) {
		request->writable = any_length(&fuzz->input);
	} else {
		request->readable = any_length(&fuzz->input);
		input_fill(&fuzz->input, request->bytes + NET_HEADER_BYTES, 1);
	}
}

static void act(struct fuzz *fuzz)
{
	static uint8_t data[2 * NET_MAX_PACKET];
	uint32_t length = any_length(&fuzz->input);
	uint32_t prefix = htonl(length);

	switch (input_below(&fuzz->input, 16)) {
	case 0 ... 10:
		memcpy(data, &prefix, sizeof(prefix));
		send(ends[1], data, min_u64(length + (is_stream(fuzz) ? sizeof(prefix) : 0), sizeof(data)), 0);
		break;
	case 11 ... 14:
		while (recv(ends[1], data, sizeof(data), 0) > 0)
			continue;
		break;
	default:
		shutdown(ends[1], (int)input_below(&fuzz->input, SHUT_RDWR + 1));
	}
}

static void finish(UNUSED struct fuzz *fuzz)
{
	fd_close(&ends[0]);
	fd_close(&ends[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fuzz_target target = { .create = create, .compose = compose, .act = act, .finish = finish };

	return fuzz_device(&target, data, size);
}
