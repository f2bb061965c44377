/* What the monitor also does when its VM is a sandbox. */
#pragma once

#include "api/api.h"
#include "cli/process.h"

extern const struct sandbox_hooks monitor_sandbox_hooks;

/* A sandbox that can write to a volume is stopped in order by the first SIGTERM or SIGINT. The descriptor, which is -1
 * for any other, then polls readable: call monitor_sandbox_stop. */
int monitor_sandbox_signal_event(void);
int monitor_sandbox_stop(struct api *api, struct vmm_error *error);

/* Call it when the sandbox has stopped or failed. It reports a failure, with the last lines of the guest's console. */
enum process_status monitor_sandbox_conclude(struct api *api);
