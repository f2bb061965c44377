/* Whole files: sparse copies, and replacing one so that a failure leaves the old one as it was. */
#pragma once

#include <limits.h>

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

/* Returns a private copy with no name, made in folder or, if that is NULL, beside the path near or else in /var/tmp. */
int file_private_copy(struct file_range from, const char *folder, const char *near, struct vmm_error *error);

/* The next version of a file. */
struct file_draft {
	int fd;
	int old_fd;    /* the present version, or -1 */
	bool in_place; /* fd is the target itself, with its old contents */
	char target[PATH_MAX];
	char temporary[PATH_MAX + 16];
};

#define FILE_DRAFT_NONE                                                                                                \
	{                                                                                                              \
		.fd = -1, .old_fd = -1                                                                                 \
	}

/* Opens an empty file beside path. A target that a rename would cut off from its other name is opened in place: a
 * mount point, or an empty file with a second link. */
int file_draft_open(struct file_draft *draft, const char *path, struct vmm_error *error);

/* Whether two open drafts have one target. */
bool file_drafts_collide(const struct file_draft *a, const struct file_draft *b);

/* Takes the result of writing to the draft, 0 or a negative errno, and explains a failure. */
int file_draft_check(const struct file_draft *draft, int result, struct vmm_error *error);

/* Gets the contents on to the disk. Only then may the draft be committed. */
int file_draft_sync(struct file_draft *draft, struct vmm_error *error);
int file_draft_commit(struct file_draft *draft, struct vmm_error *error);

/* Removes the draft unless it was committed. */
void file_draft_close(struct file_draft *draft);
#define AUTO_DRAFT __attribute__((cleanup(file_draft_close)))

bool file_same(int a, int b);
