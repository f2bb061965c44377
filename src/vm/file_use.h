/*
 * Keeps an output off the files that are in use. Files are told by inode, so links and renames make no difference.
 *
 * A file is kept (a kernel, an image), appended to (the console, a log) or replaced (a snapshot). Several writers may
 * append to one file. No other two uses go together.
 */
#pragma once

#include "base/file.h"

enum file_role { FILE_AS_STATE, FILE_AS_MEMORY, FILE_AS_WORKING_SET };

/* Examines a draft that a started VM is to write, and refuses a target that is in use. */
int vm_examine_output(struct vmm *vm, struct file_draft *draft, const char *path, enum file_role role,
		      struct vmm_error *error);

/* Refuses, as a kernel or an image, a file that is being appended to. path may be NULL. */
int vm_check_input(const struct vmm *vm, const char *path, struct vmm_error *error);

/* Before a start or a restore: checks all inputs, and the console's file. */
int vm_check_files(struct vmm *vm, struct vmm_error *error);
