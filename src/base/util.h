/* Small macros and checked arithmetic that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define BIT(n) (UINT64_C(1) << (n))

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define PAGE_BYTES (4 * KIB)
#define HUGE_PAGE_BYTES (2 * MIB)

#define MUST_USE __attribute__((warn_unused_result))
#define UNUSED __attribute__((unused))
#define PRINTF(string, first) __attribute__((format(printf, string, first)))

/* For a field that a string literal fills to its last byte. */
#if __has_attribute(nonstring)
#define UNTERMINATED __attribute__((nonstring))
#else
#define UNTERMINATED
#endif

/* Frees a pointer when it leaves its scope. */
#define AUTO_FREE __attribute__((cleanup(free_indirect)))

static inline void free_indirect(void *pointer)
{
	free(*(void **)pointer);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* alignment is a power of two, and the result must fit. */
static inline uint64_t align_up(uint64_t value, uint64_t alignment)
{
	return (value + alignment - 1) & ~(alignment - 1);
}

static inline uint64_t align_down(uint64_t value, uint64_t alignment)
{
	return value & ~(alignment - 1);
}

/* Whether [offset, offset + length) lies within [0, size), whatever the values. */
static inline bool range_fits(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

static inline bool bitmap_test(const uint64_t *bitmap, uint64_t bit)
{
	return bitmap[bit / 64] & BIT(bit % 64);
}

static inline void bitmap_set(uint64_t *bitmap, uint64_t bit)
{
	bitmap[bit / 64] |= BIT(bit % 64);
}

static inline void bitmap_clear(uint64_t *bitmap, uint64_t bit)
{
	bitmap[bit / 64] &= ~BIT(bit % 64);
}
