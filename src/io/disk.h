/*
 * The host's side of one drive. Requests complete later, on its loop, exactly once and in full.
 *
 * Handing a request to another thread costs several times what a cached write does, and io_uring hands over every
 * cached write on most filesystems. So the loop's own thread makes the calls that are quick, and may block in them.
 * Whatever would wait for the disk goes to an io_uring, and runs in parallel. Without a ring the thread makes every
 * call. A disk that has a ring and only reads never blocks.
 */
#pragma once

#include "base/iov.h"
#include "io/loop.h"
#include "io/ring.h"

/* The descriptors stay the caller's. */
struct disk_image {
	int fd;
	int direct_fd; /* the same with O_DIRECT, or -1 */
};

enum disk_operation {
	DISK_READ,
	DISK_WRITE,
	DISK_FLUSH,      /* covers the writes that have completed */
	DISK_PUNCH_HOLE, /* fallocate, so that the range reads as zero */
	DISK_ZERO_RANGE,
};

struct disk_request {
	enum disk_operation operation;
	uint64_t offset;
	struct iov data; /* to read or write; consumed. Its segments must outlive the request. */
	uint64_t length; /* to punch or zero */
	bool either_way; /* if the host cannot punch, zero; and the reverse */
	bool durable;    /* completes only after a flush that covers it */
	void (*done)(struct disk_request *request, int result); /* 0 or a negative errno */

	struct disk_request *next;
	uint32_t failed_syncs; /* the flusher's count when it was submitted */
	bool direct;
	bool was_cancelled;
};

/* First in, first out. Starts zeroed. */
struct disk_list {
	struct disk_request *first;
	struct disk_request *last;
};

/* See disk_flush.c. */
struct disk_flusher {
	struct loop_task task;
	struct disk_request sync;
	struct disk_list covered; /* by the sync that is running */
	struct disk_list waiting; /* for the next */
	bool running;
	bool dirty; /* a write has completed since the last sync began */
	bool lost;  /* the host has lost a write, and no flush has said so yet */
	bool has_readers;
	uint32_t failed_syncs;
	uint64_t unsynced_bytes;
	uint64_t began;
	uint64_t took_ns;
};

struct disk {
	struct loop *loop;
	struct disk_image image;
	struct disk_list queued;
	struct loop_task run_task;
	struct disk_flusher flusher;
	bool cannot_peek; /* the filesystem does not tell whether a read would wait */

	bool has_ring;
	bool may_block;     /* for the owner to set, if the loop's thread is the disk's alone */
	bool lacks_workers; /* the ring could not start a thread; the owner may clear it */
	uint32_t in_ring;
	struct io_uring ring;
	struct loop_watch ring_watch;
};

/* Whether this host lets us use io_uring: 0, or why not. */
int disk_probe_uring(void);

/* The next five are for the control thread. If no ring is to be had, has_ring stays false. */
void disk_init(struct disk *disk, struct disk_image image, bool wants_ring);
int disk_attach(struct disk *disk, struct loop *loop, struct vmm_error *error);

/* Once its loop has stopped. */
void disk_destroy(struct disk *disk);

/* No request may be in flight. A failure leaves the old image in use. */
int disk_change(struct disk *disk, struct disk_image image, struct vmm_error *error);

/* Flushes the image or, without write_back, only asks whether the host has lost a write. No request may be in flight.
 * The host reports a loss only once, so after a failure the next DISK_FLUSH fails too. */
int disk_sync(struct disk *disk, bool write_back);

/* The rest is for the loop's thread. Queues a request; done is never called from here. The queue is worked off at
 * disk_run, or else once the current handler has returned. */
void disk_submit(struct disk *disk, struct disk_request *request);

/* Starts what is queued, but for flushes, and completes whatever has finished by then: a cached transfer has. */
void disk_run(struct disk *disk);

/* Blocks until nothing is in flight. */
void disk_drain(struct disk *disk);
