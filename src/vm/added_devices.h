/* Devices that a restore adds to those of the snapshot. */
#pragma once

#include "vm/vm.h"

/* Once vm has the snapshot's devices. New ones take the next places: pmems, nets, drives, then shares. */
int vm_add_to_restored(struct vmm *vm, const struct vmm_load_request *request, bool pic_only, struct vmm_error *error);
