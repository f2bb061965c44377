/* Under Firecracker's name, what its supervisors and guests can observe is as they expect: docs/firecracker.md. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <string.h>

/* Firecracker's releases carry their version after the name. */
static inline bool called(const char *name)
{
	return strncmp(program_invocation_short_name, name, strlen(name)) == 0;
}

static inline bool as_firecracker(void)
{
	return called("firecracker");
}
