#include "sandbox/tail.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

#define PIPE_BYTES (64 * KIB)

int tail_open(struct tail *tail, struct vmm_error *error)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC) < 0)
		return error_errno(error, "cannot make a pipe");
	tail->fd = ends[0];
	fcntl(tail->fd, F_SETFL, O_NONBLOCK);
	return ends[1];
}

bool tail_read(struct tail *tail)
{
	const size_t half = TAIL_BYTES / 2;
	ssize_t count = 1;

	for (size_t total = 0; tail->fd >= 0 && count > 0 && total < PIPE_BYTES; total += (size_t)count) {
		if (tail->length > half) {
			memmove(tail->text, tail->text + tail->length - half, half);
			tail->length = half;
		}
		count = read(tail->fd, tail->text + tail->length, half);
		tail->length += count > 0 ? (size_t)count : 0;
		if (!count)
			fd_close(&tail->fd);
	}
	return tail->fd >= 0;
}

void tail_lines(const struct tail *tail, size_t count, char *text, size_t size)
{
	size_t end = tail->length, start;

	while (end && (tail->text[end - 1] == '\n' || tail->text[end - 1] == '\r'))
		end--;
	for (start = end; start && end - start + 1 < size; start--)
		if (tail->text[start - 1] == '\n' && !--count)
			break;
	for (; start < end; start++)
		if (tail->text[start] && tail->text[start] != '\r')
			*text++ = tail->text[start];
	*text = '\0';
}
