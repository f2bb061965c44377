#include "container/log.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api/document.h"
#include "api/line_file.h"
#include "api/logger.h"
#include "base/clock.h"
#include "base/date.h"

static int log_fd = -1;
static bool as_json;

int runtime_log_open(const char *path, const char *format, struct vmm_error *error)
{
	as_json = format && !strcmp(format, "json");
	if (format && !as_json && strcmp(format, "text") != 0)
		return error_set(error, EINVAL, "--log-format: \"%s\" is neither text nor json", format);
	if (!path || !*path)
		return 0;
	log_fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_CLOEXEC, 0644);
	return log_fd < 0 ? error_errno(error, "--log: cannot open \"%s\"", path) : 0;
}

void runtime_log_move(int fd)
{
	if (log_fd < 0)
		close(fd);
	else
		log_fd = dup2(log_fd, fd);
}

const char *runtime_time(char text[TIME_TEXT_BYTES])
{
	uint64_t now = clock_read(CLOCK_REALTIME);
	struct date date = date_of(now / NS_PER_S);

	snprintf(text, TIME_TEXT_BYTES, "%04u-%02u-%02uT%02u:%02u:%02u.%09luZ", date.year, date.month, date.day,
		 date.hour, date.minute, date.second, now % NS_PER_S);
	return text;
}

void runtime_log(const char *level, const char *message)
{
	json_auto_t *string = document_string(message);
	AUTO_FREE char *quoted = json_dumps(string, JSON_ENCODE_ANY);
	char time[TIME_TEXT_BYTES], *line;
	_Atomic size_t stray = 0;
	int length;

	logger_report("%s", message);
	if (log_fd < 0 || !quoted)
		return;
	runtime_time(time);
	if (as_json)
		length = asprintf(&line, "{\"level\":\"%s\",\"msg\":%s,\"time\":\"%s\"}\n", level, quoted, time);
	else
		length = asprintf(&line, "time=\"%s\" level=%s msg=%s\n", time, level, quoted);
	if (length < 0)
		return;
	line_file_append(log_fd, line, (size_t)length, &stray);
	line_file_take_back(log_fd, &stray);
	free(line);
}
