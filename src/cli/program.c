#include "cli/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool program_find(const char *name, char path[PATH_MAX])
{
	*path = '\0';
	for (const char *folders = getenv("PATH"); folders && *folders; folders += strspn(folders, ":")) {
		size_t length = strcspn(folders, ":");
		struct stat status;

		snprintf(path, PATH_MAX, "%.*s/%s", (int)length, folders, name);
		if (!stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK))
			return true;
		folders += length;
	}
	return false;
}
