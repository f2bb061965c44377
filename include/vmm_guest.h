/*
 * The inside of a function guest: freestanding C, with no C library, system calls, threads or constructors.
 * Build one with vmm_add_function() in CMake, or with the flags of `pkg-config --cflags --libs vmm-guest`.
 */
#ifndef VMM_GUEST_H
#define VMM_GUEST_H

#include <stddef.h>

/* Yours to define; each vmm_function_call runs it once. input is read-only. Return the number of bytes that you have
 * put at output, or a negative number to fail the call. */
long vmm_guest_main(const void *input, size_t input_size, void *output, size_t output_capacity);

/* A compiler may call these four even in freestanding code. They are weak, so any number of files can include them. */
void *memcpy(void *to, const void *from, size_t size);
void *memmove(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *left, const void *right, size_t size);

__attribute__((weak)) void *memcpy(void *to, const void *from, size_t size)
{
	void *next = to;

	__asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
	return to;
}

__attribute__((weak)) void *memmove(void *to, const void *from, size_t size)
{
	volatile char *bytes = to; /* or the compiler would turn the loop into a call of memmove */

	if ((size_t)to - (size_t)from >= size)
		return memcpy(to, from, size);
	while (size--)
		bytes[size] = ((const char *)from)[size];
	return to;
}

__attribute__((weak)) void *memset(void *to, int byte, size_t size)
{
	void *next = to;

	__asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
	return to;
}

__attribute__((weak)) int memcmp(const void *left, const void *right, size_t size)
{
	const unsigned char *a = left;
	const unsigned char *b = right;

	for (size_t i = 0; i < size; i++) {
		if (a[i] != b[i])
			return a[i] - b[i];
	}
	return 0;
}

#endif
