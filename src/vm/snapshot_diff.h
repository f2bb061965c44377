/*
 * Which pages of a diff's memory file are its own. A page that holds anything but zeros always is. Holes cannot tell
 * for the others, since filesystems and copies round, fill and make them. So a diff lists its pages of zeros, behind
 * its mark. Release 1 wrote no list, and there only the holes can tell. docs/snapshots.md has the format.
 */
#pragma once

#include "vm/snapshot_memory.h"

struct diff {
	int fd;
	uint64_t size;
	uint64_t *data;   /* a bit for each page that is no hole */
	uint64_t *zeroed; /* a bit for each page that is the diff's own even if it holds only zeros */
	bool listed;
	bool doubtful; /* it has no list, and its holes may not be exact; zeroed is empty */
};

/* Reads the list, or else goes by the holes. fd stays the caller's. Call diff_free even after a failure. */
int diff_read(struct diff *diff, int fd, const char *path, bool trust_holes, struct vmm_error *error);
void diff_free(struct diff *diff);

/* The refusal of a doubtful diff. */
int diff_doubt(const char *path, struct vmm_error *error);

/* The list of a large memory has one bit for several pages. This extends zeroed to whole such groups, all of whose
 * pages the file must then hold, and returns whether it had to. */
bool diff_widen(uint64_t *zeroed, uint64_t size);

/* Clears the bits of the pages that the mark and the list take. */
void diff_leave_out_list(uint64_t *pages, uint64_t size);

/* Writes the list for a diff that is to get this mark. Returns 0 or a negative errno. */
int diff_write_list(int fd, uint64_t size, const uint64_t *zeroed, const struct snapshot_mark *mark);
