/* Child processes: for work that cannot be undone in the process that does it, and for other programs. */
#pragma once

#include "base/error.h"

/* Runs work in a child, and gives its result. After timeout_ms the child is killed, with -ETIMEDOUT. */
int child_call(int (*work)(void *context, struct vmm_error *error), void *context, int timeout_ms,
	       struct vmm_error *error);

struct program {
	const char *path; /* looked up in PATH if it has no slash */
	const char *const *argv;
	const char *const *env; /* NULL for ours */
	const char *input;
	int timeout_ms; /* -1 for none */
};

/* Fails, with the program's output, unless its status is 0. */
int child_run(const struct program *program, struct vmm_error *error);
