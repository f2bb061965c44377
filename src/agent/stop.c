#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/clock.h"

#define LOOK_AGAIN_US 10000
#define KILL_WAIT_NS (5 * NS_PER_S)

/* Returns how many processes there are. The kernel's threads and zombies have no executable, and do not count. */
static size_t signal_others(int signal)
{
	DIR *processes = opendir("/proc");
	const struct dirent *entry;
	struct stat agent, other;
	size_t count = 0;

	if (!processes)
		return 0;
	while (!stat("/proc/self/exe", &agent) && (entry = readdir(processes))) {
		pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
		char executable[32];

		snprintf(executable, sizeof(executable), "%d/exe", pid);
		if (pid > 1 && !fstatat(dirfd(processes), executable, &other, 0) &&
		    (other.st_dev != agent.st_dev || other.st_ino != agent.st_ino))
			count += !kill(pid, signal);
	}
	closedir(processes);
	return count;
}

void stop_processes(uint32_t grace_ms)
{
	uint64_t grace_end = clock_now() + grace_ms * NS_PER_MS;

	signal_others(SIGTERM);
	while (clock_now() < grace_end && signal_others(0))
		usleep(LOOK_AGAIN_US);
	while (clock_now() < grace_end + KILL_WAIT_NS && signal_others(SIGKILL))
		usleep(LOOK_AGAIN_US);
}
