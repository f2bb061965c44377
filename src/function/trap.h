/* What stands in for a function's kernel: descriptor tables, and exception handlers that only leave the VM. */
#pragma once

#include "function/space.h"
#include "kvm/bare.h"

#define TRAP_DOORBELL_PORT 0 /* the only one that ring 3 may use */

/* Fills the system page, and returns the state in which a vCPU starts. */
struct bare_entry trap_install(struct space *space);

/* Whether the vCPU stopped in a handler. */
bool trap_caught(const struct space *space, const struct bare_stop *stop);

/* The error for one that did: -EFAULT or -EILSEQ. */
int trap_explain(struct space *space, const struct bare_stop *stop, struct vmm_error *error);
