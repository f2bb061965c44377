#pragma once

#include "cli/options.h"

extern const struct syntax snapshot_syntax;

/* `vmm snapshot inspect|merge`. Both functions return an exit status. */
int snapshot_main(int argc, char **argv);

/* --describe-snapshot. */
int snapshot_describe(const char *path);
