/*
 * Disk requests that complete later on the IO thread, through io_uring or through worker threads.
 *
 * One struct disk_io serves a whole VM, and sets up each engine only if a file asks for it. A request completes
 * exactly once and in full: short transfers are continued here.
 */
#pragma once

#include "base/iov.h"
#include "io/loop.h"

/* A drive may open its image twice, and one drive at a time has both an old and a new image. */
#define DISK_MAX_FILES (2 * VMM_MAX_DEVICES + 2)

struct disk_io;

struct disk_file {
	int fd;
	enum vmm_io_engine engine;
	uint32_t slot;
};

enum disk_operation {
	DISK_READ,
	DISK_WRITE,
	DISK_FLUSH,      /* fdatasync: covers the writes that have completed, and shared mappings */
	DISK_PUNCH_HOLE, /* fallocate, so that the range reads as zero */
	DISK_ZERO_RANGE,
};

struct disk_request {
	enum disk_operation operation;
	const struct disk_file *file;
	uint64_t offset;
	struct iov data; /* to read or write; consumed. Its segments must outlive the request. */
	uint64_t length; /* to punch or zero */
	void (*done)(struct disk_request *request, int result); /* 0 or a negative errno */

	struct disk_request *next;
	int64_t outcome;
};

/* Whether this host lets us use io_uring: 0, or why not. */
int disk_probe_uring(void);

/* The next five are for the control thread. */
int disk_io_create(struct loop *loop, struct disk_io **io, struct vmm_error *error);

/* Makes fd, which stays the caller's, usable in requests. An engine's first file must come before disk_io_start.
 * If io_uring is not to be had, file->engine says VMM_IO_SYNC. */
int disk_io_add(struct disk_io *io, int fd, enum vmm_io_engine engine, struct disk_file *file, struct vmm_error *error);

/* No request on the file may be in flight. */
void disk_io_remove(struct disk_io *io, const struct disk_file *file);

/* Starts the worker threads, if any file needs them. */
int disk_io_start(struct disk_io *io, struct thread_hook hook, struct vmm_error *error);

/* After disk_io_drain and loop_stop. Accepts NULL. */
void disk_io_destroy(struct disk_io *io);

/* The rest is for the IO thread. Queues a request; done is never called from here. The queue goes to the kernel, as one
 * batch, at disk_io_flush or else once the current handler has returned. */
void disk_io_submit(struct disk_io *io, struct disk_request *request);

/* Hands over what is queued, and completes whatever has finished by now: a cached read has. */
void disk_io_flush(struct disk_io *io);

/* Blocks until nothing is in flight. */
void disk_io_drain(struct disk_io *io);
