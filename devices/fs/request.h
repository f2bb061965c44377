/* One FUSE request: its header and fixed argument, copied out of guest memory, and cursors over the rest. */
#pragma once

#include "base/iov.h"
#include "devices/fs/server.h"

union fs_argument {
	struct fuse_batch_forget_in batch_forget;
	struct fuse_copy_file_range_in copy;
	struct fuse_create_in create;
	struct fuse_fallocate_in fallocate;
	struct fuse_flush_in flush;
	struct fuse_forget_in forget;
	struct fuse_fsync_in fsync;
	struct fuse_getxattr_in getxattr;
	struct fuse_init_in init;
	struct fuse_ioctl_in ioctl;
	struct fuse_link_in link;
	struct fuse_lseek_in lseek;
	struct fuse_mkdir_in mkdir;
	struct fuse_mknod_in mknod;
	struct fuse_open_in open;
	struct fuse_read_in read;
	struct fuse_rename2_in rename;
	struct fuse_setattr_in setattr;
	struct fuse_setxattr_in setxattr;
	struct fuse_write_in write;
	uint64_t handle; /* what each request on an open file starts with */
};

struct fs_request {
	struct fs_server *server;
	struct fuse_in_header header;
	union fs_argument argument;
	struct iov input;  /* after the argument */
	struct iov output; /* after the reply's header */
	int result;        /* 0, or the negative errno of the reply */
	uint32_t replied;  /* bytes, without the header */
	uint32_t moved;    /* bytes of a file that were read or written */

	/* While the operation runs, if its row of the table asks for them. */
	struct fs_node *node;
	struct fs_file *file;
	char name[NAME_MAX + 1];
};

/* Reads the header and the argument. Returns false if there is no header, so that nothing can be answered. */
MUST_USE bool fs_request_parse(struct fs_request *request, struct fs_server *server, struct iov readable,
			       struct iov writable);

/* Whether it waits for the disk or moves much data, even when the host has the file in its cache. */
bool fs_request_is_long(const struct fs_request *request);

/* Does the work and writes the reply. Returns the number of bytes written. */
uint32_t fs_request_run(struct fs_request *request);

/* ---- For the operations ---- */

/* Reads a string with its NUL, into a buffer of that size. */
MUST_USE int fs_take_string(struct fs_request *request, char *buffer, size_t size);

/* The same for a name within a directory: not empty, no slash, and neither "." nor "..". */
MUST_USE int fs_take_name(struct fs_request *request, char name[NAME_MAX + 1]);

/* Appends to the reply. Returns 0, or -EINVAL if the guest has left no room. */
int fs_reply(struct fs_request *request, const void *bytes, size_t length);

/* What the guest is told of a name, and of attributes. */
struct fuse_entry_out fs_entry(const struct fs_server *server, uint64_t id, struct fuse_attr attributes);
int fs_reply_attributes(struct fs_request *request, struct fuse_attr attributes);

/* Looks up a name in parent, which directory has open, and counts that lookup. */
int fs_look_up(struct fs_server *server, struct fs_node *parent, int directory, const char *name,
	       struct fuse_entry_out *entry);

/* The room that one entry of a listing takes. */
size_t fs_dirent_bytes(const struct fs_request *request, size_t name_length);

/* Adds an entry, for which the caller has left that room. entry is used only by READDIRPLUS. */
void fs_reply_dirent(struct fs_request *request, const struct fuse_entry_out *entry, const struct fuse_dirent *dirent,
		     const char *name);

int fs_truncate(struct fs_request *request, uint64_t size, bool drop_set_id);
enum fs_access fs_access_of(uint32_t flags);

/* Each returns 0 or the negative errno to reply with. */

/* op_session.c */
int fs_op_init(struct fs_request *request);
int fs_op_destroy(struct fs_request *request);
int fs_op_forget(struct fs_request *request);
int fs_op_batch_forget(struct fs_request *request);
int fs_op_statfs(struct fs_request *request);
int fs_op_syncfs(struct fs_request *request);
int fs_op_ioctl(struct fs_request *request);

/* op_attributes.c */
int fs_op_getattr(struct fs_request *request);
int fs_op_setattr(struct fs_request *request);
int fs_op_readlink(struct fs_request *request);

/* op_create.c */
int fs_op_create(struct fs_request *request);
int fs_op_mkdir(struct fs_request *request);
int fs_op_mknod(struct fs_request *request);
int fs_op_symlink(struct fs_request *request);

/* op_names.c */
int fs_op_lookup(struct fs_request *request);
int fs_op_link(struct fs_request *request);
int fs_op_remove(struct fs_request *request);
int fs_op_rename(struct fs_request *request);

/* op_listing.c */
int fs_op_readdir(struct fs_request *request);
int fs_op_fsyncdir(struct fs_request *request);

/* op_data.c */
int fs_op_open(struct fs_request *request);
int fs_op_release(struct fs_request *request);
int fs_op_read(struct fs_request *request);
int fs_op_write(struct fs_request *request);
int fs_op_flush(struct fs_request *request);
int fs_op_fsync(struct fs_request *request);
int fs_op_fallocate(struct fs_request *request);
int fs_op_lseek(struct fs_request *request);
int fs_op_copy(struct fs_request *request);

/* op_xattrs.c */
int fs_op_getxattr(struct fs_request *request);
int fs_op_setxattr(struct fs_request *request);
int fs_op_listxattr(struct fs_request *request);
int fs_op_removexattr(struct fs_request *request);

/* op_single.c: every request for the made-up root of a single file's share */
int fs_op_single_root(struct fs_request *request);
