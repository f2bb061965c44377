/* The library's log: formatted here, written by the embedder's callback. Safe on any thread. */
#pragma once

#include <stdatomic.h>
#include <vmm.h>

#include "base/util.h"

struct log {
	void (*write)(void *context, const struct vmm_log_entry *entry); /* may be NULL */
	void *context;
};

/* Bounds what a guest or a failing backend can make us log: a short burst, then a line every few seconds, which
 * tells how many were left out. Starts zeroed. */
struct log_limit {
	_Atomic uint64_t paid_until;
	_Atomic uint64_t dropped;
};

void log_write(const struct log *log, struct log_limit *limit, enum vmm_log_level level, const char *file,
	       uint32_t line, const char *format, ...) PRINTF(6, 7);

#define log_error(log, ...) log_write(log, NULL, VMM_LOG_ERROR, __FILE__, __LINE__, __VA_ARGS__)
#define log_warn(log, ...) log_write(log, NULL, VMM_LOG_WARN, __FILE__, __LINE__, __VA_ARGS__)
#define log_info(log, ...) log_write(log, NULL, VMM_LOG_INFO, __FILE__, __LINE__, __VA_ARGS__)
#define log_limited(log, limit, ...) log_write(log, limit, VMM_LOG_WARN, __FILE__, __LINE__, __VA_ARGS__)
