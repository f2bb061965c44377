#include "api/base64.h"

#include <resolv.h>
#include <stdlib.h>

char *base64_encode(const void *bytes, size_t length)
{
	size_t size = (length + 2) / 3 * 4 + 1;
	char *text = malloc(size);

	if (text)
		b64_ntop(bytes, length, text, size);
	return text;
}

ssize_t base64_decode(const char *text, void *bytes, size_t size)
{
	return b64_pton(text, bytes, size);
}
