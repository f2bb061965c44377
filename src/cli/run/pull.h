/* --image: from a reference to a file in the cache. */
#pragma once

#include "cli/run/options.h"

/* Sets options->sandbox.image, and takes the time that this needs off the timeout. It may start processes, so it comes
 * before all else. */
int run_pull(struct run_options *options, struct vmm_error *error);
