#pragma once

#include "vm/vm.h"

/* The counters of a started VM's metadata service, or NULL if it has none. */
const struct counters *vm_mmds_counters(const struct vmm *vm);
