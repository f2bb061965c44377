/* What is left to the processes that hear from a guest. Capabilities and filters belong to a thread. */
#pragma once

#include "base/error.h"

/* For vmm_sandbox_options.thread_start. Only a share's threads keep capabilities: those for serving files. */
int confine_library_thread(void *context, enum vmm_thread role);

/* Empties the bounding set. Call it before there are threads. */
void confine_bounds(void);

/* Leaves the calling thread no capability, and no way to open a file or a socket. */
int confine_main_thread(struct vmm_error *error);
