#include "runtime/guest.h"

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the prototypes are glibc's */
void *memcpy(void *restrict to, const void *restrict from, size_t size)
{
	void *next = to;

	__asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
	return to;
}

void *memset(void *to, int byte, size_t size)
{
	void *next = to;

	__asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
	return to;
}

int memcmp(const void *left, const void *right, size_t size)
{
	for (const uint8_t *a = left, *b = right; size; a++, b++, size--)
		if (*a != *b)
			return *a - *b;
	return 0;
}

size_t strlen(const char *text)
{
	size_t length = 0;

	while (text[length])
		length++;
	return length;
}

char *strstr(const char *text, const char *part)
{
	for (size_t length = strlen(part); *text; text++)
		if (memcmp(text, part, length) == 0)
			return (char *)text;
	return NULL;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
