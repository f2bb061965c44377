/* The empty disk that takes a guest's writes. */
#pragma once

#include "base/error.h"

#define SCRATCH_MIN_BYTES (16 * MIB)
#define SCRATCH_MAX_BYTES (4096 * GIB)

/* Makes the empty file fd a sparse ext4 file system of that size. It writes 28 KiB, and 256 bytes more for each GiB. */
int scratch_format(int fd, uint64_t size, struct vmm_error *error);
