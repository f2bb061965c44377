/* Named counters that any thread may read. A module lists its own once and gets a struct and the names:
 *
 *	#define BLOCK_COUNTERS(X) X(read_bytes) X(flush_count)
 *	struct block_counters { BLOCK_COUNTERS(COUNTER_MEMBER) };
 *	static const char *const names[] = { BLOCK_COUNTERS(COUNTER_NAME) NULL };
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef _Atomic uint64_t counter_t;

#define COUNTER_MEMBER(name) counter_t name;
#define COUNTER_NAME(name) #name,

struct counters {
	const char *group;
	const char *const *names; /* ends with NULL */
	const void *values;       /* a struct of as many counter_t */
};

/* For a counter that one thread at a time writes; it costs no locked instruction. Others use ++. */
static inline void counter_add(counter_t *counter, uint64_t amount)
{
	atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
			      memory_order_relaxed);
}
