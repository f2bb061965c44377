/*
 * lossy DECOY REAL: a bad link, for a kernel with neither netem nor taps. Goes into the background, and prints its id.
 *
 * What the guest sends on the interface DECOY is sent again on REAL. The answers come in on REAL for another MAC
 * address, so the guest ignores them, and they are given to it through the loopback device. In each direction frames
 * are lost, repeated and delayed in a fixed rhythm.
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct direction {
	int from;
	int to;
	unsigned char type; /* of the frames to relay */
	unsigned int count;
	size_t delayed_length;
	char delayed[ETH_FRAME_LEN];
};

static int open_link(const char *name)
{
	struct sockaddr_ll link = { AF_PACKET, htons(ETH_P_ALL), .sll_ifindex = (int)if_nametoindex(name) };
	int fd = socket(AF_PACKET, SOCK_RAW, 0);

	if (bind(fd, (struct sockaddr *)&link, sizeof(link)) < 0)
		err(1, "cannot open %s", name);
	return fd;
}

static void put(const struct direction *direction, const char *frame, size_t length)
{
	if (length && write(direction->to, frame, length) < 0)
		err(1, "cannot send");
}

static void relay(struct direction *direction)
{
	struct sockaddr_ll source = { 0 };
	socklen_t size = sizeof(source);
	char frame[ETH_FRAME_LEN];
	ssize_t length = recvfrom(direction->from, frame, sizeof(frame), 0, (struct sockaddr *)&source, &size);

	if (length < ETH_HLEN || source.sll_pkttype != direction->type || ++direction->count % 11 == 0)
		return;
	memset(frame, 0, ETH_ALEN); /* the loopback device's address */
	if (direction->count % 7 == 0) {
		memcpy(direction->delayed, frame, (size_t)length);
		direction->delayed_length = (size_t)length;
		return;
	}
	put(direction, frame, (size_t)length);
	if (direction->count % 3 == 0)
		put(direction, frame, (size_t)length);
	put(direction, direction->delayed, direction->delayed_length);
	direction->delayed_length = 0;
}

int main(int argc, char **argv)
{
	struct direction out = { .type = PACKET_OUTGOING };
	struct direction in = { .type = PACKET_OTHERHOST };
	struct pollfd waits[2] = { { .events = POLLIN }, { .events = POLLIN } };

	if (argc != 3)
		errx(2, "usage: lossy DECOY REAL");
	waits[0].fd = out.from = open_link(argv[1]);
	waits[1].fd = in.from = out.to = open_link(argv[2]);
	in.to = open_link("lo");
	if (daemon(0, 1) < 0)
		err(1, "cannot go into the background");
	dprintf(STDOUT_FILENO, "%d\n", getpid());
	while (poll(waits, 2, -1) > 0) {
		if (waits[0].revents)
			relay(&out);
		if (waits[1].revents)
			relay(&in);
	}
	return 1;
}
