/* Two steps with mounts that the host and the guest both take. Each returns false with errno set. */
#pragma once

#include "base/util.h"

/* Adds and removes MS_... flags of one mount, and keeps its others. Its filesystem stays as it is. */
bool mount_change_flags(const char *path, uint64_t added, uint64_t removed);

/* Makes the mount at path the root of the caller's mount namespace, and takes all else out of that. */
bool mount_become_root(const char *path);
