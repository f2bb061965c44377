/* A file or FIFO that is to hold only whole lines, however full the disk gets. Safe in a signal handler. */
#pragma once

#include <stdatomic.h>

#include "base/error.h"

/* Opens a file or a FIFO, which need not have a reader. Returns the descriptor, which is non-blocking. */
int line_file_open(const char *path, struct vmm_error *error);

/* Any thread. Returns whether the whole line was written. If only a part was, *stray counts its bytes, and no line is
 * written until line_file_take_back has removed them. */
bool line_file_append(int fd, const char *line, size_t length, _Atomic size_t *stray);

/* Main thread only: the others' seccomp filters let them shorten no file. */
void line_file_take_back(int fd, _Atomic size_t *stray);

/* Main thread only. Does both, and takes a line of any length that a FIFO has room for. */
bool line_file_write(int fd, const char *line, size_t length, _Atomic size_t *stray);
