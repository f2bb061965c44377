#pragma once

#include "base/util.h"

/* Reads digits of base 2, 8, 10 or 16 and nothing else: no sign, space or prefix. Returns false for any other text, and
 * for a number above max. */
bool number_parse(const char *text, int base, uint64_t max, uint64_t *number);
