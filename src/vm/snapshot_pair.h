/*
 * Replacing a snapshot's two files as one. Both drafts are synced and get their temporary names, and then the memory
 * file is renamed. From that moment the new snapshot stands: until the state file has been renamed too, a load finds it
 * under its temporary name, by the id in the memory's mark. A writer that dies leaves one of these:
 *
 *	the memory's draft, and perhaps the state's	the old snapshot stands, and the drafts are removed
 *	only the state's draft				the new snapshot stands, and the draft is renamed
 *
 * The next load or writer does that. A writer holds the state's temporary name over both renames, so two cannot mix.
 */
#pragma once

#include "vm/snapshot_file.h"

struct snapshot_pair {
	struct file_draft state;
	struct file_draft memory;
};

#define SNAPSHOT_PAIR_NONE                                                                                             \
	{                                                                                                              \
		FILE_DRAFT_NONE, FILE_DRAFT_NONE                                                                       \
	}

/* Creates both drafts, once they have been examined. */
int snapshot_pair_create(struct snapshot_pair *pair, struct vmm_error *error);

/* Writes the "memory" record, by which a load that is not told the memory's file can find it after a crash. */
void snapshot_pair_save(const struct snapshot_pair *pair, struct state_writer *writer);

/* Both drafts must have been synced. */
int snapshot_pair_commit(struct snapshot_pair *pair, struct vmm_error *error);
void snapshot_pair_close(struct snapshot_pair *pair);

/* Opens the state file that goes with the memory, as snapshot_file_open does. memory_path is NULL if a handler serves
 * the memory. *memory_fd becomes the memory file, or -1 if it cannot be opened, which is no failure here. */
int snapshot_pair_open(struct snapshot_file *file, const char *state_path, const char *memory_path, int *memory_fd,
		       struct vmm_error *error);
