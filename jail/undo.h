/* What a start has made so far, so that one that fails can take it away again, and only that. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* A list, latest first. NULL is empty. */
struct undo;

/* Notes that name in the open folder is ours to remove. flags is for unlinkat. */
int undo_note(struct undo **undo, int folder, const char *name, int flags, struct vmm_error *error);

/* Opens the folder name in parent, making it first if it is absent. It does not follow a symbolic link. */
int undo_make_folder(struct undo **undo, int parent, const char *name, struct vmm_error *error);

/* Sets an open folder's owner and mode. */
int undo_give_folder(struct undo **undo, int folder, uid_t uid, gid_t gid, mode_t mode, struct vmm_error *error);

/* Empties the list, removing what it names if the start has failed. */
void undo_finish(struct undo **undo, bool failed);
