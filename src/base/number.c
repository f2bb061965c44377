#include "base/number.h"

#include <ctype.h>
#include <errno.h>

bool number_parse(const char *text, int base, uint64_t max, uint64_t *number)
{
	char *end;

	errno = 0;
	*number = strtoull(text, &end, base);
	/* strtoull also takes spaces, a sign and a prefix. */
	for (const char *c = text; *c; c++)
		if (!isxdigit((unsigned char)*c) || (base < 16 && !isdigit((unsigned char)*c)))
			return false;
	return *text && !*end && !errno && *number <= max;
}
