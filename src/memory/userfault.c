#include "memory/userfault.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/fd_pass.h"
#include "base/unix_socket.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* Linux 6.5 */
#endif

#ifndef UFFD_FEATURE_WP_ASYNC
#define UFFD_FEATURE_WP_ASYNC (1 << 15) /* Linux 6.7 */
#endif

enum { RESTORING, COMMITTED, GIVEN_UP, LOST };

static int create_descriptor(struct vmm_error *error)
{
	const int flags = O_CLOEXEC | O_NONBLOCK;
	AUTO_CLOSE int device = open("/dev/userfaultfd", O_RDWR | O_CLOEXEC);
	int fd = device >= 0 ? ioctl(device, USERFAULTFD_IOC_NEW, flags) : (int)syscall(SYS_userfaultfd, flags);

	return fd < 0 ? error_errno(error, "cannot create a userfaultfd; give this user access to /dev/userfaultfd")
		      : fd;
}

static int register_ram(int fd, const struct memory *memory, struct vmm_error *error)
{
	/* The handler has to hear of the pages that the balloon frees, so as to supply zeros for them. */
	struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_EVENT_REMOVE };
	struct uffdio_register range = { { (uintptr_t)memory->ram, memory->ram_size },
					 UFFDIO_REGISTER_MODE_MISSING,
					 0 };

	if (ioctl(fd, UFFDIO_API, &api) < 0 || ioctl(fd, UFFDIO_REGISTER, &range) < 0)
		return error_errno(error, "cannot register guest memory with userfaultfd");
	return 0;
}

/* Both page sizes are in bytes, whatever the second one's name says. */
static size_t describe_ram(const struct memory *memory, char *text, size_t size)
{
	uint64_t page = memory->huge_pages == VMM_HUGE_PAGES_2M ? HUGE_PAGE_BYTES : PAGE_BYTES;
	size_t length = 0;

	for (uint32_t i = 0; i < memory->ram_region_count; i++) {
		const struct memory_region *region = &memory->regions[i];

		length += (size_t)snprintf(text + length, size - length,
					   "%c{\"base_host_virt_addr\":%" PRIuPTR ",\"size\":%" PRIu64
					   ",\"offset\":%td,\"page_size\":%" PRIu64 ",\"page_size_kib\":%" PRIu64 "}",
					   i ? ',' : '[', (uintptr_t)region->host, region->size,
					   region->host - memory->ram, page, page);
	}
	text[length] = ']';
	return length + 1;
}

static int send_handshake(const struct userfault *userfault, const struct memory *memory, struct vmm_error *error)
{
	char text[1024];

	if (fd_pass_send(userfault->socket, text, describe_ram(memory, text, sizeof(text)), &userfault->fd, 1) < 0)
		return error_errno(error, "cannot send to the page-fault handler");
	return 0;
}

/* A pidfd for the process at the other end, or -1. */
static int open_peer(int socket)
{
	struct ucred peer;
	int pidfd;

	if (!getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &(socklen_t){ sizeof(pidfd) }))
		return pidfd;
	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) < 0)
		return -1;
	return (int)syscall(SYS_pidfd_open, peer.pid, 0);
}

/* Returns false if we are told to stop first. */
static bool await(const struct userfault *userfault, int fd, short events)
{
	struct pollfd fds[] = { { userfault->stop, POLLIN, 0 }, { fd, events, 0 } };

	while (ppoll(fds, ARRAY_SIZE(fds), NULL, NULL) < 0) {
	}
	return !fds[0].revents;
}

/* Some handlers close the socket once they have the descriptor, and some listen in a process that then forks and
 * leaves. So it takes both signs to make a death. */
static void watch(struct thread *thread)
{
	struct userfault *userfault = CONTAINER_OF(thread, struct userfault, thread);
	uint32_t phase = RESTORING;

	if (!await(userfault, userfault->socket, 0) ||
	    (userfault->handler >= 0 && !await(userfault, userfault->handler, POLLIN)))
		return;
	if (atomic_compare_exchange_strong(&userfault->phase, &phase, GIVEN_UP)) {
		fd_close(&userfault->fd);
		return;
	}
	userfault->phase = LOST;
	userfault->lost(userfault);
}

int userfault_open(struct userfault *userfault, struct memory *memory, const char *path, struct thread_hook hook,
		   struct vmm_error *error)
{
	int result;

	userfault->fd = create_descriptor(error);
	if (userfault->fd < 0)
		return fd_take(&userfault->fd);
	userfault->stop = fd_event(error);
	if (userfault->stop < 0)
		return fd_take(&userfault->stop);
	userfault->socket = unix_connect(path, 0, error);
	if (userfault->socket < 0)
		return fd_take(&userfault->socket);
	userfault->handler = open_peer(userfault->socket);

	memory->backing = MEMORY_USERFAULT;
	userfault->thread = (struct thread){ .name = "vmm_uffd", .role = VMM_THREAD_WORKER, .run = watch };
	result = register_ram(userfault->fd, memory, error);
	if (!result)
		result = send_handshake(userfault, memory, error);
	if (!result)
		result = thread_spawn(&userfault->thread, hook, error);
	return result < 0 ? result : thread_await(&userfault->thread, error);
}

/* Linux leaves the neighbours alone in a range that may be write-protected. We protect nothing, so no fault waits. */
void userfault_map_singly(struct userfault *userfault, const struct memory *memory)
{
	struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_WP_ASYNC };
	struct uffdio_register range = { { (uintptr_t)memory->ram, memory->ram_size }, UFFDIO_REGISTER_MODE_WP, 0 };
	AUTO_CLOSE int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);

	if (fd >= 0 && !ioctl(fd, UFFDIO_API, &api) && !ioctl(fd, UFFDIO_REGISTER, &range))
		userfault->fd = fd_take(&fd);
}

int userfault_commit(struct userfault *userfault, struct vmm_error *error)
{
	uint32_t phase = RESTORING;

	if (!atomic_compare_exchange_strong(&userfault->phase, &phase, COMMITTED))
		return error_set(error, EPIPE, "the page-fault handler has died");
	return 0;
}

bool userfault_is_lost(const struct userfault *userfault)
{
	return userfault->phase == LOST;
}

void userfault_close(struct userfault *userfault)
{
	if (userfault->thread.spawned)
		fd_signal(userfault->stop);
	thread_join(&userfault->thread);
	fd_close(&userfault->stop);
	fd_close(&userfault->handler);
	fd_close(&userfault->socket);
	fd_close(&userfault->fd);
}
