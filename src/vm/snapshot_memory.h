/* A snapshot's memory file: flat RAM, with a mark in one page that ties it to its state file. */
#pragma once

#include "base/file.h"
#include "boot/boot.h"
#include "memory/memory.h"

#define SNAPSHOT_MARK_OFFSET (BOOT_MARK_PAGE.value)

/* Random, and the same for two snapshots only if they hold the same memory. All zeros stand for none. */
struct snapshot_id {
	uint8_t bytes[16];
};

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

/* A file that is being written in place has an unfinished mark, which no state file matches. Its id is what the file is
 * to become, and since is the whole snapshot that it was, if writing the same pages again would complete it. */
bool snapshot_mark_is_unfinished(const struct snapshot_mark *mark);

/* Whether the file was on its way from the one snapshot to the other. */
bool snapshot_mark_resumes(const struct snapshot_mark *mark, struct snapshot_id from, struct snapshot_id to);

/* The first and the last step of writing pages to a draft; each returns 0 or a negative errno. base is the mark of what
 * the pages are laid over, or zeros. zeroed is the list of a diff, whose mark has a since. */
int snapshot_mark_begin(const struct file_draft *draft, const struct snapshot_mark *base, struct snapshot_id id);
int snapshot_mark_finish(const struct file_draft *draft, struct snapshot_id id, struct snapshot_id since,
			 const uint64_t *zeroed, uint64_t size);

/* Gives zeros for a file that has no mark. */
int snapshot_mark_read(int fd, struct snapshot_mark *mark, struct vmm_error *error);
