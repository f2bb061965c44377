/* A container's files. The sources of its bind mounts are opened first. It then enters its root, so that the kernel
 * resolves every target inside it, links included. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/container.h"
#include "base/fd.h"
#include "base/mount.h"

#define DISK CONTAINERS "/.disk"
#define MAX_LINKS 16
#define PROPAGATION (MS_PRIVATE | MS_SLAVE | MS_SHARED | MS_UNBINDABLE)

enum { SOURCE, TARGET, TYPE, DATA };

/* Where the root with its upper layer is mounted. */
static char layered[sizeof(DISK "/XXXXXX")];

/* Mounts an overlay of the current directory on folder, which is absolute and keeps the changes. */
static bool lay_over_here(const char *folder)
{
	char upper[PATH_MAX], work[PATH_MAX], options[3 * PATH_MAX];
	struct stat lower;

	snprintf(upper, sizeof(upper), "%s/upper", folder);
	snprintf(work, sizeof(work), "%s/work", folder);
	snprintf(options, sizeof(options), "lowerdir=.,upperdir=%s,workdir=%s,redirect_dir=on,xino=auto", upper, work);
	if (stat(".", &lower) < 0 || mkdir(upper, 0) < 0 || mkdir(work, 0700) < 0)
		return false;
	if (chown(upper, lower.st_uid, lower.st_gid) < 0 || chmod(upper, lower.st_mode) < 0)
		return false;
	return !mount("overlay", folder, "overlay", 0, options);
}

int container_add_upper(struct item *items, struct vmm_error *error)
{
	struct item *root = items_find(items, ITEM_ROOT);

	if (!root->n[0])
		return 0;
	/* The guest's own root is an overlay, which cannot be the upper layer of another. */
	if (!mkdir(DISK, 0700) && mount(SCRATCH_DEVICE, DISK, "ext4", MS_NOATIME, NULL) < 0)
		return error_errno(error, "the guest cannot mount its disk");
	strcpy(layered, DISK "/XXXXXX");
	if (!mkdtemp(layered) || chdir(root->strings[0]) < 0 || !lay_over_here(layered) || chdir("/") < 0)
		return error_errno(error, "the guest cannot lay its disk over the container's root");
	root->strings[0] = layered;
	return 0;
}

static int remove_entry(const char *path, UNUSED const struct stat *status, UNUSED int kind, UNUSED struct FTW *where)
{
	remove(path);
	return 0;
}

