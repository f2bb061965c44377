/* The end of what comes through a pipe: the guest's console, or a helper's complaints. */
#pragma once

#include "base/error.h"

#define TAIL_BYTES (8 * KIB)

struct tail {
	int fd; /* -1 once the writer has gone */
	size_t length;
	char text[TAIL_BYTES];
};

/* Returns the end to write to. */
int tail_open(struct tail *tail, struct vmm_error *error);

/* Takes in what is there now, up to a pipe's usual size. Returns whether the writer is still there. */
bool tail_read(struct tail *tail);

/* Writes the last lines that fit, at most count, with "\n" between them and a NUL after. */
void tail_lines(const struct tail *tail, size_t count, char *text, size_t size);
