/* The file of a volume: an ext4 image that outlasts the sandbox. */
#pragma once

#include "base/error.h"

/* Makes the image if it is missing, locks it and checks it. Returns a descriptor that holds the lock. */
int volume_open(const struct vmm_mount *volume, struct vmm_error *error);