void container_remove_upper(void)
{
	if (*layered && !umount2(layered, MNT_DETACH))
		nftw(layered, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Puts a link's contents in place of its name, the last in path. rest is what followed it. */
static bool follow(char *path, const char *rest)
{
	char link[PATH_MAX], joined[PATH_MAX];
	ssize_t length = readlink(path, link, sizeof(link));
	int kept = (int)(strrchr(path, '/') + 1 - path);

	if (length <= 0)
		return false;
	errno = ENAMETOOLONG;
	if (snprintf(joined, PATH_MAX, "%.*s%.*s/%s", *link == '/' ? 0 : kept, path, (int)length, link, rest) >=
	    PATH_MAX)
		return false;
	memcpy(path, joined, PATH_MAX);
	return true;
}

static bool make(const char *path, mode_t type)
{
	return type == S_IFDIR ? !mkdir(path, 0755) : !mknod(path, S_IFREG | 0644, 0);
}

/* Makes what an absolute path leads to, through links that lead nowhere yet, as an image's /etc/resolv.conf may. */
static int make_target(const char *wanted, mode_t type, struct vmm_error *error)
{
	char path[PATH_MAX], *next = path;
	size_t links = 0;

	if (!access(wanted, F_OK))
		return 0;
	snprintf(path, sizeof(path), "%s", wanted);
	while (*next) {
		char *end = strchrnul(next + 1, '/'), *rest = end + strspn(end, "/");

		*end = '\0';
		if (!access(path, F_OK) || make(path, *rest ? S_IFDIR : type)) {
			*end = *rest ? '/' : '\0';
			next = end;
		} else if (errno == EEXIST && links++ < MAX_LINKS && follow(path, rest)) {
			next = path;
		} else {
			return error_errno(error, "the guest cannot make \"%s\"", wanted);
		}
	}
	return 0;
}

static int mount_bind(const struct item *item, struct vmm_error *error)
{
	const char *target = item->strings[TARGET];
	uint64_t flags = item->n[0] & ~(uint64_t)(MS_BIND | MS_REC | PROPAGATION);
	struct stat source = { 0 };
	int result;

	fstat(item->fd, &source);
	result = make_target(target, source.st_mode & S_IFMT, error);
	if (result < 0)
		return result;
	if (move_mount(item->fd, "", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS) < 0)
		return error_errno(error, "the guest cannot mount a %s on \"%s\"",
				   S_ISDIR(source.st_mode) ? "directory" : "file", target);
	if (flags && !mount_change_flags(target, flags, 0))
		return error_errno(error, "the guest cannot set the options of the mount \"%s\"", target);
	return 0;
}

static bool is_empty(const char *path)
{
	DIR *folder = opendir(path);
	size_t count = 0;

	while (folder && count < 3 && readdir(folder))
		count++;
	if (folder)
		closedir(folder);
	return count < 3;
}

static int mount_new(const struct item *item, struct vmm_error *error)
{
	const char *target = item->strings[TARGET], *type = item->strings[TYPE], *data = item->strings[DATA];
	uint64_t flags = item->n[0] & ~(uint64_t)(MS_REC | PROPAGATION);
	struct stat covered;
	/* A tmpfs takes the mode of the directory that it covers, as under runc. */
	bool keeps_mode = !strcmp(type, "tmpfs") && !strstr(data, "mode=") && !(flags & (MS_REMOUNT | MS_RDONLY)) &&
			  !stat(target, &covered);
	int result = make_target(target, S_IFDIR, error);
	bool copies = item->n[1] && !is_empty(target) && !chdir(target);

	if (result < 0)
		return result;
	if (mount(item->strings[SOURCE], target, type, copies ? 0 : flags, data) < 0)
		return error_errno(error, "the guest cannot mount %s on \"%s\" with the options \"%s\"", type, target,
				   data);
	if (copies && (!lay_over_here(target) || !mount_change_flags(target, flags, 0) || chdir("/") < 0))
		return error_errno(error, "the guest cannot keep the files that the tmpfs \"%s\" covers", target);
	if (keeps_mode && !copies && chmod(target, covered.st_mode) < 0)
		return error_errno(error, "the guest cannot set the mode of \"%s\"", target);
	return 0;
}

static int make_mounts(struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(item, items, ITEM_MOUNT) {
		const char *target = item->strings[TARGET];
		int result = item->n[0] & MS_BIND ? mount_bind(item, error) : mount_new(item, error);

		if (result < 0)
			return result;
		if ((item->n[0] & PROPAGATION) &&
		    mount(NULL, target, NULL, item->n[0] & (PROPAGATION | MS_REC), NULL) < 0)
			return error_errno(error, "the guest cannot set the propagation of \"%s\"", target);
	}
	return 0;
}

static int make_devices(struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(item, items, ITEM_DEVICE) {
		struct place place;
		int result = place_open(&place, item->strings[0], PLACE_CREATE | PLACE_FOLLOW, OWNER_CALLER, error);
		AUTO_CLOSE int parent = result < 0 ? -1 : place.parent;

		if (result < 0)
			return result;
		if (!mknodat(parent, place.name, (mode_t)item->n[0], item->n[1]))
			place_give(parent, place.name, (struct owner){ (uid_t)item->n[2], (gid_t)item->n[3] });
		else if (errno != EEXIST)
			return error_errno(error, "the guest cannot make the device \"%s\"", item->strings[0]);
	}
	if (!items_find(items, ITEM_DEVICE))
		return 0;
	if (symlink("pts/ptmx", "/dev/ptmx") < 0 && errno != EEXIST)
		return error_errno(error, "the guest cannot make /dev/ptmx");
	return root_link_streams(error);
}

/* A path that is not there needs no protection. */
static int protect_paths(struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(item, items, ITEM_READ_ONLY) {
		const char *path = item->strings[0];

		if (mount(path, path, NULL, MS_BIND | MS_REC, NULL) < 0 ? errno != ENOENT
									: !mount_change_flags(path, MS_RDONLY, 0))
			return error_errno(error, "the guest cannot make \"%s\" read-only", path);
	}
	FOR_ITEMS(item, items, ITEM_MASK) {
		const char *path = item->strings[0];
		struct stat status;

		if (stat(path, &status) < 0 && (errno == ENOENT || errno == ENOTDIR))
			continue;
		if (S_ISDIR(status.st_mode) ? mount("tmpfs", path, "tmpfs", MS_RDONLY, NULL) < 0
					    : mount("/dev/null", path, NULL, MS_BIND, NULL) < 0)
			return error_errno(error, "the guest cannot mask \"%s\"", path);
	}
	return 0;
}

static int open_sources(struct item *items, struct vmm_error *error)
{
	FOR_ITEMS(item, items, ITEM_MOUNT) {
		if (!(item->n[0] & MS_BIND))
			continue;
		item->fd =
			open_tree(AT_FDCWD, item->strings[SOURCE], OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE);
		if (item->fd < 0)
			return error_errno(error, "the guest cannot find the source of \"%s\"", item->strings[TARGET]);
	}
	return 0;
}

int container_enter_root(struct item *items, struct vmm_error *error)
{
	const char *root = items_find(items, ITEM_ROOT)->strings[0];
	int result;

	if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0)
		return error_errno(error, "the guest cannot keep its mounts from the container");
	result = open_sources(items, error);
	if (result < 0)
		return result;
	if (mount(root, root, NULL, MS_BIND | MS_REC, NULL) < 0 || !mount_become_root(root))
		return error_errno(error, "the guest cannot enter the container's root");
	return make_mounts(items, error) ?: make_devices(items, error);
}

int container_seal_root(struct item *items, const char *workdir, struct vmm_error *error)
{
	const struct item *root = items_find(items, ITEM_ROOT);
	int result = make_target(workdir, S_IFDIR, error) ?: protect_paths(items, error);

	if (!result && root->n[1] && !mount_change_flags("/", MS_RDONLY, 0))
		return error_errno(error, "the guest cannot make the container's root read-only");
	return result;
}

void container_refresh_mounts(struct item *items)
{
	struct statx status;

	FOR_ITEMS(item, items, ITEM_MOUNT)
		if (item->n[0] & MS_BIND)
			statx(AT_FDCWD, item->strings[TARGET], AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status);
}
