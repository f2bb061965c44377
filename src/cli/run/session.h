/* The host's side of a session with the agent (agent/protocol.h). */
#pragma once

#include "cli/run/watch.h"

/* Starts zeroed. */
struct session {
	const struct run_options *options;
	struct watch *watch;
	struct place *sources;      /* one for each --copy-in */
	struct place *destinations; /* one for each --copy-out */
	int status;
	struct vmm_error error;
	struct channel channel;
	struct stream streams[STREAM_COUNT];
};

/* Opens the host's side of each copy, before the guest can have a say in where its path leads. */
int session_open(struct session *session, struct watch *watch, struct vmm_error *error);

/* Takes the connection fd and does all that the options ask: the machine if it is the watch's, files in, the command,
 * files out. Reports what goes wrong, and returns the exit status. */
int session_run(struct session *session, int fd);

/* Ends a session that gave 0 in a way that leaves the guest fit for a snapshot. Returns the exit status. */
int session_settle(struct session *session);
