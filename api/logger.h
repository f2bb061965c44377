/*
 * The process's log, in Firecracker's line format. It goes to stderr until it is given a file.
 *
 * Writing is safe on any thread and in a signal handler: it allocates nothing, takes no lock, and makes no system
 * call but ppoll and write, except on the main thread. A line is written whole or not at all, and a slow reader is
 * never waited for. The settings may change only while the process has a single thread.
 */
#pragma once

#include "base/error.h"
#include "base/log.h"

#define LOGGER_DEFAULT_ID "anonymous-instance"

struct logger_settings {
	int fd; /* -1 for stderr; else non-blocking, and owned by these settings */
	enum vmm_log_level level;
	bool show_level;
	bool show_log_origin;
	char module[64]; /* only lines from source files whose path holds this text */
};

/* The last are U+0080 to U+009F, which a terminal obeys too. */
static inline bool starts_control_character(const char *text)
{
	uint8_t byte = (uint8_t)text[0];

	return byte < ' ' || byte == 0x7f || (byte == 0xc2 && (uint8_t)text[1] < 0xa0);
}

/* For the executable's own lines: log_warn(&process_log, "..."). */
extern const struct log process_log;

/* The callback for vmm_options.log. It ignores its context. */
void logger_write(void *context, const struct vmm_log_entry *entry);

/* Tells the user why the process is about to end: "vmm: message" on stderr, and a line in the log's file. */
void logger_report(const char *format, ...) PRINTF(1, 2);

/* Reports each line of a guest's console. It changes the text. */
void logger_report_console(char *text);

/* Writes "vmm: message" to a non-blocking pipe, or to stderr if fd is -1, unless that would have to wait. */
void logger_notify(int fd, const char *message);

/* Sends the text of each report to this descriptor too; -1 ends that. */
void logger_report_also_to(int fd);

/* The name of the VM in each line. The string must last as long as the process. */
void logger_set_id(const char *id);
const char *logger_id(void);

/* The members are the keys of PUT /logger. NULL keeps the file and the module. */
struct logger_change {
	const char *log_path;
	const char *level; /* in any letter case. NULL: Info in a file or as Firecracker, else Warning */
	const char *module;
	bool show_level;
	bool show_log_origin;
};

/* On failure nothing has changed. */
int logger_configure(const struct logger_change *change, struct vmm_error *error);
const struct logger_settings *logger_settings(void);

/* To be able to go back: copy the settings, and later either adopt the copy or close its fd. */
int logger_copy(struct logger_settings *settings, struct vmm_error *error);
void logger_adopt(const struct logger_settings *settings);

/* When a full disk takes only part of a line from another thread, this descriptor polls readable, and the main thread
 * removes that part with logger_mend. It is -1 until the log has a file. */
int logger_mend_event(void);
void logger_mend(void);

/* How many lines could not be written. */
uint64_t logger_missed(void);
