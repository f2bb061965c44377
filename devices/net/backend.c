#include "devices/net/backend.h"

#include <sys/ioctl.h>

#include "base/fd.h"

int net_backend_adopt(int fd, struct vmm_error *error)
{
	int on = 1;

	if (ioctl(fd, FIONBIO, &on) < 0)
		return error_errno(error, "cannot make descriptor %d non-blocking", fd);
	return fd_duplicate(fd, error);
}

void net_backend_destroy(struct net_backend *backend)
{
	if (backend && backend->ops->close)
		backend->ops->close(backend);
	free(backend);
}
