/* The public structs that start with their size. A new member must lie wholly beyond the size that the struct had in
 * the last release: an initializer need not zero the padding at its end. */
#pragma once

#include "base/error.h"

/* Copies a caller's struct, which may come from an older or a newer header, into one of ours of own_size bytes.
 * Members that the caller lacks become zero; members that we lack must be zero. type names it in the message. */
int sized_copy(void *own, size_t own_size, const void *given, const char *type, struct vmm_error *error);
