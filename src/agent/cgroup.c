/* A process can leave its process group and its session, but not its cgroup, unless it means to. */
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/clock.h"
#include "base/fd.h"

#define KILL_WAIT_MS 5000 /* a process that waits for a device may never die */

static char path[sizeof(CGROUP_TOP "/") + NAME_MAX];
static int directory = -1;
static int events = -1;

int cgroup_make(const char *name)
{
	cgroup_remove();
	snprintf(path, sizeof(path), CGROUP_TOP "/%s", name);
	if (mkdir(path, 0755) < 0)
		return -1;
	directory = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	events = openat(directory, "cgroup.events", O_RDONLY | O_CLOEXEC);
	return directory;
}

int cgroup_directory(void)
{
	char name[32];

	if (*path)
		return directory;
	snprintf(name, sizeof(name), "vmm-%lx", clock_now());
	return cgroup_make(name);
}

int cgroup_watch(void)
{
	char text[sizeof("populated 1")] = "";

	return pread(events, text, sizeof(text) - 1, 0) > 0 && !strcmp(text, "populated 1") ? events : -1;
}

void cgroup_kill(void)
{
	AUTO_CLOSE int fd = openat(directory, "cgroup.kill", O_WRONLY | O_CLOEXEC);

	if (cgroup_watch() < 0 || write(fd, "1", 1) < 0)
		return;
	while (cgroup_watch() >= 0 && poll(&(struct pollfd){ events, POLLPRI, 0 }, 1, KILL_WAIT_MS) > 0)
		;
	/* Some kernels kill every process that is born into a cgroup that was killed once. */
	cgroup_remove();
}

static int remove_if_empty(const char *name, UNUSED const struct stat *status, int type, UNUSED struct FTW *place)
{
	if (type == FTW_DP)
		rmdir(name);
	return 0;
}

void cgroup_remove(void)
{
	/* A container may have made cgroups inside its own. */
	if (directory >= 0 && rmdir(path) < 0 && cgroup_watch() < 0)
		nftw(path, remove_if_empty, 8, FTW_DEPTH | FTW_PHYS);
	*path = '\0';
	fd_close(&directory);
	fd_close(&events);
}
