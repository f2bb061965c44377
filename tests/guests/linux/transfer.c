/* transfer send|receive ADDRESS PORT BYTES: moves a known pattern over TCP. Receiving checks it, and its length. */
#include <arpa/inet.h>
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Big-endian 32-bit counts from 0, over and over. A prime number of them lines up with no buffer on the way. */
#define WORDS 65521

static uint32_t pattern[WORDS];
static char received[sizeof(pattern)];

int main(int argc, char **argv)
{
	struct sockaddr_in peer = { .sin_family = AF_INET };
	int connection = socket(AF_INET, SOCK_STREAM, 0);
	size_t total;

	if (argc != 5 || inet_pton(AF_INET, argv[2], &peer.sin_addr) != 1)
		errx(2, "usage: transfer send|receive ADDRESS PORT BYTES");
	peer.sin_port = htons((uint16_t)strtoul(argv[3], NULL, 10));
	total = strtoul(argv[4], NULL, 10);
	for (uint32_t i = 0; i < WORDS; i++)
		pattern[i] = htonl(i);
	if (connect(connection, (struct sockaddr *)&peer, sizeof(peer)) < 0)
		err(1, "connect");

	for (size_t done = 0; done < total;) {
		const char *expected = (char *)pattern + done % sizeof(pattern);
		size_t length = sizeof(pattern) - done % sizeof(pattern);
		int sending = !strcmp(argv[1], "send");
		ssize_t moved;

		if (length > total - done)
			length = total - done;
		moved = sending ? write(connection, expected, length) : read(connection, received, length);
		if (moved <= 0)
			err(1, "stopped after %zu bytes", done);
		if (!sending && memcmp(received, expected, (size_t)moved) != 0)
			errx(1, "wrong bytes after %zu", done);
		done += (size_t)moved;
	}
	shutdown(connection, SHUT_WR);
	if (read(connection, received, 1) != 0)
		errx(1, "the connection did not end cleanly");
	return 0;
}
