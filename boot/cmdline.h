/* The kernel's command line: the user's, with our arguments before its first lone "--". */
#pragma once

#include "base/error.h"

#define CMDLINE_BYTES 2048 /* Linux's limit on x86, with the final NUL */

struct cmdline {
	char text[CMDLINE_BYTES];
	size_t insert_at;
};

/* Both fail, naming the limit and blaming boot_args, if the line would be too long. */
int cmdline_init(struct cmdline *line, const char *user, struct vmm_error *error);
int cmdline_add(struct cmdline *line, struct vmm_error *error, const char *format, ...) PRINTF(3, 4);

/* The value of the last "name=value" before "--", up to the next space; "" or a space follows a bare name.
 * NULL if the name is not there. */
const char *cmdline_find(const struct cmdline *line, const char *name);
