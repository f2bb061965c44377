#pragma once

/* `vmm jail`, and the executable under the name `jailer`. argv[0] is either word. Call it before anything else has
 * touched signals or the terminal. Returns an exit status, unless the process has become the VMM. */
int jail_main(char **argv);
