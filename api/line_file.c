#include "api/line_file.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Opened for reading too, a FIFO keeps its lines until a reader comes, and outlives one that leaves. */
int line_file_open(const char *path, struct vmm_error *error)
{
	int fd = open(path, O_RDWR | O_CREAT | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0666);

	return fd < 0 ? error_errno(error, "cannot open \"%s\"", path) : fd;
}

/* A write that meets the limit on a file's size is only cut short. It is the next one that raises SIGXFSZ. */
bool line_file_append(int fd, const char *line, size_t length, _Atomic size_t *stray)
{
	ssize_t written = *stray ? -1 : write(fd, line, length);

	if (written <= 0)
		return false;
	if ((size_t)written == length)
		return true;
	*stray = (size_t)written;
	written = write(fd, line + written, length - (size_t)written);
	if (written > 0)
		*stray += (size_t)written;
	return atomic_compare_exchange_strong(stray, &length, 0);
}

/* If another process has appended to the file since, its lines are worth more than a tidy file. */
void line_file_take_back(int fd, _Atomic size_t *stray)
{
	struct stat status;
	off_t end;

	if (!*stray)
		return;
	end = lseek(fd, 0, SEEK_CUR);
	if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == end)
		(void)!ftruncate(fd, end - (off_t)*stray);
	*stray = 0;
}

/* A pipe takes part of a write that is longer than a page, so the room is reckoned first. It counts in pages, which
 * it fills unevenly; but any two neighbours hold a page's worth, save for the first and the last. */
static bool has_room(int fd, size_t length)
{
	int capacity = fcntl(fd, F_GETPIPE_SZ);
	int queued;

	if (capacity < 0)
		return true;
	if (ioctl(fd, FIONREAD, &queued) < 0)
		return false;
	return (queued ? 2 * align_down((uint64_t)queued, PAGE_BYTES) + 2 * PAGE_BYTES : 0) + length <=
	       (uint64_t)capacity;
}

bool line_file_write(int fd, const char *line, size_t length, _Atomic size_t *stray)
{
	bool whole;

	line_file_take_back(fd, stray);
	whole = has_room(fd, length) && line_file_append(fd, line, length, stray);
	line_file_take_back(fd, stray);
	return whole;
}
