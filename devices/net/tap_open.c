/* Getting a tap's descriptor, by its name or from the caller. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/fd.h"
#include "devices/net/backend.h"

#define TAP_FLAGS (IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)

/* A persistent tap keeps both settings from its last user. */
static int tap_prepare(int fd, const char *name, struct vmm_error *error)
{
	int header_bytes = NET_HEADER_BYTES;

	if (ioctl(fd, TUNSETVNETHDRSZ, &header_bytes) < 0 || ioctl(fd, TUNSETOFFLOAD, 0UL) < 0)
		return error_errno(error, "cannot set the tap \"%s\" up", name);
	return 0;
}

static int tap_refused(const char *name, int code, struct vmm_error *error)
{
	switch (code) {
	case EBUSY:
		return error_set(error, code, "the tap \"%s\" is in use; give each interface its own", name);
	case EINVAL:
		return error_set(error, code, "\"%s\" is another kind of device, or a tap with several queues", name);
	case EPERM:
		return error_set(error, code,
				 "the tap \"%s\" is absent or another user's; as root, run: ip tuntap add %s mode tap "
				 "user USER",
				 name, name);
	default:
		return error_set(error, code, "cannot open the tap \"%s\": %s", name, error_text(code));
	}
}

int net_tap_check_name(const char *name, struct vmm_error *error)
{
	size_t length = strlen(name);

	/* For an empty name or one with %d the kernel would pick another, which nobody could then find. */
	if (!length || length >= IFNAMSIZ || strpbrk(name, "/:% \t\n\v\f\r") || !strcmp(name, ".") ||
	    !strcmp(name, ".."))
		return error_set(error, EINVAL,
				 "\"%s\" cannot name a tap: use 1 to %d bytes without spaces, /, : or %%", name,
				 IFNAMSIZ - 1);
	return 0;
}

int net_tap_open(const char *name, struct vmm_error *error)
{
	struct ifreq request = { .ifr_flags = TAP_FLAGS };
	AUTO_CLOSE int fd = -1;
	int result = net_tap_check_name(name, error);

	if (result < 0)
		return result;
	memcpy(request.ifr_name, name, strlen(name));
	fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0)
		return error_errno(error, "cannot open /dev/net/tun for the tap \"%s\"", name);
	if (ioctl(fd, TUNSETIFF, &request) < 0)
		return tap_refused(name, error_number(), error);
	result = tap_prepare(fd, name, error);
	return result < 0 ? result : fd_take(&fd);
}

int net_tap_adopt(int fd, struct vmm_error *error)
{
	struct ifreq request = { 0 };
	int result;

	/* TUNGETIFF reports IFF_NOFILTER in the bit of IFF_NO_PI, so that one has to be taken on trust. */
	if (ioctl(fd, TUNGETIFF, &request) < 0 || (request.ifr_flags & TAP_FLAGS) != TAP_FLAGS)
		return error_set(error, EINVAL, "descriptor %d is not a tap with IFF_NO_PI and IFF_VNET_HDR", fd);
	result = tap_prepare(fd, request.ifr_name, error);
	return result < 0 ? result : net_backend_adopt(fd, error);
}
