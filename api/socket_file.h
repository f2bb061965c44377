/* A socket that this process listens on, remembered so that even a signal handler can remove it. */
#pragma once

#include <stddef.h>
#include <sys/types.h>
#include <sys/un.h>

struct socket_file {
	char path[sizeof(((struct sockaddr_un *)NULL)->sun_path)]; /* "" for none */
	dev_t device;
	ino_t inode;
};

/* path is NULL for none. */
void socket_file_note(struct socket_file *file, const char *path);

/* Leaves the path alone if the file has been removed meanwhile, and another VM's has taken its place. */
void socket_file_remove(const struct socket_file *file);
