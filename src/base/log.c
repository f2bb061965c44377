#include "base/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"

#define LINE_COST_NS (5 * NS_PER_S)
#define BURST_LINES 10

static bool limit_allows(struct log_limit *limit)
{
	uint64_t now = clock_now();
	uint64_t paid_until = max_u64(limit->paid_until, now);

	if (paid_until - now >= BURST_LINES * LINE_COST_NS) {
		limit->dropped++;
		return false;
	}
	limit->paid_until = paid_until + LINE_COST_NS;
	return true;
}

/* The build names every source by the same way to the top of the tree, which this file's own name shows. */
static const char *within_tree(const char *file)
{
	size_t way = sizeof(__FILE__) - sizeof("src/base/log.c");

	return strncmp(file, __FILE__, way) == 0 ? file + way : file;
}

void log_write(const struct log *log, struct log_limit *limit, enum vmm_log_level level, const char *file,
	       uint32_t line, const char *format, ...)
{
	char message[640];
	struct vmm_log_entry entry = { level, thread_name(), within_tree(file), line, message };
	uint64_t dropped;
	va_list arguments;

	if (!log->write || (limit && !limit_allows(limit)))
		return;
	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);

	dropped = limit ? atomic_exchange(&limit->dropped, 0) : 0;
	if (dropped) {
		size_t length = strlen(message);

		snprintf(message + length, sizeof(message) - length, " (and %" PRIu64 " more not logged)", dropped);
	}
	log->write(log->context, &entry);
}
