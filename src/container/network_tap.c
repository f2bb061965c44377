#include <fcntl.h>
#include <linux/if_tun.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/fd.h"
#include "container/network.h"

/* Not if_nametoindex: asked for a name that is missing, the kernel runs modprobe twice. */
bool network_has_tap(void)
{
	struct if_nameindex *links = if_nameindex();
	bool found = false;

	for (const struct if_nameindex *link = links; link && link->if_name; link++)
		found |= !strcmp(link->if_name, NETWORK_TAP);
	if (links)
		if_freenameindex(links);
	return found;
}

/* If this fails, the library makes the tap or says why it cannot. */
void network_make_lasting_tap(void)
{
	AUTO_CLOSE int fd = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
	struct ifreq request = { .ifr_name = NETWORK_TAP, .ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR };

	if (!ioctl(fd, TUNSETIFF, &request))
		ioctl(fd, TUNSETPERSIST, 1UL);
}
