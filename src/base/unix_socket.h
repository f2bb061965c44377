/* Unix stream sockets with a path. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "base/error.h"

/* Fills *address, or fails with a message that names the limit on the path's length. */
int unix_address(const char *path, struct sockaddr_un *address, struct vmm_error *error);

/* Returns a non-blocking listener that accepts connections from the moment at which path exists. A socket that a
 * dead process left there is replaced; a live one, or any other file, is refused. The caller unlinks path. */
int unix_listen(const char *path, struct vmm_error *error);

/* Returns a connected socket. flags is 0 or SOCK_NONBLOCK, with which a full backlog gives -EAGAIN. */
int unix_connect(const char *path, int flags, struct vmm_error *error);

/* The process at the other end of a connection, or 0 if that is not known. */
pid_t unix_peer(int connection);
