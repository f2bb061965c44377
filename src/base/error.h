/* Filling in a struct vmm_error. Every function accepts a NULL error and returns a negative errno, so that a
 * failure reads: return error_set(error, EINVAL, "..."); */
#pragma once

#include <errno.h>
#include <vmm.h>

#include "base/util.h"

void error_format(struct vmm_error *error, const char *field, int cause, const char *format, ...) PRINTF(4, 5);

/* Puts "text: " before the message and returns result. */
int error_prefix(struct vmm_error *error, int result, const char *format, ...) PRINTF(3, 4);

/* The text for a positive errno. Unlike strerror it is safe on every thread and opens no file. */
const char *error_text(int code);

/* errno, and never 0. */
static inline int error_number(void)
{
	int code = errno;

	return code > 0 ? code : EIO;
}

/* These are macros so that the compiler and analysers see that the result is negative. */

/* code is a positive errno. field names the member of the caller's struct that is at fault. */
#define error_field(error, field, code, ...) (error_format(error, field, 0, __VA_ARGS__), -(code))
#define error_set(error, code, ...) error_field(error, NULL, code, __VA_ARGS__)

/* The same, with errno as the code and ": its text" after the message. */
#define error_field_errno(error, field, ...)                                                                           \
	({                                                                                                             \
		int cause_ = error_number();                                                                           \
		error_format(error, field, cause_, __VA_ARGS__);                                                       \
		-cause_;                                                                                               \
	})
#define error_errno(error, ...) error_field_errno(error, NULL, __VA_ARGS__)
#define error_no_memory(error) error_set(error, ENOMEM, "out of memory")

/* Blames a member for an error that is already set, and returns result. */
static inline int error_blame(struct vmm_error *error, int result, const char *field)
{
	if (error && result < 0)
		error->field = field;
	return result;
}
