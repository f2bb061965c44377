/* The C library's base64. Its header defines words such as DELETE and QUERY, so only base64.c includes that. */
#pragma once

#include <sys/types.h>

/* Returns a string from malloc, or NULL. */
char *base64_encode(const void *bytes, size_t length);

/* Returns the number of bytes, or -1 if the text is not base64 or they do not fit. White space is passed over. */
ssize_t base64_decode(const char *text, void *bytes, size_t size);
