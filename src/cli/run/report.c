#include "cli/run/report.h"

#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/fd.h"

#define TICK_US 100000
#define TAIL_LINES 40
#define PIPE_BYTES (64 * KIB)

static void on_tick(UNUSED int signal)
{
}

void interrupt_blocking_calls(bool on)
{
	struct timeval period = { .tv_usec = on ? TICK_US : 0 };
	static bool is_caught;

	if (!is_caught)
		is_caught = !sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_tick }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL);
}

void report(const char *format, ...)
{
	char line[1024] = "vmm: ";
	size_t length = strlen(line);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line + length, sizeof(line) - length, format, arguments);
	va_end(arguments);
	for (; line[length]; length++) {
		uint8_t byte = (uint8_t)line[length];

		/* The last is U+0080 to U+009F. */
		if (byte < ' ' || byte == 0x7f || (byte == 0xc2 && (uint8_t)line[length + 1] < 0xa0))
			line[length] = '?';
	}
	line[length++] = '\n';
	interrupt_blocking_calls(true);
	(void)!write(STDERR_FILENO, line, length);
	interrupt_blocking_calls(false);
}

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
	size_t half = sizeof(tail->text) / 2;
	ssize_t count;

	if (tail->length > half) {
		memmove(tail->text, tail->text + tail->length - half, half);
		tail->length = half;
	}
	count = read(tail->fd, tail->text + tail->length, half - 1);
	if (!count)
		fd_close(&tail->fd);
	tail->length += count > 0 ? (size_t)count : 0;
	return count > 0;
}

void tail_report(struct tail *tail, const char *source)
{
	size_t start, lines = 0;
	char *rest;

	if (!tail->is_evidence)
		return;
	for (size_t i = 0; i < PIPE_BYTES / KIB && tail_read(tail); i++)
		;
	for (start = tail->length; start && lines <= TAIL_LINES; start--)
		lines += tail->text[start - 1] == '\n';
	tail->text[tail->length] = '\0';
	for (const char *line = strtok_r(tail->text + start, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
		/* passt says this before each line of its own on a host with no syslog. */
		if (!strstr(line, " bytes to syslog"))
			report("%s: %s", source, line);
}
