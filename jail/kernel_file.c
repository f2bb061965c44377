#include "jail/kernel_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/fd.h"

char *kernel_file_read(int folder, const char *path, char *text, size_t size)
{
	AUTO_CLOSE int fd = openat(folder, path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	text[length < 0 ? 0 : length] = '\0';
	return text;
}
