/*
 * Working sets. A clone whose memory file is not cached reads it a fault at a time. Given the pages that an earlier
 * clone came to use, the kernel can read them all at once while the machine is being built.
 */
#pragma once

#include "vm/snapshot_memory.h"

/* Starts reading the pages that the file at path lists. memory is a mapping of the snapshot id's file. */
int working_set_prefetch(const struct memory *memory, struct snapshot_id id, const char *path, struct vmm_error *error);
