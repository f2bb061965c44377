/* The programs that config.json wants run on the host at points in a container's life. */
#pragma once

#include "container/state.h"

/* Ends with "". */
extern const char hook_points[][16];

void hooks_check(struct node hooks);

/* Each gets the container's state on stdin. The first failure ends the list, unless the specification only wants a
 * warning for it. */
int hooks_run(struct oci_state *state, const char *point, struct vmm_error *error);
