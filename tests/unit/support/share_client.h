/* A FUSE client that calls a share's server directly, as the guest's kernel would through the device. Calls return 0 or
 * more, or the negative errno of the reply. It aborts when it is misused. */
#pragma once

#include "devices/fs/request.h"

#define ROOT FUSE_ROOT_ID

struct client {
	struct vmm_share config;
	int fd;
	struct fs_server *server;
	uint32_t uid; /* of the caller in the guest */
	uint32_t gid;
	struct fuse_entry_out entry; /* of the last call that gave one */
};

struct bytes {
	const void *start;
	size_t length;
};
#define OBJECT(object) ((struct bytes){ &(object), sizeof(object) })
#define TEXT(text) ((struct bytes){ text, strlen(text) + 1 })
#define NOTHING ((struct bytes){ NULL, 0 })

/* Serves client->config. */
void client_start(struct client *client, uint32_t max_descriptors);
void client_stop(struct client *client);

/* Saves the server, and loads that into a new one for path. If either fails, the old one stays. */
int client_migrate(struct client *client, const char *path, struct vmm_error *error);

/* Returns the length of the reply. */
int client_call(struct client *client, uint32_t opcode, uint64_t node, struct bytes argument, struct bytes first,
		struct bytes second, void *reply, size_t room);

/* A missing name gives -ENOENT. */
int client_lookup(struct client *client, uint64_t parent, const char *name);
void client_forget(struct client *client, uint64_t node, uint64_t lookups);
int client_getattr(struct client *client, uint64_t node, struct fuse_attr *attributes);
int client_setattr(struct client *client, uint64_t node, struct fuse_setattr_in change);

/* These two return a handle. */
int client_create(struct client *client, uint64_t parent, const char *name, int flags, uint32_t mode);
int client_open(struct client *client, uint64_t node, int flags);

int client_release(struct client *client, uint64_t node, int handle);
int client_read(struct client *client, uint64_t node, int handle, void *buffer, size_t length, uint64_t offset);
int client_write(struct client *client, uint64_t node, int handle, struct bytes data, uint64_t offset);
int client_mkdir(struct client *client, uint64_t parent, const char *name, uint32_t mode);
int client_mknod(struct client *client, uint64_t parent, const char *name, uint32_t mode);
int client_symlink(struct client *client, uint64_t parent, const char *name, const char *target);
int client_link(struct client *client, uint64_t node, uint64_t parent, const char *name);
int client_remove(struct client *client, uint32_t opcode, uint64_t parent, const char *name);
int client_rename(struct client *client, uint64_t parent, const char *name, uint64_t new_parent, const char *new_name,
		  uint32_t flags);
int client_setxattr(struct client *client, uint64_t node, const char *name, const char *value);
int client_getxattr(struct client *client, uint64_t node, const char *name, char *value, size_t room);

/* Lists a page at a time, and returns the number of entries but "." and "..". visit may be NULL. */
int client_list(struct client *client, uint64_t node, bool plus,
		void (*visit)(void *context, const struct fuse_dirent *entry), void *context);

/* A new folder under $TMPDIR, and its removal whatever the modes and depths in it. */
void make_folder(char path[PATH_MAX]);
void remove_folder(const char *path);
