/* The small text files under /proc and /sys, which give all that they hold to one read. */
#pragma once

#include <stddef.h>

/* Returns text, with as much of the file as fits; or with "" if it cannot be read. folder may be AT_FDCWD. */
char *kernel_file_read(int folder, const char *path, char *text, size_t size);
