#include "agent/mounts.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/fd.h"

#define STAGE "/dev/.vmm-mount" /* where a filesystem is mounted for a moment */
#define VOLUME_OPTIONS "no_prefetch_block_bitmaps"
#define FREEZE _IOWR('X', 119, int) /* FIFREEZE, whose header clashes with <sys/mount.h> */

static unsigned long flags_of(const struct agent_mount *entry)
{
	return (entry->read_only ? MS_RDONLY : 0UL) | (entry->dirsync ? MS_DIRSYNC : 0UL);
}

static bool is_listed(const struct mount_table *table, const struct agent_mount *entry)
{
	for (size_t i = 0; i < table->count; i++)
		if (!memcmp(&table->entries[i], entry, sizeof(*entry)))
			return true;
	return false;
}

static void forget(struct mount_table *table, size_t index)
{
	table->count--;
	memmove(&table->entries[index], &table->entries[index + 1], (table->count - index) * sizeof(*table->entries));
}

void mounts_uncover(struct mount_table *table, const char *path)
{
	size_t length = strlen(path);

	for (size_t i = table->count; i--;) {
		const char *other = table->entries[i].path;

		if (strncmp(other, path, length) != 0 || (other[length] && other[length] != '/'))
			continue;
		umount2(other, MNT_DETACH);
		forget(table, i);
	}
}

bool mounts_cover_identity(const struct mount_table *table)
{
	static const char paths[][20] = { "/etc", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf" };

	for (const struct agent_mount *entry = table->entries; entry < table->entries + table->count; entry++)
		for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
			if (entry->kind != MOUNT_VOLUME && !entry->read_only && !strcmp(entry->path, paths[i]))
				return true;
	return false;
}

static bool enter_stage(const char *source, const char *type, unsigned long flags, const char *options)
{
	mkdir(STAGE, 0700);
	return !mount(source, STAGE, type, flags, options);
}

static void leave_stage(void)
{
	int cause = errno;

	umount2(STAGE, MNT_DETACH);
	rmdir(STAGE);
	errno = cause;
}

/* ---- Shares ---- */

static void tell_owner(const char *path, struct owner user)
{
	AUTO_CLOSE int fd = user.uid || user.gid ? open(path, O_RDONLY | O_CLOEXEC) : -1;
	const uint32_t ids[] = { user.uid, user.gid };
	struct statx status;

	if (fd >= 0)
		ioctl(fd, VMM_SHARE_SET_OWNER, ids);
	statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status);
}

static bool mount_directory(const struct agent_mount *entry, struct owner user)
{
	if (mount(entry->id, entry->path, "virtiofs", flags_of(entry), NULL) < 0)
		return false;
	tell_owner(entry->path, user);
	return true;
}

static bool mount_file(const struct agent_mount *entry, struct owner user)
{
	bool is_mounted = enter_stage(entry->id, "virtiofs", flags_of(entry), NULL) &&
			  !mount(STAGE "/" VMM_SHARE_FILE_NAME, entry->path, NULL, MS_BIND, NULL);

	leave_stage();
	if (is_mounted)
		tell_owner(entry->path, user);
	return is_mounted;
}

/* A clone's share is another directory than the template's, and a remount drops the names that are not in use. */
static void refresh_share(const struct agent_mount *entry, struct owner user)
{
	mount(NULL, entry->path, NULL, MS_REMOUNT | flags_of(entry), NULL);
	tell_owner(entry->path, user);
}

/* ---- Volumes ---- */

/* As with Docker, a new volume takes after the directory that it covers. Our formatter leaves its time at 0. */
static bool adopt_if_new(int root, const struct stat *covered, struct owner user)
{
	struct owner owner = covered->st_uid ? (struct owner){ covered->st_uid, covered->st_gid } : user;
	struct stat status;

	if (fstat(root, &status) < 0)
		return false;
	if (status.st_mtime || status.st_ctime)
		return true;
	return !fchown(root, owner.uid, owner.gid) && !fchmod(root, covered->st_mode & ALLPERMS);
}

static bool mount_volume(const struct agent_mount *entry, struct owner user)
{
	char device[DEVICE_PATH_BYTES];
	AUTO_CLOSE int root = -1;
	struct stat covered;

	if (!devices_find_drive(entry->id, device)) {
		errno = ENXIO;
		return false;
	}
	if (stat(entry->path, &covered) < 0 || mount(device, entry->path, "ext4", flags_of(entry), VOLUME_OPTIONS) < 0)
		return false;
	if (entry->read_only)
		return true;
	root = open(entry->path, O_RDONLY | O_CLOEXEC);
	if (root < 0 || !adopt_if_new(root, &covered, user))
		return false;
	/* PostgreSQL and MySQL insist on an empty directory. e2fsck insists on this one, so close_volume puts it back.
	 */
	unlinkat(root, "lost+found", AT_REMOVEDIR);
	return true;
}

/* Commands may have moved the mount or made others, so this goes by the device. A remount as read-only leaves the image
 * as clean as an unmount does. If some file is still open for writing, a freeze does. That file may be a
 * loop device's, whose own filesystem must write first: a sync after the freeze would wait for ever. */
