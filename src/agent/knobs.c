#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

bool knob_write(int folder, const char *name, const char *text)
{
	AUTO_CLOSE int fd = openat(folder, name, O_WRONLY | O_CLOEXEC);

	return fd >= 0 && write(fd, text, strlen(text)) >= 0;
}

bool knob_set_oom_score(const char *score)
{
	return knob_write(AT_FDCWD, "/proc/self/oom_score_adj", score);
}

bool knob_set_sysctl(const char *line)
{
	const char *value = line + strcspn(line, "=");
	bool has_dots = line[strcspn(line, "./")] == '.';
	AUTO_CLOSE int fd = -1;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "/proc/sys/%.*s", (int)(value - line), line);
	/* As in sysctl.d(5): with dots between the parts, a slash stands for a dot in a name. */
	for (char *c = path + strlen("/proc/sys/"); has_dots && *c; c++)
		if (*c == '.' || *c == '/')
			*c ^= '.' ^ '/';
	fd = open(path, O_WRONLY | O_CLOEXEC);
	return *value && fd >= 0 && dprintf(fd, "%s\n", value + 1) >= 0;
}
