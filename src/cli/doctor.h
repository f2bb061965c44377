#pragma once

#include "cli/options.h"

extern const struct syntax doctor_syntax;

/* `vmm doctor [KERNEL]`. Returns an exit status: a failure if Linux guests cannot run, not if a feature cannot. */
int doctor_main(int argc, char **argv);
