/*
 * Named VMs. There is no daemon. In a directory that only its user can enter, each has a socket with its name and a
 * record (record.h) with a dot before that name. Whoever connects to the socket is handed a connection to the agent.
 */
#pragma once

#include <sys/un.h>

#include "cli/run/record.h"

struct name_paths {
	const char *name;
	char folder[sizeof(((struct sockaddr_un *)NULL)->sun_path)];
	char socket[sizeof(((struct sockaddr_un *)NULL)->sun_path)];
	char record[sizeof(((struct sockaddr_un *)NULL)->sun_path) + 1];
};

/* Makes the directory if it is missing, and checks that it is private. With no name it fills in only the folder. */
int names_find(struct name_paths *paths, const char *name, struct vmm_error *error);

/* Connects to the VM's socket, without waiting. -ENOENT if no such VM runs, with the cause if it has failed. */
int names_dial(const struct name_paths *paths, struct vmm_error *error);

/* Opens the record of a VM that runs or has failed; record->fd is -1 if a running one has none. Removes what a killed
 * VM has left. Returns 1 if it runs, 0 if it has failed, or -ENOENT. */
int names_look_up(const struct name_paths *paths, struct record *record, struct vmm_error *error);
