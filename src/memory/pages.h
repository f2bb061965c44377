/* Sets of RAM's pages, as bitmaps, and writing them to a flat file. Only while nothing changes the memory. */
#pragma once

#include "memory/memory.h"

void pages_add(uint64_t *pages, const uint64_t *more, uint64_t size);

void pages_add_range(uint64_t *pages, uint64_t first, uint64_t end);

/* Adds the pages of a file that are no holes. Returns 0 or a negative errno. */
int pages_add_data(uint64_t *pages, int fd, uint64_t size);

/* The first page from page on that is in the set, or that is not; end if there is none before that. */
uint64_t pages_next(const uint64_t *pages, uint64_t page, uint64_t end);
uint64_t pages_next_absent(const uint64_t *pages, uint64_t page, uint64_t end);

struct page_run {
	uint64_t first, end;
};

/* Moves on to the next pages in a row, at most longest of them, from a zeroed run to begin with. Returns false if there
 * are none below total. */
bool pages_next_run(const uint64_t *pages, uint64_t total, uint64_t longest, struct page_run *run);

uint64_t pages_count_runs(const uint64_t *pages, uint64_t end);

bool page_is_zero(const uint8_t *bytes);

/* Each returns a bitmap for free(), or NULL if there is no memory. It may hold pages that need not be there. */

/* The pages that may hold anything but zeros. */
uint64_t *pages_used(const struct memory *memory);

/* The pages that may have changed: with track_writes those marked dirty, else also all that were ever touched. */
uint64_t *pages_changed(const struct memory *memory);

/* Exactly those among some pages that hold only zeros. */
uint64_t *pages_of_zeros(const struct memory *memory, const uint64_t *among);

/* The pages that this process has mapped now, exactly; also while the guest runs. Needs /proc. The caller frees
 * *pages, even after a failure. */
int pages_mapped(const struct memory *memory, uint64_t **pages, struct vmm_error *error);

/* Opens the process's page map, as open does. */
int pages_open_map(void);

/* Adds the pages that are the process's own and no file's; also while the guest runs. Returns 0 or -EIO. */
int pages_add_private(const struct memory *memory, uint64_t *pages, int pagemap);

void pages_mark_clean(struct memory *memory);

enum pages_zeros {
	PAGES_SKIP_ZEROS,  /* the file is empty */
	PAGES_PUNCH_ZEROS, /* it has older contents, and a hole means zeros */
	PAGES_WRITE_ZEROS, /* it is a diff */
};

/* Returns 0 or a negative errno. */
int pages_write(const struct memory *memory, const uint64_t *pages, enum pages_zeros zeros, int fd);
