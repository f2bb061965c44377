/* What disk.c asks of its two engines. An engine makes one attempt at a request and reports the call's result. */
#pragma once

#include <linux/falloc.h>

#include "io/disk.h"

/* First in, first out. Starts zeroed. */
struct disk_list {
	struct disk_request *first;
	struct disk_request *last;
};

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

static inline int disk_fallocate_mode(const struct disk_request *request)
{
	return FALLOC_FL_KEEP_SIZE |
	       (request->operation == DISK_PUNCH_HOLE ? FALLOC_FL_PUNCH_HOLE : FALLOC_FL_ZERO_RANGE);
}

struct disk_engine {
	struct loop_watch watch; /* the engine sets fd, which becomes readable when an attempt has finished */
	struct disk_io *io;
	struct disk_list queued;
	uint32_t in_flight;

	/* Starts what is queued. Returns false if some of it has to be offered again later. */
	bool (*submit)(struct disk_engine *engine);
	/* Moves the attempts that have finished to the list, with their outcome. With wait, sleeps a while first
	 * if there are none. */
	void (*reap)(struct disk_engine *engine, struct disk_list *finished, bool wait);
	/* Control thread. Puts a descriptor, or -1, in a slot. */
	int (*set_file)(struct disk_engine *engine, uint32_t slot, int fd);
	void (*destroy)(struct disk_engine *engine);
};

/* Each returns 0 or a negative errno. */
int disk_uring_create(struct disk_engine **engine);
int disk_workers_create(struct disk_engine **engine);

int disk_workers_start(struct disk_engine *engine, struct thread_hook hook, struct vmm_error *error);
