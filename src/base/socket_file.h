/* A socket that this process listens on, remembered so that even a signal handler can remove it. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/un.h>

struct socket_file {
	char path[sizeof(((struct sockaddr_un *)NULL)->sun_path)]; /* "" for none */
	dev_t device;
	ino_t inode;
};

/* Between these two the calling thread takes no signal that can wait. Make a socket and note it there, or a signal that
 * ends the process could leave it behind. */
sigset_t socket_file_hold_signals(void);
void socket_file_release_signals(const sigset_t *earlier);

/* path is NULL for none. Returns false, with errno set, if there is nothing at the path. */
bool socket_file_note(struct socket_file *file, const char *path);

/* Whether path leads to it. The file may have been removed meanwhile, and the path be another VM's by now. */
bool socket_file_is_at(const struct socket_file *file, const char *path);

/* Leaves another's alone. */
void socket_file_remove(const struct socket_file *file);
