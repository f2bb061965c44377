/*
 * Writes a tree that a hostile guest describes. It cannot reach past its place, because:
 *
 * - each call names one component, which is never "." or "..", in a directory that is already open;
 * - a directory is opened without following links, and whatever else had its name is removed first;
 * - a file or link is made under a passing name and renamed, so nothing that exists is ever opened for writing: not a
 *   symbolic link, a hard link, a FIFO or a device;
 * - there is no frame for a device or a hard link, and a mode keeps only the permissions that the rules allow;
 * - the place itself never becomes a link;
 * - a directory that was already there keeps its mode.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/clock.h"
#include "base/fd.h"

struct entry {
	enum frame_type type;
	mode_t mode;
	struct timespec times[2];
	char name[NAME_MAX + 1];
	const char *target; /* of a link, in the frame */
};

struct folder {
	struct entry entry;
	int fd;
	bool is_new;
};

struct receiver {
	struct channel *channel;
	const struct place *place;
	struct tree_rules *rules;
	struct vmm_error *error;
	char passing_name[32];
	size_t depth;
	struct folder folders[TREE_MAX_DEPTH];
};

static bool is_plain_name(const char *name)
{
	return *name && strlen(name) <= NAME_MAX && !strchr(name, '/') && strcmp(name, ".") != 0 &&
	       strcmp(name, "..") != 0;
}

static bool parse_entry(const struct frame *frame, struct entry *entry)
{
	struct frame rest = *frame;
	struct tree_entry wire;
	const char *name;
	size_t name_size;

	if (frame->type < FRAME_DIRECTORY || frame->type > FRAME_LINK || frame->length < sizeof(wire))
		return false;
	memcpy(&wire, frame->payload, sizeof(wire));
	name = frame->payload + sizeof(wire);
	name_size = strnlen(name, frame->length - sizeof(wire)) + 1;
	if (name_size > frame->length - sizeof(wire) || !is_plain_name(name) || wire.modified_ns >= NS_PER_S)
		return false;
	rest.payload = name + name_size;
	rest.length -= (uint32_t)(sizeof(wire) + name_size);

	*entry = (struct entry){
		.type = frame->type,
		.mode = frame->value,
		.times = { { .tv_nsec = UTIME_OMIT }, { wire.modified_s, (long)wire.modified_ns } },
		.target = frame_string(&rest),
	};
	memcpy(entry->name, name, name_size);
	return frame->type == FRAME_LINK ? entry->target != NULL : !rest.length;
}

static int cannot_write(const struct receiver *receiver, const struct entry *entry)
{
	if (!receiver->depth)
		return error_errno(receiver->error, "cannot write \"%s\"", receiver->place->path);
	return error_errno(receiver->error, "cannot write \"%s\" under \"%s\"", entry->name, receiver->place->path);
}

static int charge(struct receiver *receiver, uint64_t bytes)
{
	if (bytes > receiver->rules->budget)
		return -EMSGSIZE;
	receiver->rules->budget -= bytes;
	return 0;
}

static int next_frame(struct receiver *receiver, struct frame *frame)
{
	int result = channel_receive(receiver->channel, frame);

	if (result || frame->type != FRAME_FAILURE)
		return result;
	return frame_string(frame) ? error_set(receiver->error, EREMOTE, "%s", frame->payload) : -EPROTO;
}

static bool set_owner(const struct receiver *receiver, int parent, const char *name)
{
	const struct tree_rules *rules = receiver->rules;

	return rules->uid == (uid_t)-1 || !fchownat(parent, name, rules->uid, rules->gid, AT_SYMLINK_NOFOLLOW);
}

