#include "base/fd_pass.h"

#include <string.h>
#include <sys/socket.h>

#include "base/fd.h"

union control {
	struct cmsghdr header;
	char room[CMSG_SPACE(FD_PASS_MAX * sizeof(int))];
};

ssize_t fd_pass_send(int socket, const void *bytes, size_t length, const int *fds, size_t count)
{
	union control control = { .header = { .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct iovec body = { (void *)bytes, length };
	struct msghdr message = { .msg_iov = &body, .msg_iovlen = 1, .msg_control = &control };
	size_t given = 0;

	while (given < count && fds[given] >= 0)
		given++;
	memcpy(CMSG_DATA(&control.header), fds, given * sizeof(int));
	control.header.cmsg_len = CMSG_LEN(given * sizeof(int));
	message.msg_controllen = given ? CMSG_SPACE(given * sizeof(int)) : 0;
	return sendmsg(socket, &message, MSG_NOSIGNAL);
}

static ssize_t receive(int socket, void *bytes, size_t size, int *fds, size_t count, int flags)
{
	union control control;
	struct iovec body = { bytes, size };
	struct msghdr message = {
		.msg_iov = &body,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = CMSG_LEN(count * sizeof(int)),
	};
	ssize_t length = recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC);

	memset(fds, -1, count * sizeof(int));
	if (length >= 0 && message.msg_controllen && control.header.cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
	for (size_t i = 0; i < count && !length; i++)
		fd_close(&fds[i]);
	return length;
}

ssize_t fd_pass_receive(int socket, void *bytes, size_t size, int *fds, size_t count)
{
	return receive(socket, bytes, size, fds, count, 0);
}

ssize_t fd_pass_peek(int socket, void *bytes, size_t size, int *fds, size_t count)
{
	return receive(socket, bytes, size, fds, count, MSG_PEEK | MSG_DONTWAIT);
}
