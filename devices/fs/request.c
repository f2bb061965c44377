/*
 * The table of operations, and the checks that they all share. An operation starts with its argument copied, its name
 * valid, its node and its file held, and room for its reply. One that changes anything never starts on a read-only
 * share.
 *
 * What has no row gets ENOSYS, and Linux then does without it for good. That is how it comes to skip opening
 * directories and, on a local filesystem, flushing at close, and to keep file locks to itself.
 */
#include "devices/fs/request.h"

#include <string.h>

#define SHORT_TRANSFER (64 * KIB)

/* The first version that has all the fields that we read. INIT has grown since. */
#define INIT_BYTES offsetof(struct fuse_init_in, flags2)

enum {
	NODE = 1 << 0,      /* works on the header's node, with `names` held */
	NAME = 1 << 1,      /* a name follows the argument */
	HANDLE = 1 << 2,    /* works on an open file, and needs no `names` after that */
	EXCLUSIVE = 1 << 3, /* takes names away, or needs the server to itself */
	WRITES = 1 << 4,
	LONG = 1 << 5,
	SILENT = 1 << 6, /* has no reply */
};

struct operation {
	int (*run)(struct fs_request *request);
	uint32_t flags;
	uint16_t argument_bytes;
	uint16_t reply_bytes; /* at least */
};

#define ENTRY sizeof(struct fuse_entry_out)
#define BYTES(name) sizeof(struct fuse_##name)

/* clang-format off */
static const struct operation operations[] = {
	[FUSE_INIT] =		{ fs_op_init,		0,				INIT_BYTES,		BYTES(init_out) },
	[FUSE_DESTROY] =	{ fs_op_destroy,	EXCLUSIVE,			0,			0 },
	[FUSE_FORGET] =		{ fs_op_forget,		SILENT,				BYTES(forget_in),	0 },
	[FUSE_BATCH_FORGET] =	{ fs_op_batch_forget,	SILENT,				BYTES(batch_forget_in),	0 },
	[FUSE_STATFS] =		{ fs_op_statfs,		NODE,				0,			BYTES(statfs_out) },
	[FUSE_SYNCFS] =		{ fs_op_syncfs,		LONG,				0,			0 },
	[FUSE_IOCTL] =		{ fs_op_ioctl,		EXCLUSIVE,			BYTES(ioctl_in),	BYTES(ioctl_out) },

	[FUSE_GETATTR] =	{ fs_op_getattr,	NODE,				0,			BYTES(attr_out) },
	[FUSE_SETATTR] =	{ fs_op_setattr,	NODE | WRITES,			BYTES(setattr_in),	BYTES(attr_out) },
	[FUSE_READLINK] =	{ fs_op_readlink,	NODE,				0,			0 },

	[FUSE_CREATE] =		{ fs_op_create,		NODE | NAME | WRITES,		BYTES(create_in),	ENTRY + BYTES(open_out) },
	[FUSE_MKDIR] =		{ fs_op_mkdir,		NODE | NAME | WRITES,		BYTES(mkdir_in),	ENTRY },
	[FUSE_MKNOD] =		{ fs_op_mknod,		NODE | NAME | WRITES,		BYTES(mknod_in),	ENTRY },
	[FUSE_SYMLINK] =	{ fs_op_symlink,	NODE | NAME | WRITES,		0,			ENTRY },

	[FUSE_LOOKUP] =		{ fs_op_lookup,		NODE | NAME,			0,			ENTRY },
	[FUSE_LINK] =		{ fs_op_link,		NODE | NAME | WRITES,		BYTES(link_in),		ENTRY },
	[FUSE_UNLINK] =		{ fs_op_remove,		NODE | NAME | WRITES | EXCLUSIVE, 0,			0 },
	[FUSE_RMDIR] =		{ fs_op_remove,		NODE | NAME | WRITES | EXCLUSIVE, 0,			0 },
	[FUSE_RENAME] =		{ fs_op_rename,		NODE | NAME | WRITES | EXCLUSIVE, BYTES(rename_in),	0 },
	[FUSE_RENAME2] =	{ fs_op_rename,		NODE | NAME | WRITES | EXCLUSIVE, BYTES(rename2_in),	0 },

	[FUSE_READDIR] =	{ fs_op_readdir,	NODE,				BYTES(read_in),		0 },
	[FUSE_READDIRPLUS] =	{ fs_op_readdir,	NODE,				BYTES(read_in),		0 },
	[FUSE_FSYNCDIR] =	{ fs_op_fsyncdir,	LONG,				BYTES(fsync_in),	0 },

	[FUSE_OPEN] =		{ fs_op_open,		NODE,				BYTES(open_in),		BYTES(open_out) },
	[FUSE_FLUSH] =		{ fs_op_flush,		LONG,				BYTES(flush_in),	0 },
	[FUSE_RELEASE] =	{ fs_op_release,	NODE,				BYTES(release_in),	0 },
	[FUSE_READ] =		{ fs_op_read,		NODE | HANDLE,			BYTES(read_in),		0 },
	[FUSE_WRITE] =		{ fs_op_write,		NODE | HANDLE | WRITES,		BYTES(write_in),	BYTES(write_out) },
	[FUSE_FSYNC] =		{ fs_op_fsync,		NODE | HANDLE | LONG,		BYTES(fsync_in),	0 },
	[FUSE_FALLOCATE] =	{ fs_op_fallocate,	NODE | HANDLE | WRITES | LONG,	BYTES(fallocate_in),	0 },
	[FUSE_LSEEK] =		{ fs_op_lseek,		NODE | HANDLE,			BYTES(lseek_in),	BYTES(lseek_out) },
	[FUSE_COPY_FILE_RANGE] = { fs_op_copy,		NODE | HANDLE | WRITES | LONG,	BYTES(copy_file_range_in), BYTES(write_out) },

	[FUSE_GETXATTR] =	{ fs_op_getxattr,	NODE,				BYTES(getxattr_in),	0 },
	[FUSE_LISTXATTR] =	{ fs_op_listxattr,	NODE,				BYTES(getxattr_in),	0 },
	[FUSE_SETXATTR] =	{ fs_op_setxattr,	NODE | WRITES,			FUSE_COMPAT_SETXATTR_IN_SIZE, 0 },
	[FUSE_REMOVEXATTR] =	{ fs_op_removexattr,	NODE | WRITES,			0,			0 },
};
/* clang-format on */

