/* How a file is known to be a volume, which copies leave alone. */
#pragma once

#include <stdbool.h>

#define VOLUME_LABEL "vmm" /* the ext4 label of those that we make */
#define VOLUME_NOT_REPLACED "\"%s\" is a volume, which no copy replaces"

/* Whether it is an ext4 image that has that label, or that somebody has locked for writing. */
bool volume_is_at(int parent, const char *name);
