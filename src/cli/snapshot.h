#pragma once

/* `vmm snapshot inspect|merge`. Both functions return an exit status. */
int snapshot_main(int argc, char **argv);

/* --describe-snapshot. */
int snapshot_describe(const char *path);