static const struct operation *operation_of(const struct fs_request *request)
{
	static const struct operation unknown = { 0 };
	uint32_t opcode = request->header.opcode;

	return opcode < ARRAY_SIZE(operations) ? &operations[opcode] : &unknown;
}

bool fs_request_parse(struct fs_request *request, struct fs_server *server, struct iov readable, struct iov writable)
{
	const struct operation *operation;

	*request = (struct fs_request){ .server = server, .input = readable, .output = writable };
	if (!iov_read(&request->input, &request->header, sizeof(request->header)))
		return false;
	operation = operation_of(request);
	if (!operation->run || (request->header.opcode == FUSE_FLUSH && !server->is_remote))
		request->result = -ENOSYS;
	else if (server->fd < 0)
		request->result = -ESTALE;
	else if (!iov_read(&request->input, &request->argument, operation->argument_bytes))
		request->result = -EINVAL;
	else if ((operation->flags & WRITES) && server->read_only)
		request->result = -EROFS;
	return true;
}

bool fs_request_is_long(const struct fs_request *request)
{
	if (request->result < 0)
		return false;
	if (request->header.opcode == FUSE_READ || request->header.opcode == FUSE_WRITE)
		return request->input.length + request->output.length > SHORT_TRANSFER;
	if (request->header.opcode == FUSE_FLUSH)
		return request->argument.handle != FS_READ;
	return operation_of(request)->flags & LONG;
}

int fs_take_string(struct fs_request *request, char *buffer, size_t size)
{
	struct iov *input = &request->input;

	for (size_t length = 0; length < size;) {
		size_t piece = input->count ? min_u64(input->segments->iov_len, size - length) : 0;
		const char *end;

		if (!piece)
			return -EINVAL;
		/* The end is looked for in the copy, which the guest cannot change. */
		memcpy(buffer + length, input->segments->iov_base, piece);
		end = memchr(buffer + length, '\0', piece);
		iov_skip(input, end ? (size_t)(end + 1 - (buffer + length)) : piece);
		if (end)
			return 0;
		length += piece;
	}
	return -ENAMETOOLONG;
}

int fs_take_name(struct fs_request *request, char name[NAME_MAX + 1])
{
	int result = fs_take_string(request, name, NAME_MAX + 1);

	if (result < 0)
		return result;
	return fs_name_is_valid(name) ? 0 : -EINVAL;
}

int fs_reply(struct fs_request *request, const void *bytes, size_t length)
{
	if (!iov_write(&request->output, bytes, length))
		return -EINVAL;
	request->replied += (uint32_t)length;
	return 0;
}

static int run_on_node(struct fs_request *request, const struct operation *operation)
{
	struct fs_server *server = request->server;

	request->node = fs_node_get(server, request->header.nodeid);
	if (!request->node)
		return -ESTALE;
	if (server->single_file && request->node == server->root)
		return fs_op_single_root(request);
	if (operation->flags & HANDLE)
		return fs_file_get(server, request->node, request->argument.handle, &request->file);
	return operation->run(request);
}

static int run_operation(struct fs_request *request, const struct operation *operation)
{
	struct fs_server *server = request->server;
	int result = operation->flags & NAME ? fs_take_name(request, request->name) : 0;

	if (result < 0)
		return result;
	if (!(operation->flags & (NODE | EXCLUSIVE)))
		return operation->run(request);

	if (operation->flags & EXCLUSIVE)
		pthread_rwlock_wrlock(&server->names);
	else
		pthread_rwlock_rdlock(&server->names);
	result = operation->flags & NODE ? run_on_node(request, operation) : operation->run(request);
	pthread_rwlock_unlock(&server->names);

	if (request->file)
		result = operation->run(request);
	fs_file_put(server, request->file);
	fs_node_put(server, request->node);
	return result;
}

uint32_t fs_request_run(struct fs_request *request)
{
	const struct operation *operation = operation_of(request);
	struct fuse_out_header header = { .len = sizeof(header), .unique = request->header.unique };
	struct iovec segments[sizeof(header)];
	struct iov start = request->output;

	if (operation->flags & SILENT) {
		if (!request->result)
			request->result = run_operation(request, operation);
		return 0;
	}
	if (start.length < sizeof(header)) {
		request->result = -EINVAL;
		return 0;
	}
	/* The header is written last. No segment is empty, so it lies within the first few. */
	start.count = (uint32_t)min_u64(start.count, ARRAY_SIZE(segments));
	start = iov_clone(&start, segments);
	iov_skip(&request->output, sizeof(header));

	if (!request->result && request->output.length < operation->reply_bytes)
		request->result = -EINVAL;
	if (!request->result)
		request->result = run_operation(request, operation);
	header.error = request->result;
	if (!request->result)
		header.len += request->replied;
	return iov_write(&start, &header, sizeof(header)) ? header.len : 0;
}
