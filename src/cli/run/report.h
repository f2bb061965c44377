/* Messages on stderr. Much of their text comes from the guest, so none can hold a control character. */
#pragma once

#include "base/error.h"

/* Prints "vmm: " and one line. It gives up on a reader that has stalled. */
void report(const char *format, ...) PRINTF(1, 2);

/* While this is on, a call that blocks the main thread soon fails with EINTR. Our standard streams are shared with
 * other processes, so they cannot be made non-blocking. */
void interrupt_blocking_calls(bool on);

/* The end of what comes through a pipe: the guest's console, or a helper's complaints. */
struct tail {
	int fd;           /* -1 once the writer has gone */
	bool is_evidence; /* it may explain the failure at hand */
	size_t length;
	char text[8 * KIB];
};

/* Returns the end to write to. */
int tail_open(struct tail *tail, struct vmm_error *error);

/* Takes in what is there now, up to a limit. Returns whether there was anything. */
bool tail_read(struct tail *tail);

/* Prints the last lines, if they are evidence. */
void tail_report(struct tail *tail, const char *source);
