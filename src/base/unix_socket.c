#include "base/unix_socket.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"

int unix_address(const char *path, struct sockaddr_un *address, struct vmm_error *error)
{
	size_t length = strlen(path);

	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	if (!length)
		return error_set(error, EINVAL, "a socket's path cannot be empty");
	if (length >= sizeof(address->sun_path))
		return error_set(error, ENAMETOOLONG, "a socket's path can have at most %zu bytes, and \"%s\" has %zu",
				 sizeof(address->sun_path) - 1, path, length);
	memcpy(address->sun_path, path, length);
	return 0;
}

int unix_connect(const char *path, int flags, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	struct sockaddr_un address;
	int result = unix_address(path, &address, error);

	if (result < 0)
		return result;
	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
	if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return error_errno(error, "cannot connect to \"%s\"", path);
	return fd_take(&fd);
}

static int remove_if_stale(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int probe = -1;
	struct stat status;

	if (lstat(path, &status) < 0)
		return 0;
	if (!S_ISSOCK(status.st_mode))
		return error_set(error, EEXIST, "cannot listen on \"%s\": it exists and is not a socket", path);
	probe = unix_connect(path, SOCK_NONBLOCK, error);
	if (probe >= 0 || probe == -EAGAIN)
		return error_set(error, EADDRINUSE, "\"%s\" is in use by a running process; choose another path", path);
	if (probe != -ECONNREFUSED)
		return probe;
	return unlink(path) < 0 ? error_errno(error, "cannot remove the stale socket \"%s\"", path) : 0;
}

/* Gives the address a passing name in the same folder, if one fits. */
static bool name_aside(struct sockaddr_un *address)
{
	char *slash = strrchr(address->sun_path, '/');
	size_t folder = slash ? (size_t)(slash + 1 - address->sun_path) : 0;
	char name[16];
	size_t size = (size_t)snprintf(name, sizeof(name), ".%08x", (uint32_t)clock_now()) + 1;

	if (!range_fits(folder, size, sizeof(address->sun_path)))
		return false;
	memcpy(address->sun_path + folder, name, size);
	return true;
}

/* A client that connects between bind and listen is refused, so the path is linked to a socket that already listens. */
int unix_listen(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	struct sockaddr_un address;
	bool aside;
	int result = unix_address(path, &address, error);

	if (!result)
		result = remove_if_stale(path, error);
	if (result < 0)
		return result;

	aside = name_aside(&address);
	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return error_errno(error, "cannot listen on \"%s\"", path);
	if (listen(fd, SOMAXCONN) < 0 || (aside && link(address.sun_path, path) < 0))
		result = error_errno(error, "cannot listen on \"%s\"", path);
	if (aside || result < 0)
		unlink(address.sun_path);
	return result < 0 ? result : fd_take(&fd);
}

pid_t unix_peer(int connection)
{
	struct ucred peer = { 0 };

	getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
	return peer.pid;
}
