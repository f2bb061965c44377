/*
 * The user's converted images, in $XDG_CACHE_HOME/vmm/images:
 *
 *   ID.img      an image. It never changes, and appears whole.
 *   KEY.name    which image a name stands for. KEY is the name's hash.
 *   KEY.work/   a pull of that name, under a lock on the directory
 *
 * Reading takes no lock, and so works in a cache that is read-only.
 */
#pragma once

#include <time.h>

#include "image/digest.h"
#include "image/reference.h"

struct cache {
	char folder[PATH_MAX - 128]; /* leaves room for the names in it */
};

struct cache_name {
	char id[SHA256_HEX_SIZE];
	char stamp[128]; /* the state of a file that the image was made from, or "-" */
	char name[REFERENCE_SIZE];
};

struct cache_row {
	char id[SHA256_HEX_SIZE];
	char *name; /* NULL if no name stands for the image any more */
	uint64_t size;
	time_t made;
};

int cache_locate(struct cache *cache, struct vmm_error *error);
void cache_image_path(const struct cache *cache, const char *id, char path[PATH_MAX]);

/* Whether the name stands for an image that is there. */
bool cache_find(const struct cache *cache, const char *name, struct cache_name *found);

/* Waits for any other pull of the name. Then folder is the caller's, until cache_end_work. If that pull was killed,
 * its files are still there. */
struct cache_work {
	int lock;
	char folder[PATH_MAX - 32];
};
int cache_begin_work(const struct cache *cache, const char *name, struct cache_work *work, struct vmm_error *error);
void cache_end_work(struct cache_work *work);

/* Takes in the image at path, unless one with that ID is there already, and gives it the name. */
int cache_add(const struct cache *cache, const struct cache_work *work, const char *path, const struct cache_name *name,
	      struct vmm_error *error);

/* One row for each name and each image without one, sorted. Returns their number. Free them with cache_rows_free. */
int cache_list(const struct cache *cache, struct cache_row **rows, struct vmm_error *error);
void cache_rows_free(struct cache_row *rows, int count);

/* Takes a name, or an ID or its start. An image goes with its last name. VMs that run from it are not disturbed. */
int cache_remove(const struct cache *cache, const char *text, struct vmm_error *error);
