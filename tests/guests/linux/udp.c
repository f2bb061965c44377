/* `udp PORT` echoes datagrams on that port, from the background.
 * `udp ADDRESS PORT...` sends one to each port, and prints the reply or the error that comes back. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

union address {
	struct sockaddr any;
	struct sockaddr_in ipv4;
	struct sockaddr_in6 ipv6;
};

static char bytes[65536];

static int echo(uint16_t port)
{
	union address address = { .ipv4 = { .sin_family = AF_INET, .sin_port = port } };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	if (fd < 0 || bind(fd, &address.any, sizeof(address)) < 0 || daemon(0, 0) < 0)
		return 1;
	for (;;) {
		socklen_t size = sizeof(address);
		ssize_t length = recvfrom(fd, bytes, sizeof(bytes), 0, &address.any, &size);

		if (length >= 0)
			sendto(fd, bytes, (size_t)length, 0, &address.any, size);
	}
}

static int ask(const char *text, uint16_t port)
{
	union address address = { .ipv6 = { .sin6_family = AF_INET, .sin6_port = port } };
	int fd;

	if (inet_pton(AF_INET, text, &address.ipv4.sin_addr) != 1 &&
	    inet_pton(AF_INET6, text, &address.ipv6.sin6_addr) == 1)
		address.any.sa_family = AF_INET6;
	fd = socket(address.any.sa_family, SOCK_DGRAM, 0);
	if (fd < 0 || connect(fd, &address.any, sizeof(address)) < 0 || write(fd, "?", 1) < 0 ||
	    read(fd, bytes, sizeof(bytes) - 1) < 0)
		return puts(strerror(errno)) < 0;
	return puts(bytes) < 0;
}

static uint16_t parse_port(const char *text)
{
	return htons((uint16_t)strtoul(text, NULL, 10));
}

int main(int argc, char **argv)
{
	int status = argc == 2 ? echo(parse_port(argv[1])) : 0;

	for (int i = 2; i < argc; i++)
		status |= ask(argv[1], parse_port(argv[i]));
	return status;
}
