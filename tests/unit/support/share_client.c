#include "share_client.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "devices/fs/saved.h"

static void require(bool condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "share client: %s\n", what);
		abort();
	}
}

void client_start(struct client *client, uint32_t max_descriptors)
{
	struct vmm_error error;

	client->fd = fs_open_share(&client->config, &error);
	require(client->fd >= 0, error.message);
	require(!fs_server_create(&client->config, client->fd, max_descriptors, &client->server, &error),
		error.message);
}

void client_stop(struct client *client)
{
	fs_server_destroy(client->server);
	client->server = NULL;
	fd_close(&client->fd);
}

int client_migrate(struct client *client, const char *path, struct vmm_error *error)
{
	struct state_writer writer = { 0 };
	struct client fresh = *client;
	int result = fs_server_save(client->server, &writer, error);

	fresh.config.path_on_host = path;
	client_start(&fresh, client->server->max_descriptors);
	fresh.server->max_nodes = client->server->max_nodes;
	if (!result)
		result = fs_server_load(fresh.server, (struct state_reader){ writer.bytes, writer.length }, error);
	free(writer.bytes);
	client_stop(result < 0 ? &fresh : client);
	if (!result)
		*client = fresh;
	return result;
}

static void add(struct iov *stream, struct bytes bytes)
{
	if (!bytes.length)
		return;
	stream->segments[stream->count++] = (struct iovec){ (void *)bytes.start, bytes.length };
	stream->length += bytes.length;
}

int client_call(struct client *client, uint32_t opcode, uint64_t node, struct bytes argument, struct bytes first,
		struct bytes second, void *reply, size_t room)
{
	const struct fuse_in_header in = {
		.opcode = opcode, .unique = 77, .nodeid = node, .uid = client->uid, .gid = client->gid
	};
	struct fuse_out_header out = { 0 };
	struct iovec segments[6];
	struct iov readable = { .segments = segments }, writable = { .segments = segments + 4 };
	struct fs_request request;
	uint32_t written;

	add(&readable, OBJECT(in));
	add(&readable, argument);
	add(&readable, first);
	add(&readable, second);
	add(&writable, OBJECT(out));
	add(&writable, (struct bytes){ reply, room });
	require(fs_request_parse(&request, client->server, readable, writable), "no header");
	written = fs_request_run(&request);
	if (opcode == FUSE_FORGET)
		return 0;
	require(written == out.len && out.unique == in.unique && written >= sizeof(out), "a bad reply");
	require(out.error <= 0 && (!out.error || written == sizeof(out)), "a bad error");
	return out.error ? out.error : (int)(written - sizeof(out));
}

static int call_for_entry(struct client *client, uint32_t opcode, uint64_t node, struct bytes argument,
			  const char *name, struct bytes second)
{
	int result =
		client_call(client, opcode, node, argument, TEXT(name), second, &client->entry, sizeof(client->entry));

	return result < 0 ? result : client->entry.nodeid ? 0 : -ENOENT;
}

int client_lookup(struct client *client, uint64_t parent, const char *name)
{
	return call_for_entry(client, FUSE_LOOKUP, parent, NOTHING, name, NOTHING);
}

void client_forget(struct client *client, uint64_t node, uint64_t lookups)
{
	client_call(client, FUSE_FORGET, node, OBJECT(lookups), NOTHING, NOTHING, NULL, 0);
}

int client_getattr(struct client *client, uint64_t node, struct fuse_attr *attributes)
{
	struct fuse_attr_out reply = { 0 };
	int result = client_call(client, FUSE_GETATTR, node, NOTHING, NOTHING, NOTHING, &reply, sizeof(reply));

	*attributes = reply.attr;
	return result < 0 ? result : 0;
}

int client_setattr(struct client *client, uint64_t node, struct fuse_setattr_in change)
{
	struct fuse_attr_out reply = { 0 };
	int result = client_call(client, FUSE_SETATTR, node, OBJECT(change), NOTHING, NOTHING, &reply, sizeof(reply));

	client->entry.attr = reply.attr;
	return result < 0 ? result : 0;
}

int client_create(struct client *client, uint64_t parent, const char *name, int flags, uint32_t mode)
{
	const struct fuse_create_in create = { .flags = (uint32_t)flags, .mode = S_IFREG | mode };
	struct {
		struct fuse_entry_out entry;
		struct fuse_open_out open;
	} reply = { 0 };
	int result =
		client_call(client, FUSE_CREATE, parent, OBJECT(create), TEXT(name), NOTHING, &reply, sizeof(reply));

	client->entry = reply.entry;
	return result < 0 ? result : (int)reply.open.fh;
}

int client_open(struct client *client, uint64_t node, int flags)
{
	const struct fuse_open_in open = { .flags = (uint32_t)flags };
	struct fuse_open_out reply = { 0 };
	int result = client_call(client, FUSE_OPEN, node, OBJECT(open), NOTHING, NOTHING, &reply, sizeof(reply));

	return result < 0 ? result : (int)reply.fh;
}

int client_release(struct client *client, uint64_t node, int handle)
{
	const struct fuse_release_in release = { .fh = (uint64_t)handle };

	return client_call(client, FUSE_RELEASE, node, OBJECT(release), NOTHING, NOTHING, NULL, 0);
}

