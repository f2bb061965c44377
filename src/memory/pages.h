/* Sets of RAM's pages, as bitmaps, and writing them to a flat file. Only while nothing changes the memory. */
#pragma once

#include "memory/memory.h"

/* Each returns a bitmap for free(), or NULL if there is no memory. It may hold pages that need not be there. */

/* The pages that may hold anything but zeros. */
uint64_t *pages_used(const struct memory *memory);

/* The pages that may have changed: with track_writes those marked dirty, else also all that were ever touched. */
uint64_t *pages_changed(const struct memory *memory);

/* The pages that this process has mapped now, exactly; also while the guest runs. Needs /proc. The caller frees
 * *pages, even after a failure. */
int pages_mapped(const struct memory *memory, uint64_t **pages, struct vmm_error *error);

void pages_mark_clean(struct memory *memory);

enum pages_zeros {
	PAGES_SKIP_ZEROS,  /* the file is empty */
	PAGES_PUNCH_ZEROS, /* it has older contents, and a hole means zeros */
	PAGES_WRITE_ZEROS, /* a hole means unchanged */
};

/* Returns 0 or a negative errno. */
int pages_write(const struct memory *memory, const uint64_t *pages, enum pages_zeros zeros, int fd);
