#pragma once

#include <stdnoreturn.h>

#include "cli/flags.h"

/* Runs one VM, from a config file or through the API, and ends the process when its guest ends. */
noreturn void monitor_run(const struct flags *flags);