static int write_file(struct receiver *receiver, int parent, const struct entry *entry)
{
	AUTO_CLOSE int fd = openat(parent, receiver->passing_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	struct frame frame;
	int result;

	if (fd < 0)
		return cannot_write(receiver, entry);
	while (!(result = next_frame(receiver, &frame)) && frame.type != FRAME_END) {
		result = frame.type == FRAME_CONTENTS ? charge(receiver, frame.length) : -EPROTO;
		if (result < 0)
			return result;
		if (fd_write_all(fd, frame.payload, frame.length) < 0)
			return cannot_write(receiver, entry);
	}
	if (!result && (fchmod(fd, entry->mode) < 0 || close(fd_take(&fd)) < 0))
		return cannot_write(receiver, entry);
	return result;
}

static int write_leaf(struct receiver *receiver, int parent, const struct entry *entry)
{
	const char *passing = receiver->passing_name;
	int result = 0;

	if (entry->type == FRAME_FILE)
		result = write_file(receiver, parent, entry);
	else if (symlinkat(entry->target, parent, passing) < 0)
		result = cannot_write(receiver, entry);
	if (!result && (!set_owner(receiver, parent, passing) ||
			utimensat(parent, passing, entry->times, AT_SYMLINK_NOFOLLOW) < 0 ||
			renameat(parent, passing, parent, entry->name) < 0))
		result = cannot_write(receiver, entry);
	if (result < 0)
		unlinkat(parent, passing, 0);
	return result;
}

static int enter_folder(struct receiver *receiver, int parent, const struct entry *entry)
{
	int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | (receiver->place->follow && !receiver->depth ? 0 : O_NOFOLLOW);
	struct folder folder = { .entry = *entry };

	if (receiver->depth == TREE_MAX_DEPTH)
		return -EPROTO;
	folder.fd = openat(parent, entry->name, flags);
	folder.is_new = folder.fd < 0 && (errno == ENOENT || errno == ENOTDIR || errno == ELOOP);
	if (folder.is_new && (errno == ENOENT || !unlinkat(parent, entry->name, 0)) &&
	    !mkdirat(parent, entry->name, 0700) && set_owner(receiver, parent, entry->name))
		folder.fd = openat(parent, entry->name, flags);
	if (folder.fd < 0)
		return cannot_write(receiver, entry);
	receiver->folders[receiver->depth++] = folder;
	return 0;
}

static int leave_folder(struct receiver *receiver)
{
	const struct folder *folder = &receiver->folders[--receiver->depth];
	AUTO_CLOSE int fd = folder->fd;

	if (folder->is_new && (fchmod(fd, folder->entry.mode) < 0 || futimens(fd, folder->entry.times) < 0))
		return cannot_write(receiver, &folder->entry);
	return 0;
}

static int step(struct receiver *receiver)
{
	int parent = receiver->depth ? receiver->folders[receiver->depth - 1].fd : receiver->place->parent;
	struct frame frame;
	struct entry entry;
	int result = next_frame(receiver, &frame);

	if (result)
		return result;
	if (frame.type == FRAME_END && receiver->depth)
		return leave_folder(receiver);
	if (!parse_entry(&frame, &entry) || (entry.type == FRAME_LINK && !receiver->depth))
		return -EPROTO;
	entry.mode &= ACCESSPERMS & receiver->rules->permissions;
	if (!receiver->depth)
		memcpy(entry.name, receiver->place->name, sizeof(entry.name));
	return charge(receiver, TREE_ENTRY_COST)
		       ?: (entry.type == FRAME_DIRECTORY ? enter_folder : write_leaf)(receiver, parent, &entry);
}

int tree_receive(struct channel *channel, const struct place *place, struct tree_rules *rules, struct vmm_error *error)
{
	AUTO_FREE struct receiver *receiver = malloc(sizeof(*receiver));
	int result;

	if (!receiver)
		return error_no_memory(error);
	*receiver = (struct receiver){ .channel = channel, .place = place, .rules = rules, .error = error };
	snprintf(receiver->passing_name, sizeof(receiver->passing_name), ".vmm-%016lx", clock_now());
	do
		result = step(receiver);
	while (!result && receiver->depth);
	while (receiver->depth)
		close(receiver->folders[--receiver->depth].fd);
	return result;
}
