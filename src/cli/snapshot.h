#pragma once

/* `vmm snapshot inspect|merge`. Both functions return an exit status. */
int snapshot_main(char **argv);

/* --describe-snapshot. */
int snapshot_describe(const char *path);
