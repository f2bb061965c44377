#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *error_text(int code)
{
	const char *text = strerrordesc_np(code);

	return text ? text : "Unknown error";
}

/* Adds ": tail". In a message that is too long, as with a huge path, the tail is what matters and is kept. */
static void append(struct vmm_error *error, const char *tail)
{
	size_t room = sizeof(error->message) - sizeof(": ");
	size_t tail_length = strnlen(tail, room - 64);
	size_t head_length = strnlen(error->message, room - tail_length);

	snprintf(error->message + head_length, sizeof(error->message) - head_length, ": %.*s", (int)tail_length, tail);
}

void error_format(struct vmm_error *error, const char *field, int cause, const char *format, ...)
{
	va_list arguments;

	if (!error)
		return;
	error->field = field;
	va_start(arguments, format);
	vsnprintf(error->message, sizeof(error->message), format, arguments);
	va_end(arguments);
	if (cause)
		append(error, error_text(cause));
}

int error_prefix(struct vmm_error *error, int result, const char *format, ...)
{
	struct vmm_error inner;
	va_list arguments;

	if (!error || result >= 0)
		return result;
	inner = *error;
	va_start(arguments, format);
	vsnprintf(error->message, sizeof(error->message), format, arguments);
	va_end(arguments);
	append(error, inner.message);
	return result;
}