int client_read(struct client *client, uint64_t node, int handle, void *buffer, size_t length, uint64_t offset)
{
	const struct fuse_read_in read = { .fh = (uint64_t)handle, .offset = offset, .size = (uint32_t)length };

	return client_call(client, FUSE_READ, node, OBJECT(read), NOTHING, NOTHING, buffer, length);
}

int client_write(struct client *client, uint64_t node, int handle, struct bytes data, uint64_t offset)
{
	const struct fuse_write_in write = { .fh = (uint64_t)handle,
					     .offset = offset,
					     .size = (uint32_t)data.length,
					     .write_flags = client->uid ? FUSE_WRITE_KILL_SUIDGID : 0 };
	struct fuse_write_out reply = { 0 };
	int result = client_call(client, FUSE_WRITE, node, OBJECT(write), data, NOTHING, &reply, sizeof(reply));

	return result < 0 ? result : (int)reply.size;
}

int client_mkdir(struct client *client, uint64_t parent, const char *name, uint32_t mode)
{
	const struct fuse_mkdir_in make = { .mode = mode };

	return call_for_entry(client, FUSE_MKDIR, parent, OBJECT(make), name, NOTHING);
}

int client_mknod(struct client *client, uint64_t parent, const char *name, uint32_t mode)
{
	const struct fuse_mknod_in make = { .mode = mode, .rdev = 0x103 };

	return call_for_entry(client, FUSE_MKNOD, parent, OBJECT(make), name, NOTHING);
}

int client_symlink(struct client *client, uint64_t parent, const char *name, const char *target)
{
	return call_for_entry(client, FUSE_SYMLINK, parent, NOTHING, name, TEXT(target));
}

int client_link(struct client *client, uint64_t node, uint64_t parent, const char *name)
{
	return call_for_entry(client, FUSE_LINK, parent, OBJECT(node), name, NOTHING);
}

int client_remove(struct client *client, uint32_t opcode, uint64_t parent, const char *name)
{
	return client_call(client, opcode, parent, NOTHING, TEXT(name), NOTHING, NULL, 0);
}

int client_rename(struct client *client, uint64_t parent, const char *name, uint64_t new_parent, const char *new_name,
		  uint32_t flags)
{
	const struct fuse_rename2_in rename = { .newdir = new_parent, .flags = flags };

	if (!flags)
		return client_call(client, FUSE_RENAME, parent, OBJECT(new_parent), TEXT(name), TEXT(new_name), NULL,
				   0);
	return client_call(client, FUSE_RENAME2, parent, OBJECT(rename), TEXT(name), TEXT(new_name), NULL, 0);
}

int client_setxattr(struct client *client, uint64_t node, const char *name, const char *value)
{
	const uint32_t set[] = { (uint32_t)strlen(value) + 1, 0 };

	return client_call(client, FUSE_SETXATTR, node, OBJECT(set), TEXT(name), TEXT(value), NULL, 0);
}

int client_getxattr(struct client *client, uint64_t node, const char *name, char *value, size_t room)
{
	const struct fuse_getxattr_in get = { .size = (uint32_t)room };

	return client_call(client, name ? FUSE_GETXATTR : FUSE_LISTXATTR, node, OBJECT(get),
			   name ? TEXT(name) : NOTHING, NOTHING, value, room);
}

int client_list(struct client *client, uint64_t node, bool plus,
		void (*visit)(void *context, const struct fuse_dirent *entry), void *context)
{
	struct fuse_read_in read = { .size = PAGE_BYTES };
	uint64_t page[PAGE_BYTES / sizeof(uint64_t)];
	int count = 0, length;

	while ((length = client_call(client, plus ? FUSE_READDIRPLUS : FUSE_READDIR, node, OBJECT(read), NOTHING,
				     NOTHING, page, sizeof(page))) > 0) {
		for (size_t at = 0; at < (size_t)length;) {
			const struct fuse_dirent *entry;

			at += plus ? sizeof(struct fuse_entry_out) : 0;
			entry = (const void *)((char *)page + at);
			at += FUSE_DIRENT_SIZE(entry);
			require(at <= (size_t)length, "an entry is cut short");
			read.offset = entry->off;
			if (entry->namelen <= 2 && !memcmp(entry->name, "..", entry->namelen))
				continue;
			count++;
			if (visit)
				visit(context, entry);
		}
	}
	return length < 0 ? length : count;
}

void make_folder(char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/share-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
	require(mkdtemp(path), "cannot make a folder");
}

static void remove_within(int parent, const char *name)
{
	struct dirent *entry;
	DIR *directory;

	if (unlinkat(parent, name, 0) == 0)
		return;
	require(errno == EISDIR && fchmodat(parent, name, S_IRWXU, 0) == 0, "cannot remove a file");
	directory = fdopendir(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
	require(directory, "cannot read a folder");
	while ((entry = readdir(directory)))
		if (fs_name_is_valid(entry->d_name))
			remove_within(dirfd(directory), entry->d_name);
	closedir(directory);
	require(unlinkat(parent, name, AT_REMOVEDIR) == 0, "cannot remove a folder");
}

void remove_folder(const char *path)
{
	remove_within(AT_FDCWD, path);
}
