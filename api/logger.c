#include "api/logger.h"

#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api/firecracker.h"
#include "api/line_file.h"
#include "base/clock.h"
#include "base/counters.h"
#include "base/date.h"
#include "base/fd.h"

#define REPORT_WAIT_S 1

struct line {
	size_t length;
	char text[1024];
};
_Static_assert(sizeof(struct line) <= PIPE_BUF, "a pipe takes a line whole or not at all");

static const char level_names[][6] = { "OFF", "ERROR", "WARN", "INFO", "DEBUG", "TRACE" };

static struct logger_settings current = { .fd = -1, .level = VMM_LOG_WARN };
static const char *instance_id = LOGGER_DEFAULT_ID;
static counter_t missed;
static _Atomic int report_fd = -1;

static _Thread_local bool on_main_thread; /* which is the one that sets the file */
static _Atomic size_t stray_bytes;
static int mend_event = -1;

const struct log process_log = { .write = logger_write };

/* What does not fit is cut off, which leaves room for the newline. */
PRINTF(2, 0) static void line_add_list(struct line *line, const char *format, va_list arguments)
{
	int length = vsnprintf(line->text + line->length, sizeof(line->text) - line->length, format, arguments);

	if (length > 0)
		line->length = min_u64(line->length + (size_t)length, sizeof(line->text) - 1);
}

PRINTF(2, 3) static void line_add(struct line *line, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	line_add_list(line, format, arguments);
	va_end(arguments);
}

static void line_add_time(struct line *line)
{
	uint64_t now = clock_read(CLOCK_REALTIME);
	struct date date = date_of(now / NS_PER_S);

	line_add(line, "%u-%02u-%02uT%02u:%02u:%02u.%09" PRIu64, date.year, date.month, date.day, date.hour,
		 date.minute, date.second, now % NS_PER_S);
}

/* stderr's flags are the caller's, so it is asked for room instead of being made non-blocking. */
static bool send_to_stderr(const struct line *line, time_t wait_s)
{
	struct pollfd room = { .fd = STDERR_FILENO, .events = POLLOUT };

	return ppoll(&room, 1, &(struct timespec){ .tv_sec = wait_s }, NULL) == 1 &&
	       write(STDERR_FILENO, line->text, line->length) == (ssize_t)line->length;
}

static bool send_to_file(const struct line *line, int fd)
{
	bool whole;

	logger_mend();
	whole = line_file_append(fd, line->text, line->length, &stray_bytes);
	logger_mend();
	return whole;
}

/* fd is -1 for stderr. */
static void line_send(struct line *line, int fd, time_t wait_s)
{
	int saved = errno;

	for (size_t i = 0; i < line->length; i++)
		if (starts_control_character(line->text + i))
			line->text[i] = '?';
	line->text[line->length++] = '\n';

	if (!(fd < 0 ? send_to_stderr(line, wait_s) : send_to_file(line, fd)))
		missed++;
	errno = saved;
}

void logger_write(UNUSED void *context, const struct vmm_log_entry *entry)
{
	struct line line;

	if (entry->level > current.level || !strstr(entry->file, current.module))
		return;
	line.length = 0;
	line_add_time(&line);
	line_add(&line, " [%s:%s", instance_id, entry->thread ? entry->thread : "main");
	if (current.show_level)
		line_add(&line, ":%s", level_names[entry->level]);
	if (current.show_log_origin)
		line_add(&line, ":%s:%u", entry->file, entry->line);
	line_add(&line, "] %s", entry->message);
	line_send(&line, current.fd, 0);
}

void logger_report(const char *format, ...)
{
	static const char prefix[] = "vmm: ";
	struct line line;
	va_list arguments;

	line.length = 0;
	line_add(&line, "%s", prefix);
	va_start(arguments, format);
	line_add_list(&line, format, arguments);
	va_end(arguments);
	if (current.fd >= 0)
		log_error(&process_log, "%s", line.text + strlen(prefix));
	line_send(&line, -1, REPORT_WAIT_S);
	if (report_fd >= 0)
		(void)!fd_write_all(report_fd, line.text + strlen(prefix), line.length - strlen(prefix));
}

void logger_report_console(char *text)
{
	char *rest;

	for (const char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
		logger_report("console: %s", line);
}

void logger_notify(int fd, const char *message)
{
	struct line line;

	line.length = 0;
	line_add(&line, "vmm: %s", message);
	line_send(&line, fd, 0);
}

void logger_report_also_to(int fd)
{
	report_fd = fd;
}

int logger_mend_event(void)
{
	return mend_event;
}

void logger_mend(void)
{
	if (stray_bytes && on_main_thread)
		line_file_take_back(current.fd, &stray_bytes);
	else if (stray_bytes)
		fd_signal(mend_event);
}

void logger_set_id(const char *id)
{
	instance_id = id;
}

const char *logger_id(void)
{
	return instance_id;
}

int logger_copy(struct logger_settings *settings, struct vmm_error *error)
{
	*settings = current;
	if (current.fd < 0)
		return 0;
	settings->fd = fd_duplicate(current.fd, error);
	return settings->fd < 0 ? settings->fd : 0;
}

void logger_adopt(const struct logger_settings *settings)
{
	AUTO_CLOSE int previous = current.fd;

	current = *settings;
}

static int set_file(const char *path, struct vmm_error *error)
{
	int fd = mend_event < 0 ? fd_event(error) : mend_event;

	if (fd < 0)
		return fd;
	mend_event = fd;
	fd = line_file_open(path, error);
	if (fd < 0)
		return error_blame(error, fd, "log_path");
	fd_close(&current.fd);
	current.fd = fd;
	on_main_thread = true;
	return 0;
}

static int parse_level(const char *name, enum vmm_log_level *level, struct vmm_error *error)
{
	const char *wanted = strcasecmp(name, "warning") == 0 ? "warn" : name;

	for (size_t i = 0; i < ARRAY_SIZE(level_names); i++) {
		if (strcasecmp(wanted, level_names[i]) == 0) {
			*level = (enum vmm_log_level)i;
			return 0;
		}
	}
	return error_field(error, "level", EINVAL, "\"%.64s\" is not one of Off, Error, Warning, Info, Debug, Trace",
			   name);
}

int logger_configure(const struct logger_change *change, struct vmm_error *error)
{
	enum vmm_log_level level =
		change->log_path || current.fd >= 0 || as_firecracker() ? VMM_LOG_INFO : VMM_LOG_WARN;
	int result = change->level ? parse_level(change->level, &level, error) : 0;

	if (!result && change->log_path)
		result = set_file(change->log_path, error);
	if (result < 0)
		return result;
	if (change->module)
		snprintf(current.module, sizeof(current.module), "%s", change->module);
	current.level = level;
	current.show_level = change->show_level;
	current.show_log_origin = change->show_log_origin;
	return 0;
}

const struct logger_settings *logger_settings(void)
{
	return &current;
}

uint64_t logger_missed(void)
{
	return missed;
}
