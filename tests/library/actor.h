/* A function guest that does what its input says, well or badly. */
#pragma once

#include <stdint.h>

#define ACTOR_HEAP_PAGES 256

enum act {
	ACT_ECHO,   /* returns its input */
	ACT_COUNT,  /* returns the number of counts so far, from 1 */
	ACT_RETURN, /* returns the argument as its result */
	ACT_WORK,   /* returns after that many turns of a loop */
	ACT_MARK,   /* marks its data, stack, output, registers and that many pages of its heap */
	ACT_LITTER, /* does the same, and faults */
	ACT_SEARCH, /* returns the places, as bits, in which it finds a mark; the argument is the size of its areas */
	ACT_DESERT, /* claims to be done, and spins */
	ACT_AMBUSH, /* claims to be done, and faults */

	ACT_SPIN,
	ACT_RING_FOR_EVER,

	ACT_READ, /* the address in the argument */
	ACT_WRITE_CODE,
	ACT_WRITE_CONSTANT,
	ACT_WRITE_INPUT,
	ACT_WRITE_PAST_OUTPUT,
	ACT_READ_SYSTEM_PAGE,
	ACT_RUN_DATA,
	ACT_OVERFLOW_STACK,
	ACT_DIVIDE,
	ACT_SINGLE_STEP,

	ACT_HLT,
	ACT_CLI,
	ACT_SYSCALL,
	ACT_INT,
	ACT_UD2,
	ACT_WRMSR,
	ACT_SET_CR3,
	ACT_OUT,
	ACT_IN_DOORBELL,
};

enum place {
	IN_DATA = 1,
	IN_HEAP = 2,
	IN_STACK = 4,
	IN_INPUT = 8,
	IN_OUTPUT = 16,
	IN_MAILBOX = 32,
	IN_VECTORS = 64,
	IN_CONTROLS = 128,
	IN_INTEGERS = 256,
	KEPT_BETWEEN_CALLS = 511,
	IN_SEGMENTS = 512,
};

#define ACTOR_MARK UINT64_C(0x7365637265742121)

struct order {
	uint64_t act;
	uint64_t argument;
};
