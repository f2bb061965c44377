/* The metadata service's settings. The service itself is shared by the interfaces that offer it. */
#pragma once

#include "vm/vm.h"

struct mmds;

bool vm_mmds_serves(const struct vmm *vm, const char *iface_id);

/* The service of the interfaces that are attached, or NULL. */
struct mmds *vm_mmds_find(const struct vmm *vm);
