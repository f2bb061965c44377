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
