/* A server in a snapshot. Both need it to be at rest. */
#pragma once

#include "devices/fs/server.h"
#include "state/state.h"

/* Fails if the guest has a file open that no restore could find. */
int fs_server_save(struct fs_server *server, struct state_writer *writer, struct vmm_error *error);

/* Into a new server, whose directory need not be the one that was saved. Fails if an open file is not there. */
int fs_server_load(struct fs_server *server, struct state_reader reader, struct vmm_error *error);
