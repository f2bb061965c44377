/* One use of a sandbox by the command line, step by step. Each step reports its own failure, and returns 0 or the exit
 * status to end with. */
#pragma once

#include "cli/run/paths.h"
#include "cli/run/watch.h"

struct session {
	struct run_options options;
	struct paths paths;
	struct watch watch;
	struct listener listener;
	struct name_paths other; /* of the VM that it is attached to */
	struct vmm_sandbox *sandbox;
	bool has_run;    /* its own guest has been resumed */
	char **composed; /* options.command, once the image has had its say */
	struct vmm_error error;
};

/* Either of these comes first. Both confine the process. */
int session_create(struct session *session);
int session_attach(struct session *session);

/* Copies in, runs the command in the foreground, and copies out. Returns the command's status too. */
int session_run(struct session *session);

/* session_copy.c. The second takes the status so far, and returns the new one. */
int session_copy_in(struct session *session);
int session_copy_out(struct session *session, int status);

/* Keeps session->error in the record, as the cause of the end. Returns the status. */
int session_note_failure(struct session *session, int result);

/* If the guest can write to a share or a volume: ends its processes, and waits until all is written. Takes the status
 * so far, and returns the new one. */
int session_unmount(struct session *session, int status);
#define SESSION_UNMOUNT_WAIT_NS (60 * NS_PER_S) /* after the grace period */
#define SESSION_UNFINISHED "the guest had not finished writing to its shares and volumes; what it synced is kept"

/* The command that the options describe, with no streams. */
struct vmm_command session_command(const struct session *session);

/* Reports session->error for a result of the library's or the watch's. outcome may be NULL. */
int session_fail(struct session *session, int result, const struct vmm_outcome *outcome);

#define SESSION_OUT_OF_MEMORY "the guest ran out of memory, and its kernel killed a process; --memory gives it more"
