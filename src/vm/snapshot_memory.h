/* A snapshot's memory file: flat RAM, with a mark in one page that ties it to its state file. */
#pragma once

#include "base/file.h"
#include "memory/memory.h"

/* Random, and the same for two snapshots only if they hold the same memory. All zeros stand for none. */
struct snapshot_id {
	uint8_t bytes[16];
};

#define SNAPSHOT_ID_TEXT_BYTES (2 * sizeof(struct snapshot_id) + 1)

struct snapshot_mark {
	char magic[8];
	struct snapshot_id id;
	struct snapshot_id since; /* the snapshot that a diff builds on; none in a file that is whole */
};

bool snapshot_id_equal(struct snapshot_id a, struct snapshot_id b);
bool snapshot_id_is_none(struct snapshot_id id);

/* Writes memory to the draft as the snapshot id: all of it if since is none, else what has changed since then. A diff
 * is merged into what the target holds. */
int snapshot_memory_write(const struct memory *memory, struct file_draft *draft, struct snapshot_id id,
			  struct snapshot_id since, struct vmm_error *error);

/* Fails unless the mark is that of the snapshot id. */
int snapshot_mark_check(const struct snapshot_mark *mark, struct snapshot_id id, struct vmm_error *error);

/* Gives zeros for a file that has no mark. */
int snapshot_mark_read(int fd, struct snapshot_mark *mark, struct vmm_error *error);
