/* Whole files: sparse copies, and replacing one so that a failure leaves the old one as it was. */
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "base/fd.h"

struct file_range {
	int fd;
	uint64_t offset;
	uint64_t length;
};

/* Finds the first run of data at or after *offset and before end. Returns 1 with *offset and *length set, 0 if there
 * is none, or a negative errno. */
int file_next_data(int fd, uint64_t *offset, uint64_t *length, uint64_t end);

/* Copies the data, zeros included, and leaves what lies under the holes alone. Returns 0 or a negative errno. */
int file_overlay(struct file_range from, int to, uint64_t to_offset);

/* Copies into a part of a file that is still empty, and extends the file to its end. Shares the blocks where the
 * filesystem can, and keeps the holes. Returns 0 or a negative errno. */
int file_clone(struct file_range from, int to, uint64_t to_offset);

/* The same, but the file is long enough already. */
int file_share_or_copy(struct file_range from, int to, uint64_t to_offset);

/* Returns an empty file with no name, for a copy of the file original. It is made in folder or, if that is NULL, beside
 * the path near or else in /var/tmp. */
int file_private_open(int original, const char *folder, const char *near, struct vmm_error *error);

/* The same, with the copy in it. */
int file_private_copy(struct file_range from, const char *folder, const char *near, struct vmm_error *error);

/* Opens the folder that holds path, as open does. */
int file_open_folder(const char *path, int flags);

static inline bool file_same_inode(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* These compare inodes, and are false for what cannot be examined. */
bool file_same(int a, int b);
bool file_is_at(int fd, const char *path);

/* Whether its filesystem is a network's or a program's, or cannot be examined. */
bool file_is_remote(int fd);

/* Refuses a file that a VM of any process has locked as its image. path is for the message. */
int file_check_unlocked(int fd, const char *path, struct vmm_error *error);

/* Each returns 0 or a negative errno. */
MUST_USE int file_resize(int fd, uint64_t size);
MUST_USE int file_sync_data(int fd);

/* RLIMIT_FSIZE in bytes, or UINT64_MAX if there is none. */
uint64_t file_size_limit(void);

/* Refuses a size that would get the process a SIGXFSZ. what names the contents, as in "the guest's memory". */
int file_check_size_limit(uint64_t size, const char *what, struct vmm_error *error);

/* Returns a memfd of that size, all holes. name is as what above. */
int file_create_in_memory(const char *name, uint64_t size, struct vmm_error *error);

/* Keeps everybody from changing such a file. */
int file_seal(int fd, struct vmm_error *error);

/* ---- The next version of a file: file_draft.c ---- */

#define FILE_DRAFT_SUFFIX ".vmm-new"

enum file_verdict { FILE_DISCARD, FILE_COMMIT, FILE_LEAVE };

struct file_draft {
	int fd;
	int old_fd;     /* the present version, or -1 */
	bool in_place;  /* fd is the target itself, with its old contents */
	bool named;     /* temporary is its name */
	bool committed; /* target is its name */
	bool kept;      /* set this to leave it under its temporary name, for a later judge */
	bool holds_signals;

	/* Optional. Decides about a draft of this target whose writer has died: a verdict, or a negative errno. */
	int (*judge)(const struct file_draft *draft, int left_fd);
	const void *context;

	char target[PATH_MAX];
	char temporary[PATH_MAX + 32];
};

#define FILE_DRAFT_NONE                                                                                                \
	{                                                                                                              \
		.fd = -1, .old_fd = -1                                                                                 \
	}

/* Only fills in target and temporary, following symbolic links. Returns 0 or a negative errno. */
int file_draft_locate(struct file_draft *draft, const char *path);

/* Also opens the present version, and changes nothing yet. A target that a rename would cut off from its other name is
 * to be written in place: a mount point, or an empty file with a second link. */
int file_draft_examine(struct file_draft *draft, const char *path, struct vmm_error *error);

/* Whether two examined drafts have one target. */
bool file_drafts_collide(const struct file_draft *a, const struct file_draft *b);

/* Opens fd for an examined draft: an empty file, unless it is in place. A target that is locked is refused. */
int file_draft_create(struct file_draft *draft, struct vmm_error *error);

/* Examines and creates. */
int file_draft_open(struct file_draft *draft, const char *path, struct vmm_error *error);

/* For a writer that takes long. If a signal then ends it, a named draft stays until the next writer clears it away. */
void file_draft_release_signals(struct file_draft *draft);

/* Takes the result of writing to the draft, 0 or a negative errno, and explains a failure. */
int file_draft_check(const struct file_draft *draft, int result, struct vmm_error *error);

/* Gets the contents on to the disk. Only then may the draft be named or committed. */
int file_draft_sync(struct file_draft *draft, struct vmm_error *error);

/* Gives it its temporary name, after waiting for another writer that has it. Only a draft that must be found after a
 * crash needs this call, and then file_draft_sync_folder. */
int file_draft_name(struct file_draft *draft, struct vmm_error *error);
int file_draft_sync_folder(const struct file_draft *draft, struct vmm_error *error);

/* Replaces the target. After a failure, committed tells whether only the folder's sync is missing. */
int file_draft_commit(struct file_draft *draft, struct vmm_error *error);

/* Removes the draft unless it was committed or is to be kept. */
void file_draft_close(struct file_draft *draft);
#define AUTO_DRAFT __attribute__((cleanup(file_draft_close)))

/* Has the judge deal with what a dead writer left under a located draft's temporary name; without a judge that is
 * discarded. Returns 0, -EAGAIN if the writer is alive, or another negative errno. */
int file_draft_settle(const struct file_draft *draft);
