/*
 * What others can know of a named VM without its help: one file, with a header and a ring of its command's output.
 * Only the VM's process writes it, and holds a lock on it for as long as it lives.
 */
#pragma once

#include "base/error.h"

enum record_state {
	RECORD_STARTING,
	RECORD_RUNNING,
	RECORD_EXITED, /* the command has, and the VM runs on */
	RECORD_ENDED,
	RECORD_FAILED, /* the file stays, so that somebody can learn why */
};

enum record_output {
	OUTPUT_KEPT,
	OUTPUT_FOREGROUND, /* it goes to the caller of `vmm run` */
	OUTPUT_LOST,       /* the template's agent is too old to follow a detached command */
};

struct record_header {
	uint64_t cell_count; /* written so far */
	uint64_t started_ns; /* by CLOCK_BOOTTIME */
	uint64_t memory_mib;
	uint32_t cpus;
	uint32_t pid;
	uint32_t grace_ms;
	uint32_t unmount_ms; /* how long its volumes may take to be written, after the grace period */
	uint32_t state;
	uint32_t output;
	int32_t status; /* the command's; or, once the VM has ended, its own. -1 before either. */
};

struct record_cause {
	char message[512];
	char console[4 * KIB];
};

struct record {
	int fd;
	struct record_header header;
};

/* ---- The VM's process. A write that fails, as on a full disk, is ignored: it must not end the VM. ---- */

int record_create(struct record *record, const char *path, struct vmm_error *error);

/* Writes record->header. */
void record_update(const struct record *record);

/* Adds output of stdout (1) or stderr (2). */
void record_append(struct record *record, uint8_t stream, const char *bytes, size_t length);

void record_set_cause(const struct record *record, const struct record_cause *cause);

/* ---- Others ---- */

/* Reads the header again. Returns whether the VM's process was alive just before. */
bool record_refresh(struct record *record);

/* The message is empty if there is none. */
void record_get_cause(const struct record *record, struct record_cause *cause);

/* Writes the output from *next up to the header's count to our stdout and stderr, and says so if some is gone. */
int record_replay(struct record *record, uint64_t *next, struct vmm_error *error);
