/* What every fuzz target needs: its entry point, a check, and its input as a source of decisions. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FUZZ_CHECK(condition)                                                                                          \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

/* Once it is used up it gives zeros, so let zero choose whatever is ordinary. */
struct input {
	const uint8_t *bytes;
	size_t length;
};

static inline void input_fill(struct input *input, void *buffer, size_t length)
{
	size_t taken = min_u64(length, input->length);

	memset(buffer, 0, length);
	if (taken) {
		memcpy(buffer, input->bytes, taken);
		input->bytes += taken;
		input->length -= taken;
	}
}

/* A number of 1 to 8 bytes. */
static inline uint64_t input_number(struct input *input, size_t bytes)
{
	uint64_t value = 0;

	input_fill(input, &value, bytes);
	return value;
}

static inline uint32_t input_below(struct input *input, uint32_t limit)
{
	return (uint32_t)input_number(input, limit <= BIT(8) ? 1 : limit <= BIT(16) ? 2 : 4) % limit;
}

/* True about once in that many times, up to 256. */
static inline bool input_one_in(struct input *input, uint32_t times)
{
	return input_below(input, times) == times - 1;
}

/* A number where mistakes live: small, near a power of two or all ones, or else anything. */
static inline uint64_t input_edge(struct input *input)
{
	uint64_t power;

	switch (input_below(input, 4)) {
	case 0:
		return input_number(input, 1);
	case 1:
		power = BIT(input_below(input, 64));
		return power + input_below(input, 3) - 1;
	case 2:
		return ~input_number(input, 1);
	default:
		return input_number(input, 8);
	}
}

/* As a rule the valid value, and now and then one of those. */
static inline uint64_t input_mostly(struct input *input, uint64_t valid)
{
	return input_one_in(input, 32) ? input_edge(input) : valid;
}
