/* A template is a directory with a snapshot, whose state holds the scratch disk, and a note of what it relies on. */
#pragma once

#include "base/error.h"

#define IMAGE_ID "image" /* of the drive or pmem device that is the root image */

/* Pauses the VM and keeps it in a directory that exists. Clones of an earlier template there are unharmed. */
int template_save(struct vmm *vm, const char *folder, struct vmm_error *error);

/* Makes vm a running clone, with net behind its interface. */
int template_load(struct vmm *vm, const char *folder, const struct vmm_net *net, struct vmm_error *error);
