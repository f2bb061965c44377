#include "process.h"

#include <dirent.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

int64_t proc_number(const char *path, const char *name)
{
	FILE *file = fopen(path, "re");
	char line[256];

	while (file && fgets(line, sizeof(line), file)) {
		if (!strncmp(line, name, strlen(name))) {
			fclose(file);
			return strtoll(line + strlen(name), NULL, 10);
		}
	}
	errx(1, "cannot find %s in %s", name, path);
}

int64_t proc_entries(const char *path)
{
	DIR *folder = opendir(path);
	int64_t count = 0;

	if (!folder)
		err(1, "%s", path);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

void allow_many_descriptors(void)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}
