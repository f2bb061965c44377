/* What this process holds, for tests and benchmarks that watch it grow. */
#pragma once

#include <stdint.h>

/* The number after name on a line of a file such as /proc/self/status. */
int64_t proc_number(const char *path, const char *name);

/* The entries of a folder such as /proc/self/fd. */
int64_t proc_entries(const char *path);

/* Lifts the limit on open descriptors as far as it goes. */
void allow_many_descriptors(void);
