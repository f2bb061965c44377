/* fault_handler SOCKET MEMORY_FILE: runs on the host and serves one VMM's page faults, as Firecracker's handlers do.
 * It prints "ready" once it listens, and then the handshake. Pages that the VMM has freed come back as zeros. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_WAITING = 128 };

static uint64_t base; /* the regions lie side by side, as they do in the file */
static uint8_t *removed;
static int memory, faults;

static void receive_handshake(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	char text[1024] = "";
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct iovec body = { text, sizeof(text) - 1 };
	struct msghdr message = {
		.msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)
	};
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1))
		err(1, "%s", path);
	dprintf(STDOUT_FILENO, "ready\n");
	if (recvmsg(accept(listener, NULL, NULL), &message, 0) <= 0 || !CMSG_FIRSTHDR(&message) || !strchr(text, ':'))
		errx(1, "no handshake");
	memcpy(&faults, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(faults));
	base = strtoull(strchr(text, ':') + 1, NULL, 10);
	dprintf(STDOUT_FILENO, "%s\n", text);
}

/* Returns 0 if a removal has to be read first. */
static int supply(uint64_t address)
{
	char page[PAGE] = "";
	struct uffdio_copy copy = { .dst = address, .src = (uintptr_t)page, .len = PAGE };

	if (!removed[(address - base) / PAGE] && pread(memory, page, PAGE, (off_t)(address - base)) != PAGE)
		err(1, "read");
	return !ioctl(faults, UFFDIO_COPY, &copy) || errno != EAGAIN;
}

int main(int argc, char **argv)
{
	uint64_t waiting[MAX_WAITING];
	size_t count = 0;

	memory = argc == 3 ? open(argv[2], O_RDONLY) : -1;
	if (memory < 0 || !(removed = calloc((size_t)lseek(memory, 0, SEEK_END) / PAGE, 1)))
		errx(2, "usage: fault_handler SOCKET MEMORY_FILE");
	receive_handshake(argv[1]);
	for (;;) {
		struct uffd_msg event;

		poll(&(struct pollfd){ faults, POLLIN, 0 }, 1, count ? 1 : -1);
		while (count < MAX_WAITING && read(faults, &event, sizeof(event)) > 0) {
			if (event.event == UFFD_EVENT_PAGEFAULT)
				waiting[count++] = event.arg.pagefault.address / PAGE * PAGE;
			else
				memset(removed + (event.arg.remove.start - base) / PAGE, 1,
				       (event.arg.remove.end - event.arg.remove.start) / PAGE);
		}
		while (count && supply(waiting[count - 1]))
			count--;
	}
}
