/* The file of --log, in which engines look for the reason of a failure. */
#pragma once

#include "base/error.h"

int runtime_log_open(const char *path, const char *format, struct vmm_error *error);

/* Moves its descriptor to that number, or closes that number if there is no log. */
void runtime_log_move(int fd);

/* Writes a line there, whole or not at all, and on stderr. level is "error" or "warning". It opens no file. */
void runtime_log(const char *level, const char *message);

/* RFC 3339, in UTC. */
#define TIME_TEXT_BYTES 48
const char *runtime_time(char text[TIME_TEXT_BYTES]);
