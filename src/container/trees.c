#include "container/trees.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/mount.h"
#include "container/child.h"

#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

struct addition {
	struct trees *trees;
	const struct oci_state *vm;
};

/* Returns the folder, locked. */
static int lock_share(const struct oci_state *vm)
{
	char path[PATH_MAX];
	AUTO_CLOSE int share = open(oci_state_file(vm, "share", path), FOLDER);

	return share < 0 || flock(share, LOCK_EX) < 0 ? -1 : fd_take(&share);
}

static bool made(int result)
{
	return !result || errno == EEXIST;
}

static bool reserve(int share, const struct tree *tree, const char *id)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "../users/%s", tree->name);
	if (!made(mkdirat(share, path, 0700)))
		return false;
	snprintf(path, sizeof(path), "../users/%s/%s", tree->name, id);
	if (!made(mknodat(share, path, S_IFREG | 0600, 0)))
		return false;
	return made(tree->is_directory ? mkdirat(share, tree->name, 0) : mknodat(share, tree->name, S_IFREG, 0));
}

int trees_reserve(const struct trees *trees, const struct oci_state *vm, const char *id, struct vmm_error *error)
{
	AUTO_CLOSE int share = -1;
	char path[PATH_MAX];
	bool is_done = made(mkdir(oci_state_file(vm, "share", path), 0755)) &&
		       made(mkdir(oci_state_file(vm, "users", path), 0700));

	share = is_done ? lock_share(vm) : -1;
	is_done = share >= 0;
	for (size_t i = 0; i < trees->count && is_done; i++)
		is_done = reserve(share, &trees->items[i], id);
	return is_done ? 0 : error_errno(error, "cannot write in \"%s\"", vm->path);
}

static int bind_tree(const struct tree *tree, struct vmm_error *error)
{
	struct mount_attr read_only = { .attr_set = MOUNT_ATTR_RDONLY };

	if (mount(tree->source, tree->name, NULL, MS_BIND | (tree->is_recursive ? MS_REC : 0), NULL) < 0)
		return error_errno(error, "cannot mount \"%s\"", tree->source);
	if (!tree->is_slave && mount(NULL, tree->name, NULL, MS_REC | MS_PRIVATE, NULL) < 0)
		return error_errno(error, "cannot keep later mounts out of \"%s\"", tree->source);
	/* Before Linux 6.6, the share can set the mode of a socket only on such a mount. */
	if (!mount_change_flags(tree->name, MS_NOSYMFOLLOW, 0))
		return error_errno(error, "cannot keep links from being followed in \"%s\"", tree->source);
	if (tree->is_writable || !mount_setattr(AT_FDCWD, tree->name, AT_RECURSIVE, &read_only, sizeof(read_only)))
		return 0;
	if (errno != ENOSYS || tree->is_all_read_only || !mount_change_flags(tree->name, MS_RDONLY, 0))
		return error_errno(error, "cannot make all of \"%s\" read-only", tree->source);
	return 0;
}

int trees_mount(const struct trees *trees, const struct oci_state *vm, struct vmm_error *error)
{
	char share[PATH_MAX];
	int result = 0;

	oci_state_file(vm, "share", share);
	/* No mount of ours may reach the host. */
	if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
		return error_errno(error, "cannot make a mount namespace");
	if (mount(share, share, NULL, MS_BIND, NULL) < 0 || !mount_change_flags(share, MS_RDONLY, 0) ||
	    chdir(share) < 0)
		return error_errno(error, "cannot mount \"%s\"", share);
	for (size_t i = 0; i < trees->count && !result; i++)
		result = bind_tree(&trees->items[i], error);
	return result;
}

static bool attach(const struct tree *tree)
{
	struct statvfs source;
	struct statx entry;

	if (statx(AT_FDCWD, tree->name, AT_SYMLINK_NOFOLLOW, 0, &entry) < 0 || fstatvfs(tree->fd, &source) < 0)
		return false;
	if (!(entry.stx_attributes & STATX_ATTR_MOUNT_ROOT))
		return !move_mount(tree->fd, "", AT_FDCWD, tree->name, MOVE_MOUNT_F_EMPTY_PATH);
	/* Another container has brought it, and may only have wanted to read. */
	return (source.f_flag & ST_RDONLY) || mount_change_flags(tree->name, 0, MS_RDONLY);
}

/* The trees are made in a namespace of their own first, so that the guest never sees one before it is read-only. */
static int add(void *context, struct vmm_error *error)
{
	const struct addition *addition = context;
	struct tree *first = addition->trees->items, *end = first + addition->trees->count;
	AUTO_CLOSE int share = lock_share(addition->vm);
	int result = trees_mount(addition->trees, addition->vm, error);

	if (result < 0)
		return result;
	for (struct tree *tree = first; tree < end; tree++) {
		tree->fd = open_tree(AT_FDCWD, tree->name, OPEN_TREE_CLONE | AT_RECURSIVE);
		if (tree->fd < 0)
			return error_errno(error, "cannot mount \"%s\"", tree->source);
	}
	if (share < 0 || setns(addition->vm->process, CLONE_NEWNS) < 0)
		return error_errno(error, "cannot reach the VM of the pod %s", addition->vm->id);
	for (const struct tree *tree = first; tree < end; tree++)
		if (!attach(tree))
			return error_errno(error, "cannot give \"%s\" to the VM", tree->source);
	return 0;
}

int trees_add(struct trees *trees, const struct oci_state *vm, struct vmm_error *error)
{
	return child_call(add, &(struct addition){ trees, vm }, -1, error);
}

static void remove_marks(int users, const char *entry, const char *id)
{
	DIR *marks = fdopendir(openat(users, entry, FOLDER));
	const struct dirent *mark;

	while (marks && (mark = readdir(marks)))
		if (!id || !strcmp(mark->d_name, id))
			unlinkat(dirfd(marks), mark->d_name, 0);
	if (marks)
		closedir(marks);
}

/* Nothing here descends into an entry, so a container's files are safe whatever is mounted. */
void trees_release(const struct oci_state *vm, const char *id)
{
	AUTO_CLOSE int share = lock_share(vm);
	DIR *users = fdopendir(openat(share, "../users", FOLDER));
	const struct dirent *entry;

	while (users && (entry = readdir(users))) {
		if (*entry->d_name == '.')
			continue;
		remove_marks(dirfd(users), entry->d_name, id);
		if (!unlinkat(dirfd(users), entry->d_name, AT_REMOVEDIR) && unlinkat(share, entry->d_name, 0) < 0)
			unlinkat(share, entry->d_name, AT_REMOVEDIR);
	}
	if (users)
		closedir(users);
}