static bool close_volume(const struct agent_mount *entry, bool *has_synced)
{
	char device[DEVICE_PATH_BYTES];
	AUTO_CLOSE int root = -1;
	bool is_clean;

	if (!devices_find_drive(entry->id, device) || !enter_stage(device, "ext4", 0, NULL))
		return errno == EBUSY; /* it is read-only already */
	mkdir(STAGE "/lost+found", 0700);
	root = open(STAGE, O_RDONLY | O_CLOEXEC);
	is_clean = root >= 0 && !syncfs(root);
	if (is_clean && mount(NULL, STAGE, NULL, MS_REMOUNT | MS_RDONLY, NULL) < 0) {
		if (!*has_synced)
			sync();
		*has_synced = true;
		is_clean = !syncfs(root) && !ioctl(root, FREEZE, 0);
	}
	leave_stage();
	return is_clean;
}

/* ---- The table ---- */

static int make_mount_point(const struct agent_mount *entry, struct vmm_error *error)
{
	struct place place;
	int result = place_open(&place, entry->path, PLACE_CREATE | PLACE_FOLLOW, OWNER_CALLER, error);
	AUTO_CLOSE int parent = result < 0 ? -1 : place.parent;
	struct statfs filesystem;

	if (result < 0 || !access(entry->path, F_OK))
		return result;
	/* An image may have a link there that leads nowhere. One in a share or a volume is the user's. */
	if (!fstatfs(parent, &filesystem) && filesystem.f_type == OVERLAYFS_SUPER_MAGIC)
		unlinkat(parent, place.name, 0);
	if (entry->kind == MOUNT_FILE)
		result = mknodat(parent, place.name, S_IFREG | 0644, 0);
	else
		result = mkdirat(parent, place.name, 0755);
	return result < 0 ? error_errno(error, "the guest cannot make \"%s\"", entry->path) : 0;
}

static int attach(const struct agent_mount *entry, struct owner user, struct vmm_error *error)
{
	int result = make_mount_point(entry, error);
	bool is_mounted;

	if (result < 0)
		return result;
	if (entry->kind == MOUNT_VOLUME)
		is_mounted = mount_volume(entry, user);
	else
		is_mounted = entry->kind == MOUNT_FILE ? mount_file(entry, user) : mount_directory(entry, user);
	if (is_mounted)
		return 0;
	if (errno == ENODEV)
		return error_set(error, ENODEV, "the guest's kernel lacks CONFIG_VIRTIO_FS");
	if (errno == ENOTDIR)
		return error_set(error, ENOTDIR, "\"%s\" is a %s in the guest, and only the same can be mounted on it",
				 entry->path, entry->kind == MOUNT_FILE ? "directory" : "file");
	if (entry->kind == MOUNT_VOLUME && (errno == EINVAL || errno == EUCLEAN || errno == EBADMSG))
		return error_errno(error, "the guest cannot mount the volume for \"%s\", which e2fsck may repair",
				   entry->path);
	return error_errno(error, "the guest cannot mount \"%s\"", entry->path);
}

/* Of a template's shares, only those stay that a process is using and that the clone has too. */
static void drop_inherited(struct mount_table *table, const struct mount_table *wanted)
{
	for (size_t i = table->count; i--;) {
		const struct agent_mount entry = table->entries[i];

		if (!umount2(entry.path, 0) || errno != EBUSY)
			forget(table, i);
		else if (!is_listed(wanted, &entry))
			mounts_uncover(table, entry.path);
	}
}

int mounts_set(struct mount_table *table, const struct frame *frame, bool is_fork, struct owner user,
	       struct vmm_error *error)
{
	struct mount_table wanted = { .count = frame->value };

	if (wanted.count > ARRAY_SIZE(wanted.entries) ||
	    !frame_copy(frame, wanted.entries, wanted.count * sizeof(*wanted.entries)))
		return -EPROTO;
	if (!is_fork)
		drop_inherited(table, &wanted);
	for (const struct agent_mount *entry = table->entries; is_fork && entry < table->entries + table->count;
	     entry++)
		if (entry->kind != MOUNT_VOLUME && entry->read_only)
			tell_owner(entry->path, user);
	if (wanted.count)
		devices_probe();
	for (const struct agent_mount *entry = wanted.entries; entry < wanted.entries + wanted.count; entry++) {
		int result;

		if (is_listed(table, entry)) {
			refresh_share(entry, user);
			continue;
		}
		mounts_uncover(table, entry->path);
		if (table->count == ARRAY_SIZE(table->entries))
			return error_set(error, ENOSPC, "a sandbox has at most %d shares and volumes together",
					 VMM_SANDBOX_MAX_MOUNTS);
		result = attach(entry, user, error);
		if (result < 0)
			return error_prefix(error, result, entry->kind == MOUNT_VOLUME ? "--disks" : "--shares");
		table->entries[table->count++] = *entry;
	}
	return 0;
}

int mounts_close(struct mount_table *table, struct vmm_error *error)
{
	bool has_synced = false;
	int result = 0;

	while (table->count) {
		const struct agent_mount *entry = &table->entries[--table->count];

		if (entry->kind == MOUNT_VOLUME && !entry->read_only && !close_volume(entry, &has_synced))
			result = error_errno(error, "--disks: the guest cannot finish writing to \"%s\"", entry->path);
		/* Unmounting a loop device's filesystem beneath it would write to a frozen volume. */
		if (!has_synced)
			umount2(entry->path, MNT_DETACH);
	}
	/* This comes last if it can, since a sync of a share flushes the host's whole filesystem. */
	if (!has_synced)
		sync();
	return result;
}
