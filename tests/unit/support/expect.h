/* cmocka, with the headers that it needs before it, and a check on errors. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

/* The call fails with the positive errno code, and its struct vmm_error mentions text. */
#define assert_refused(call, code, error, text)                                                                        \
	do {                                                                                                           \
		int result_ = (call);                                                                                  \
		if (result_ != -(code) || !strstr((error).message, text))                                              \
			fail_msg("expected %d and \"%s\", but got %d and \"%s\"", -(code), text, result_,              \
				 result_ < 0 ? (error).message : "");                                                  \
	} while (0)

/* The call returns 0. */
#define assert_done(call, error)                                                                                       \
	do {                                                                                                           \
		if ((call) != 0)                                                                                       \
			fail_msg("%s", (error).message);                                                               \
	} while (0)
