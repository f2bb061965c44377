/*
 * A jailer that returns at once must still tell whether its VMM has started. It gives the VMM a pipe, named by
 * STARTUP_FLAG as the first argument. The VMM writes the cause of a failure there, or a NUL once it is up.
 */
#pragma once

#include <sys/types.h>

#include "base/error.h"

#define STARTUP_FLAG "--startup-fd"

/* ---- The VMM's side ---- */

/* Takes STARTUP_FLAG and its value off the arguments, if they are there. Reports then go to the jailer too. */
void startup_begin(int *argc, char ***argv);

bool startup_is_awaited(void);

/* Lets the jailer return with success. Does nothing the second time, or without a jailer. */
void startup_done(void);

/* ---- The jailer's side ---- */

/* Whether this executable knows STARTUP_FLAG. Firecracker and our own first release do not. */
bool startup_is_known_to(int executable);

/* Reads the pipe up to a NUL or its end. If the child does not know the flag, an empty pipe means success. */
int startup_await(int pipe, pid_t child, bool knows_flag, struct vmm_error *error);
