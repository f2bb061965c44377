/* Passing descriptors over a Unix socket. */
#pragma once

#include <sys/types.h>

#define FD_PASS_MAX 40

/* Sends the bytes with the descriptors up to the first that is negative. Returns as sendmsg does. */
ssize_t fd_pass_send(int socket, const void *bytes, size_t length, const int *fds, size_t count);

/* Returns as recv does. A descriptor that did not come is -1. An empty message looks like the end of the
 * connection, so those that come with one are closed. */
ssize_t fd_pass_receive(int socket, void *bytes, size_t size, int *fds, size_t count);

/* The same, but it does not wait, and leaves the message where it is. */
ssize_t fd_pass_peek(int socket, void *bytes, size_t size, int *fds, size_t count);
