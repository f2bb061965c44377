/* Where the front ends keep their bases, images and scratch disks. The library reads no environment. */
#pragma once

#include <limits.h>
#include <vmm.h>

/* Gives $XDG_CACHE_HOME/vmm/NAME or ~/.cache/vmm/NAME. */
int cache_path_of_user(const char *name, char *path, size_t size, struct vmm_error *error);

/* Returns $VMM_CACHE_DIR or else that place for "bases", perhaps in path; or NULL. */
const char *cache_dir_of_user(char path[PATH_MAX]);

/* Returns $TMPDIR, or NULL if that is unset or empty. */
const char *scratch_dir_of_user(void);

/* Settles options->cache_dir, perhaps as path. Fails if it is set and no_cache is too, or if a share would let the
 * guest write to a cache. */
int cache_dir_choose(struct vmm_sandbox_options *options, bool no_cache, char path[PATH_MAX], struct vmm_error *error);
