#include "base/socket_file.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

sigset_t socket_file_hold_signals(void)
{
	sigset_t held, earlier;

	sigfillset(&held);
	sigdelset(&held, SIGSYS); /* blocked, these two kill without a word */
	sigdelset(&held, SIGSEGV);
	pthread_sigmask(SIG_BLOCK, &held, &earlier);
	return earlier;
}

void socket_file_release_signals(const sigset_t *earlier)
{
	pthread_sigmask(SIG_SETMASK, earlier, NULL);
}

bool socket_file_note(struct socket_file *file, const char *path)
{
	struct stat status;

	file->path[0] = '\0';
	if (!path || lstat(path, &status) < 0)
		return !path;
	file->device = status.st_dev;
	file->inode = status.st_ino;
	snprintf(file->path, sizeof(file->path), "%s", path);
	return true;
}

bool socket_file_is_at(const struct socket_file *file, const char *path)
{
	struct stat status;

	return *file->path && lstat(path, &status) == 0 && status.st_dev == file->device &&
	       status.st_ino == file->inode;
}

void socket_file_remove(const struct socket_file *file)
{
	if (socket_file_is_at(file, file->path))
		unlink(file->path);
}
