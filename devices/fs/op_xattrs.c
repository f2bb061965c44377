/*
 * Extended attributes, of regular files and directories.
 *
 * "user." ones are the host's own. "trusted." and "security." ones would mean something to the host, so they are kept
 * under FS_XATTR_PREFIX, where they mean nothing. A VMM that is root makes an exception of file capabilities, which
 * give no more than the setuid bit that it also passes through. There are no "system." ones, and so no ACLs.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/xattr.h>

#include "devices/fs/request.h"

#define CAPABILITY "security.capability"
#define PREFIX_LENGTH (sizeof(FS_XATTR_PREFIX) - 1)

struct xattr_name {
	char buffer[PREFIX_LENGTH + XATTR_NAME_MAX + 1];
	const char *on_host;
};

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

static bool is_passed(const struct fs_server *server, const char *name)
{
	if (starts_with(name, "user."))
		return !starts_with(name, FS_XATTR_PREFIX);
	return server->privileged && !strcmp(name, CAPABILITY);
}

static bool is_wrapped(const struct fs_server *server, const char *name)
{
	return (starts_with(name, "trusted.") || starts_with(name, "security.")) && !is_passed(server, name);
}

static int take_name(struct fs_request *request, struct xattr_name *name)
{
	char *given = name->buffer + PREFIX_LENGTH;
	int result = fs_take_string(request, given, XATTR_NAME_MAX + 1);

	if (result < 0)
		return result;
	memcpy(name->buffer, FS_XATTR_PREFIX, PREFIX_LENGTH);
	name->on_host = is_wrapped(request->server, given) ? name->buffer : given;
	return is_wrapped(request->server, given) || is_passed(request->server, given) ? 0 : -EOPNOTSUPP;
}

/* Gives -ENODATA for a file that cannot have any. */
static int open_file(struct fs_request *request)
{
	struct statx status;

	if (request->node->identity.type != S_IFREG && request->node->identity.type != S_IFDIR)
		return -ENODATA;
	return fs_reach_node(request->server, request->node, O_RDONLY, &status);
}

/* A size of 0 asks how much there is. */
static int reply_value(struct fs_request *request, const char *value, size_t length)
{
	const struct fuse_getxattr_out size = { .size = (uint32_t)length };

	if (!request->argument.getxattr.size)
		return fs_reply(request, &size, sizeof(size));
	return length > request->argument.getxattr.size ? -ERANGE : fs_reply(request, value, length);
}

int fs_op_getxattr(struct fs_request *request)
{
	struct xattr_name name;
	char value[XATTR_SIZE_MAX];
	AUTO_CLOSE int fd = -1;
	ssize_t length = -1;
	int result = take_name(request, &name);

	if (result < 0)
		return result;
	fd = open_file(request);
	if (fd >= 0)
		length = fgetxattr(fd, name.on_host, value, min_u64(request->argument.getxattr.size, sizeof(value)));
	if (length >= 0)
		return reply_value(request, value, (size_t)length);
	result = fd < 0 ? fd : -error_number();
	/* Linux asks for a file's capabilities whether or not the caller may read it. */
	return result == -EACCES && name.on_host == name.buffer ? -ENODATA : result;
}

/* Turns the host's names into the guest's, in place, and returns their length. */
static size_t translate_list(const struct fs_request *request, char *names, size_t length)
{
	size_t kept = 0;

	for (size_t at = 0; at < length;) {
		const char *name = names + at;
		bool shown = is_passed(request->server, name);

		at += strlen(name) + 1;
		if (starts_with(name, FS_XATTR_PREFIX)) {
			name += PREFIX_LENGTH;
			shown = is_wrapped(request->server, name);
		}
		if (shown && (request->header.uid == 0 || !starts_with(name, "trusted."))) {
			size_t bytes = strlen(name) + 1;

			memmove(names + kept, name, bytes);
			kept += bytes;
		}
	}
	return kept;
}

int fs_op_listxattr(struct fs_request *request)
{
	AUTO_CLOSE int fd = open_file(request);
	char names[XATTR_LIST_MAX + 1];
	ssize_t length;

	if (fd == -ENODATA || fd == -EACCES)
		return reply_value(request, "", 0);
	if (fd < 0)
		return fd;
	length = flistxattr(fd, names, XATTR_LIST_MAX);
	if (length < 0)
		return -error_number();
	names[length] = '\0';
	return reply_value(request, names, translate_list(request, names, (size_t)length));
}

int fs_op_setxattr(struct fs_request *request)
{
	const struct fuse_setxattr_in *set = &request->argument.setxattr;
	struct xattr_name name;
	char value[XATTR_SIZE_MAX];
	AUTO_CLOSE int fd = -1;
	int result = take_name(request, &name);

	if (result < 0)
		return result;
	if (set->size > sizeof(value) || !iov_read(&request->input, value, set->size))
		return -EINVAL;
	fd = open_file(request);
	if (fd < 0)
		return fd == -ENODATA ? -EOPNOTSUPP : fd;
	return fsetxattr(fd, name.on_host, value, set->size, (int)set->flags) < 0 ? -error_number() : 0;
}

int fs_op_removexattr(struct fs_request *request)
{
	struct xattr_name name;
	AUTO_CLOSE int fd = -1;
	int result = take_name(request, &name);

	if (result < 0)
		return result;
	fd = open_file(request);
	if (fd < 0)
		return fd;
	return fremovexattr(fd, name.on_host) < 0 ? -error_number() : 0;
}
