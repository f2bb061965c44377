/* What the monitor does besides when its VM is a sandbox. */
#pragma once

#include "api/api.h"
#include "cli/process.h"

extern const struct sandbox_hooks monitor_sandbox_hooks;

/* Call it when the sandbox has stopped or failed. It reports a failure, with the last lines of the guest's console. */
enum process_status monitor_sandbox_conclude(struct api *api);
