/*
 * The FUSE server behind a share. It answers a hostile kernel from one directory, or one file, of the host.
 *
 *	nodes.c		the files that the guest knows, each as a parent and a name
 *	paths.c		from a node to a descriptor, always beneath the share
 *	files.c		open files, within a budget of descriptors
 *	owners.c	owners and modes, which a VMM that is not root cannot simply set
 *	request.c	checking a request, and the table of operations
 *	op_....c	the operations
 *	saved.c		snapshots
 *
 * Any number of threads may serve requests. Two locks order them. `names` is held by whoever turns a node into a path,
 * and exclusively by whoever takes a name away, so the guest cannot swap a file between a check and a use. `lock`
 * guards the tables, and is taken second.
 */
#pragma once

#include <limits.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "base/fd.h"

#define FS_MAX_NODES 131072
#define FS_MAX_TRANSFER MIB
#define FS_NODE_BUCKETS 16384
#define FS_LISTINGS 4
#define FS_DEFAULT_CACHE_MS 900

#define FS_SET_ID_BITS ((uint32_t)(S_ISUID | S_ISGID))
#define FS_XATTR_PREFIX "user.vmm." /* of the extended attributes that are ours */

/* A handle that we give to the guest is one of these. All that open a node in the same way share a descriptor. */
enum fs_access { FS_READ = 1, FS_WRITE = 2, FS_READ_WRITE = 3 };

struct fs_identity {
	uint64_t mount; /* a directory that is mounted twice is two nodes */
	uint64_t device;
	uint64_t inode;
	uint32_t type; /* S_IF... */
};

/* What the guest has made of a file that really belongs to the VMM's user. */
struct fs_owner {
	uint32_t uid;
	uint32_t gid;
	uint32_t set_id; /* FS_SET_ID_BITS */
	bool recorded;   /* if not, the rest means nothing */
};

struct fs_node {
	uint64_t id;
	struct fs_identity identity;
	struct fs_node *parent; /* NULL for the root */
	char *name;
	uint64_t lookups; /* that the guest has not forgotten */
	uint32_t holds;   /* by children, open files and requests */
	bool removed;     /* name is where it used to be */
	bool findable;    /* by its identity */
	bool marked;      /* while a snapshot is written */

	struct fs_owner owner;
	uint64_t owner_ctime;                 /* the file's, when owner was read */
	uint64_t cached_ctime;                /* the file's, when the guest last dropped its pages */
	struct fs_file *files[FS_READ_WRITE]; /* by access - 1 */

	struct fs_node *next_by_id;
	struct fs_node *next_by_identity;
	TAILQ_ENTRY(fs_node) idle;
};
TAILQ_HEAD(fs_node_list, fs_node);

struct fs_file {
	struct fs_node *node;
	enum fs_access access;
	int fd;         /* -1 while it has been closed to make room */
	int lost_write; /* the errno of that close, until a flush has reported it */
	uint32_t users; /* requests */
	uint64_t opens;
	TAILQ_ENTRY(fs_file) recent;
};
TAILQ_HEAD(fs_file_list, fs_file);

/* A directory that has been read up to offset. */
struct fs_listing {
	uint64_t node;
	uint64_t offset;
	int fd;
};

struct fs_server {
	/* Fixed. */
	int fd; /* the shared directory or file; -1 if the share is detached, and fails every request */
	bool single_file;
	bool read_only;
	bool is_remote;  /* its filesystem may report a failed write only when the file is closed */
	bool privileged; /* the VMM is root, and gives files their real owners */
	uint32_t host_uid;
	uint32_t cache_ms;
	uint32_t max_descriptors; /* for open files */
	uint32_t max_nodes;
	struct fs_node *root;

	pthread_rwlock_t names;
	pthread_mutex_t lock;

	struct fs_owner default_owner; /* under `names` */

	uint32_t node_count;
	uint32_t directory_count;
	struct fs_node_list idle_files; /* what nothing holds, the least recently used first */
	struct fs_node_list idle_directories;

	uint32_t descriptor_count;
	struct fs_file_list open_files; /* those with a descriptor, the least recently used first */
	struct fs_listing listings[FS_LISTINGS];
	uint32_t next_listing;

	struct fs_node *by_id[FS_NODE_BUCKETS];
	struct fs_node *by_identity[FS_NODE_BUCKETS];
};

/* Functions that return an int give a negative errno for a failure. */

/* ---- server.c ---- */

/* Opens config->path_on_host for fs_server_create, and returns the descriptor. */
int fs_open_share(const struct vmm_share *config, struct vmm_error *error);

/* fd stays the caller's. */
int fs_server_create(const struct vmm_share *config, int fd, uint32_t max_descriptors, struct fs_server **created,
		     struct vmm_error *error);
void fs_server_destroy(struct fs_server *server);

/* Closes and forgets all that the guest has opened and looked up. */
void fs_server_reset(struct fs_server *server);

/* ---- nodes.c ---- */

struct fs_identity fs_identity_of(const struct statx *status);
bool fs_identity_equal(const struct fs_identity *a, const struct fs_identity *b);

