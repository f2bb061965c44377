#pragma once

/* `vmm doctor`. Returns an exit status: a failure if Linux guests cannot run, not if a feature cannot. With
 * --self-test it is a failure if any part fails, and 2 if none does but one could not be tried. */
int doctor_main(char **argv);
