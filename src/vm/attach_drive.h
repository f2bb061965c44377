/* What snapshots need to know of drives. */
#pragma once

#include "base/file.h"
#include "vm/vm.h"

/* The whole of the image that the drive works on. */
struct file_range vm_drive_image(const struct vm_device *device);

/* Adds an ephemeral drive that starts as a copy of contents, which lie in the file at the path near. */
int vm_drive_add_saved(struct vmm *vm, const struct vmm_drive *config, struct file_range contents, const char *near,
		       struct vmm_error *error);
