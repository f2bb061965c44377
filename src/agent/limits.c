/*
 * Limits and sysctls as a process finds them under Docker, on a host of today. The kernel's own defaults are older, or
 * are fractions of a memory that is small here.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

#define MOST_FILES 1048576
#define MOST_PENDING_SIGNALS 65536

void limits_set(void)
{
	static const char *const sysctls[] = {
		"fs.file-max=9223372036854775807",
		"kernel.pid_max=4194304",
		"kernel.threads-max=262144",
		"net.ipv4.ip_unprivileged_port_start=0",
		"net.ipv4.ping_group_range=0 2147483647",
		"vm.max_map_count=1048576",
	};
	AUTO_CLOSE int fd = open("/proc/cmdline", O_RDONLY | O_CLOEXEC);
	char command_line[4 * KIB] = "";

	/* The kernel has applied any sysctl.NAME=VALUE that the user gave it. */
	(void)!read(fd, command_line, sizeof(command_line) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(sysctls); i++)
		if (!memmem(command_line, strlen(command_line), sysctls[i], strcspn(sysctls[i], "=")))
			knob_set_sysctl(sysctls[i]);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ MOST_FILES, MOST_FILES });
	setrlimit(RLIMIT_NPROC, &(struct rlimit){ RLIM_INFINITY, RLIM_INFINITY });
	setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){ MOST_PENDING_SIGNALS, MOST_PENDING_SIGNALS });
}