/* The inode number that the guest sees. */
uint64_t fs_inode_number(const struct fs_server *server, const struct fs_identity *identity);

/* These take the lock. A node that they return is held until fs_node_put, which accepts NULL. */
struct fs_node *fs_node_get(struct fs_server *server, uint64_t id);
void fs_node_put(struct fs_server *server, struct fs_node *node);

/* Finds or makes the node of a file that has just been seen under this name. */
int fs_node_enter(struct fs_server *server, struct fs_node *parent, const char *name, const struct statx *status,
		  struct fs_node **node);
void fs_node_forget(struct fs_server *server, uint64_t id, uint64_t lookups);

/* The rest need the lock. */
void fs_node_hold(struct fs_server *server, struct fs_node *node);
void fs_node_release(struct fs_server *server, struct fs_node *node);
struct fs_node *fs_node_by_id(const struct fs_server *server, uint64_t id);
struct fs_node *fs_node_by_identity(const struct fs_server *server, const struct fs_identity *identity);

/* Adds a node with an id that is free. It is held, and has no name. Returns NULL if there is no memory. */
struct fs_node *fs_node_add(struct fs_server *server, uint64_t id, const struct fs_identity *identity);

/* Gives a node another name. Fails with -ELOOP if it would be inside itself. */
int fs_node_move(struct fs_server *server, struct fs_node *node, struct fs_node *parent, const char *name);

/* The file has gone, and its inode number may soon be another's. */
void fs_node_retire(struct fs_server *server, struct fs_node *node);

/* Calls visit for each node, and holds the node meanwhile. */
void fs_nodes_visit(struct fs_server *server, void (*visit)(struct fs_server *server, struct fs_node *node));

/* ---- paths.c. All need `names`. ---- */

bool fs_name_is_valid(const char *name);

/* statx without following a link. An empty name stands for fd itself. */
int fs_stat(int fd, const char *name, struct statx *status);

/* The same for an entry of parent, which directory has open. Refuses what must not be shared. */
int fs_stat_entry(const struct fs_node *parent, int directory, const char *name, struct statx *status);

/* Returns a descriptor. flags are O_PATH or O_RDONLY. */
int fs_open_directory(struct fs_server *server, struct fs_node *node, int flags);

/* Opens the directory that holds a node, and checks that its name there, which it copies, is still its own. */
int fs_open_parent(struct fs_server *server, struct fs_node *node, char name[NAME_MAX + 1], struct statx *status);

/* Opens an entry that has just been seen to have this identity. Only for regular files and directories. */
int fs_open_entry(int directory, const char *name, int flags, const struct fs_identity *identity, struct statx *status);

/* Opens a node by its name. flags are O_PATH or an access mode, which only regular files and directories allow. Gives
 * -ESTALE if the name no longer leads to it, upon which Linux looks the name up again. */
int fs_open_node(struct fs_server *server, struct fs_node *node, int flags, struct statx *status);

/* The same, but through an open file if there is one, so that it also reaches a file that has no name. */
int fs_reach_node(struct fs_server *server, struct fs_node *node, int flags, struct statx *status);

/* For messages: the end of the node's path within the share. Needs the lock. */
const char *fs_node_path(const struct fs_node *node, char path[PATH_MAX]);

/* ---- files.c ---- */

int fs_access_flags(enum fs_access access);

/* Counts an open, and takes fd over in any case. */
int fs_file_open(struct fs_server *server, struct fs_node *node, enum fs_access access, int fd);
int fs_file_close(struct fs_server *server, struct fs_node *node, uint64_t handle);

/* Returns what closing the host's file would, and leaves it open. */
int fs_file_flush(struct fs_server *server, struct fs_node *node, uint64_t handle);

/* Gives the file of a handle, with a descriptor that stays until fs_file_put. Needs `names`. */
int fs_file_get(struct fs_server *server, struct fs_node *node, uint64_t handle, struct fs_file **found);
void fs_file_put(struct fs_server *server, struct fs_file *file);

/* Returns a duplicate of a descriptor that the node has open, or -EBADF. */
int fs_file_borrow(struct fs_server *server, const struct fs_node *node, bool writable);

/* Before a node loses its name or its permissions: gives each of its open files a descriptor. Needs `names`. */
int fs_files_secure(struct fs_server *server, struct fs_node *node);

/* Needs the lock. */
void fs_files_close_all(struct fs_server *server, struct fs_node *node);

/* ---- owners.c. All need `names`. ---- */

uint64_t fs_ctime(const struct statx *status);

/* The attributes that the guest sees. directory and name say where the node has just been seen, or are -1 and NULL. */
struct fuse_attr fs_describe(struct fs_server *server, struct fs_node *node, const struct statx *status, int directory,
			     const char *name);

/* Sets the owner, the group and the mode that the guest sees. fd has the node open, perhaps only as O_PATH, and status
 * is its present one. */
int fs_set_permissions(struct fs_server *server, struct fs_node *node, int fd, const struct statx *status,
		       const struct fuse_attr *wanted);

/* Takes away the set-id bits, as a write by an ordinary user does. gid is that user's group. */
int fs_drop_set_id(struct fs_server *server, struct fs_node *node, int fd, uint32_t gid);
