/*
 * Writes a tree that a hostile guest describes. It cannot reach past its place, because:
 *
 * - each call names one component, which is never "." or "..", in a directory that is already open;
 * - a directory is opened without following links, and whatever else had its name is removed first;
 * - a file or link is made under a passing name and renamed, so nothing that exists is ever opened for writing: not a
 *   symbolic link, a hard link, a FIFO or a device;
 * - there is no frame for a device or a hard link, and a mode keeps only the permissions that the rules allow;
 * - the place itself never becomes a link;
 * - a directory that was already there keeps its mode;
 * - what is excluded is neither written nor deleted, whether or not the sender left it out.
 *
 * An entry that cannot be written is skipped. The rest of the tree is written, and the first such failure is returned.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/tree.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/volume_label.h"

struct entry {
	enum frame_type type;
	mode_t mode;
	struct timespec times[2];
	char name[NAME_MAX + 1];
	const char *target; /* of a link, in the frame */
};

struct folder {
	struct entry entry;
	int fd; /* -1 if it is skipped */
	bool is_new;
	bool mirrors;       /* never in another filesystem than the top's */
	mode_t closed_mode; /* of a directory that had to be opened up, to be put back; else 0 */
	size_t path_length;
	struct tree_listing listing; /* for a mirror */
};

