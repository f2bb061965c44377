/* What the three parts of a disk ask of each other. */
#pragma once

#include <linux/falloc.h>

#include "io/disk.h"

/* A cached transfer larger than this would hold up the loop, so it goes to the kernel's workers. */
#define DISK_INLINE_BYTES (2 * MIB)

static inline void disk_list_add(struct disk_list *list, struct disk_request *request)
{
	request->next = NULL;
	*(list->first ? &list->last->next : &list->first) = request;
	list->last = request;
}

static inline struct disk_request *disk_list_take(struct disk_list *list)
{
	struct disk_request *request = list->first;

	if (request)
		list->first = request->next;
	return request;
}

static inline struct disk_list disk_list_take_all(struct disk_list *list)
{
	struct disk_list all = *list;

	list->first = NULL;
	return all;
}

static inline int disk_fallocate_mode(const struct disk_request *request)
{
	return FALLOC_FL_KEEP_SIZE |
	       (request->operation == DISK_PUNCH_HOLE ? FALLOC_FL_PUNCH_HOLE : FALLOC_FL_ZERO_RANGE);
}

/* disk.c. Takes what one call gave for a request: completes the request, or queues what is left of it. */
void disk_conclude(struct disk *disk, struct disk_request *request, int64_t outcome);

/* Makes the request's call on this thread, and concludes it. */
void disk_call(struct disk *disk, struct disk_request *request);

/* Queues the request for disk_run, as it is. */
void disk_enqueue(struct disk *disk, struct disk_request *request);

/* disk_ring.c. The first two return 0 or a negative errno. */
int disk_ring_create(struct disk *disk);
int disk_ring_set_image(struct disk *disk, struct disk_image image);

/* Returns false if the ring has no room for now. */
bool disk_ring_add(struct disk *disk, struct disk_request *request);

/* Returns false if the kernel has to be asked again later. */
bool disk_ring_submit(struct disk *disk);

/* Concludes what has finished. With wait, sleeps a while first if nothing has. */
void disk_ring_reap(struct disk *disk, bool wait);

/* disk_flush.c */
void disk_flusher_init(struct disk *disk);
void disk_flusher_new_image(struct disk *disk);
void disk_flusher_add(struct disk *disk, struct disk_request *request);

/* Starts a sync, if requests wait for one and none is running. */
void disk_flusher_run(struct disk *disk);
