#include "api/socket_file.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

void socket_file_note(struct socket_file *file, const char *path)
{
	struct stat status;

	file->path[0] = '\0';
	if (!path || lstat(path, &status) < 0)
		return;
	file->device = status.st_dev;
	file->inode = status.st_ino;
	snprintf(file->path, sizeof(file->path), "%s", path);
}

void socket_file_remove(const struct socket_file *file)
{
	struct stat status;

	if (*file->path && lstat(file->path, &status) == 0 && status.st_dev == file->device &&
	    status.st_ino == file->inode)
		unlink(file->path);
}
