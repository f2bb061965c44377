/* Finding the devices that the host has added to a clone. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/mounts.h"
#include "base/fd.h"

static bool has_driver(int place)
{
	char path[64];

	snprintf(path, sizeof(path), "/sys/bus/platform/devices/virtio-mmio.%d/driver", place);
	return !access(path, F_OK);
}

/* The host fills the places in order, so the first that stays empty is the last to try. */
void devices_probe(void)
{
	AUTO_CLOSE int probe = open("/sys/bus/platform/drivers_probe", O_WRONLY | O_CLOEXEC);

	for (int place = 0; place < VMM_MAX_DEVICES; place++)
		if (!has_driver(place) && (dprintf(probe, "virtio-mmio.%d", place) < 0 || !has_driver(place)))
			return;
}

static bool has_serial(int disks, const char *name, const char *id)
{
	char path[NAME_MAX + sizeof("/serial")];
	char serial[MOUNT_ID_BYTES] = "";
	AUTO_CLOSE int fd = -1;

	snprintf(path, sizeof(path), "%s/serial", name);
	fd = openat(disks, path, O_RDONLY | O_CLOEXEC);
	return fd >= 0 && read(fd, serial, sizeof(serial) - 1) > 0 && !strcmp(serial, id);
}

bool devices_find_drive(const char *id, char path[DEVICE_PATH_BYTES])
{
	DIR *disks = opendir("/sys/block");
	const struct dirent *entry;
	bool found = false;

	if (!disks)
		return false;
	while (!found && (entry = readdir(disks))) {
		found = !strncmp(entry->d_name, "vd", strlen("vd")) && has_serial(dirfd(disks), entry->d_name, id);
		snprintf(path, DEVICE_PATH_BYTES, "/dev/%.8s", entry->d_name);
	}
	closedir(disks);
	return found;
}