struct receiver {
	struct channel *channel;
	const struct place *place;
	struct tree_rules *rules;
	struct vmm_error *error;
	int failure;
	struct tree_path path; /* of the entry at hand */
	char passing_name[PLACE_PASSING_BYTES];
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

static void cannot_write(struct receiver *receiver)
{
	if (!receiver->failure)
		receiver->failure = error_errno(receiver->error, "cannot write \"%s\"", receiver->path.text);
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
	receiver->rules->remote_failure = frame->value;
	return frame_string(frame) ? error_set(receiver->error, EREMOTE, "%s", frame->payload) : -EPROTO;
}

/* Reads a file's frames up to its end. If a write fails, *fd is closed and the rest is dropped. */
static int write_contents(struct receiver *receiver, int *fd)
{
	uint64_t offset = 0, written = 0, length;
	struct frame frame;
	int result;

	while (!(result = next_frame(receiver, &frame)) && frame.type != FRAME_END) {
		bool is_hole = frame.type == FRAME_HOLE && frame_copy(&frame, &length, sizeof(length));

		length = is_hole ? length : frame.length;
		if ((!is_hole && frame.type != FRAME_CONTENTS) || !range_fits(offset, length, INT64_MAX))
			return -EPROTO;
		/* The data after a hole starts a block of its own. */
		result = charge(receiver, is_hole ? TREE_ENTRY_COST : length);
		if (result < 0)
			return result;
		if (!is_hole && *fd >= 0 && fd_write_at(*fd, frame.payload, length, offset) < 0) {
			cannot_write(receiver);
			fd_close(fd);
		}
		offset += length;
		written = is_hole ? written : offset;
	}
	if (!result && *fd >= 0 && written < offset && ftruncate(*fd, (off_t)offset) < 0) {
		cannot_write(receiver);
		fd_close(fd);
	}
	return result;
}

/* Returns 1 if the file now has the passing name. */
static int write_file(struct receiver *receiver, int parent, const struct entry *entry)
{
	int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
	AUTO_CLOSE int fd = parent < 0 ? -1 : openat(parent, receiver->passing_name, flags, 0600);
	int result;

	if (fd < 0 && parent >= 0)
		cannot_write(receiver);
	result = write_contents(receiver, &fd);
	if (result < 0 || fd < 0)
		return result;
	if (!fchmod(fd, entry->mode) && !close(fd_take(&fd)))
		return 1;
	cannot_write(receiver);
	return 0;
}

static int write_link(struct receiver *receiver, int parent, const struct entry *entry)
{
	if (parent >= 0 && !symlinkat(entry->target, parent, receiver->passing_name))
		return 1;
	if (parent >= 0)
		cannot_write(receiver);
	return 0;
}

static bool take_name(struct receiver *receiver, int parent, const struct entry *entry)
{
	const struct tree_rules *rules = receiver->rules;
	const char *passing = receiver->passing_name;

	if (!place_give(parent, passing, rules->owner) ||
	    utimensat(parent, passing, entry->times, AT_SYMLINK_NOFOLLOW) < 0)
		return false;
	if (!renameat(parent, passing, parent, entry->name))
		return true;
	/* Only a mirror may delete what a directory holds. */
	if (errno != EISDIR || !receiver->depth || !receiver->folders[receiver->depth - 1].mirrors)
		return false;
	return tree_remove(&rules->filter, &receiver->path, parent, entry->name) &&
	       !renameat(parent, passing, parent, entry->name);
}

/* parent is -1 if the entry is skipped. */
static int write_leaf(struct receiver *receiver, int parent, const struct entry *entry)
{
	int result = (entry->type == FRAME_FILE ? write_file : write_link)(receiver, parent, entry);

	if (result > 0 && receiver->rules->vouch)
		result = receiver->rules->vouch(receiver->channel->context) ?: 1;
	if (result > 0 && take_name(receiver, parent, entry))
		return 0;
	if (result > 0)
		cannot_write(receiver);
	if (parent >= 0)
		unlinkat(parent, receiver->passing_name, 0);
	return result < 0 ? result : 0;
}

static bool open_folder(struct receiver *receiver, int parent, struct folder *folder)
{
	int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | (receiver->place->follow && !receiver->depth ? 0 : O_NOFOLLOW);
	const char *name = folder->entry.name;

	folder->closed_mode = place_open_up(parent, name);
	folder->fd = openat(parent, name, flags);
	if (folder->fd >= 0)
		return !folder->mirrors || tree_list(folder->fd, &folder->listing);
	if (errno != ENOENT && ((errno != ENOTDIR && errno != ELOOP) || unlinkat(parent, name, 0) < 0))
		return false;
	folder->is_new = true;
	if (!mkdirat(parent, name, 0700) && place_give(parent, name, receiver->rules->owner))
		folder->fd = openat(parent, name, flags);
	return folder->fd >= 0;
}

static int enter_folder(struct receiver *receiver, int parent, const struct entry *entry)
{
	struct folder folder = { .entry = *entry, .fd = -1, .path_length = receiver->path.length };

	if (receiver->depth == TREE_MAX_DEPTH)
		return -EPROTO;
	folder.mirrors = receiver->depth ? receiver->folders[receiver->depth - 1].mirrors : receiver->rules->mirror;
	if (folder.mirrors && receiver->depth && tree_is_mount_point(parent, entry->name))
		folder.mirrors = false;
	if (parent >= 0 && !open_folder(receiver, parent, &folder))
		cannot_write(receiver);
	receiver->folders[receiver->depth++] = folder;
	return 0;
}

static void prune(struct receiver *receiver, const struct folder *folder)
{
	for (size_t i = 0; i < folder->listing.count && !receiver->failure; i++) {
		const char *name = tree_unclaimed(&folder->listing, i);

		tree_path_set(&receiver->path, folder->path_length, name);
		if (name && !tree_remove(&receiver->rules->filter, &receiver->path, folder->fd, name))
			receiver->failure = error_errno(receiver->error, "cannot delete \"%s\"", receiver->path.text);
	}
}

static void leave_folder(struct receiver *receiver, bool is_complete)
{
	struct folder *folder = &receiver->folders[--receiver->depth];
	AUTO_CLOSE int fd = folder->fd;

	if (is_complete)
		prune(receiver, folder);
	tree_listing_free(&folder->listing);
	tree_path_set(&receiver->path, folder->path_length, NULL);
	if (fd >= 0 && folder->closed_mode && fchmod(fd, folder->closed_mode & ALLPERMS) < 0)
		cannot_write(receiver);
	if (fd >= 0 && folder->is_new && is_complete &&
	    (fchmod(fd, folder->entry.mode) < 0 || futimens(fd, folder->entry.times) < 0))
		cannot_write(receiver);
}

static bool is_guarded(struct receiver *receiver, int parent, const char *name)
{
	const struct tree_rules *rules = receiver->rules;

	if (!rules->guards || !rules->guards(rules->filter.context, parent, name))
		return false;
	if (!receiver->failure)
		receiver->failure = error_set(receiver->error, EBUSY, VOLUME_NOT_REPLACED, receiver->path.text);
	return true;
}

/* Returns the directory that the entry goes into, or -1 if it is to be skipped. */
static int find_parent(struct receiver *receiver, struct entry *entry)
{
	int parent = receiver->place->parent;

	if (receiver->depth) {
		struct folder *folder = &receiver->folders[receiver->depth - 1];

		tree_path_set(&receiver->path, folder->path_length, entry->name);
		tree_claim(&folder->listing, entry->name);
		parent = tree_excludes(&receiver->rules->filter, &receiver->path) ? -1 : folder->fd;
	} else {
		memcpy(entry->name, receiver->place->name, sizeof(entry->name));
	}
	return parent < 0 || is_guarded(receiver, parent, entry->name) ? -1 : parent;
}

static int step(struct receiver *receiver)
{
	struct frame frame;
	struct entry entry;
	int parent, result = next_frame(receiver, &frame);

	if (result)
		return result;
	if (frame.type == FRAME_END && receiver->depth) {
		leave_folder(receiver, true);
		return 0;
	}
	if (!parse_entry(&frame, &entry) || (entry.type == FRAME_LINK && !receiver->depth))
		return -EPROTO;
	entry.mode &= ACCESSPERMS & receiver->rules->permissions;
	result = charge(receiver, TREE_ENTRY_COST);
	if (result < 0)
		return result;
	parent = find_parent(receiver, &entry);
	if (entry.type == FRAME_DIRECTORY)
		return enter_folder(receiver, parent, &entry);
	return write_leaf(receiver, parent, &entry);
}

int tree_receive(struct channel *channel, const struct place *place, struct tree_rules *rules, struct vmm_error *error)
{
	AUTO_FREE struct receiver *receiver = calloc(1, sizeof(*receiver));
	int result;

	if (!receiver)
		return error_no_memory(error);
	receiver->channel = channel;
	receiver->place = place;
	receiver->rules = rules;
	receiver->error = error;
	tree_path_init(&receiver->path, place->path);
	place_passing_name(receiver->passing_name);
	do
		result = step(receiver);
	while (!result && receiver->depth);
	receiver->failure = result ?: receiver->failure;
	while (receiver->depth)
		leave_folder(receiver, false);
	return receiver->failure;
}
