/*
 * We work as root in a folder that belongs to the VM's user, and that an earlier, hostile VM may have filled. So below
 * the base folder nothing is reached by a path: each step is one name in an open folder, no link is followed, and a
 * file is never written unless we have just created it.
 */
#include "jail/root.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/mount.h"

/* The base folder is the administrator's, and may be reached through links. */
static int open_base(const char *path, struct undo **undo, struct vmm_error *error)
{
	int base = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	AUTO_FREE char *tail = NULL;
	AUTO_CLOSE int parent = -1;

	if (base >= 0)
		return base;
	if (errno != ENOENT)
		return error_errno(error, "cannot open \"%s\"", path);
	tail = strdup(path);
	if (!tail)
		return error_no_memory(error);
	parent = file_open_folder(path, O_PATH | O_DIRECTORY);
	if (parent < 0)
		return error_errno(error, "cannot make \"%s\"", path);
	return undo_make_folder(undo, parent, basename(tail), error);
}

static int open_folders(struct root *root, const struct jail *jail, struct undo **undo, struct vmm_error *error)
{
	AUTO_CLOSE int base = open_base(jail->base, undo, error);
	AUTO_CLOSE int named = base < 0 ? base : undo_make_folder(undo, base, jail->name, error);

	root->holder = named < 0 ? named : undo_make_folder(undo, named, jail->id, error);
	if (root->holder < 0)
		return root->holder;
	if (flock(root->holder, LOCK_EX | LOCK_NB) < 0)
		return error_set(error, EBUSY, "another VM is starting in it; give each its own --id");
	root->folder = undo_make_folder(undo, root->holder, "root", error);
	return root->folder < 0 ? root->folder : 0;
}

/* Whether the pid file names a process whose root is this folder. */
static bool inhabited(int folder, const char *pid_name)
{
	AUTO_CLOSE int file = -1;
	struct stat status;
	char text[16] = "", path[48];

	if (fstatat(folder, pid_name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
		return false;
	file = openat(folder, pid_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	if (file < 0 || read(file, text, sizeof(text) - 1) <= 0)
		return false;
	snprintf(path, sizeof(path), "/proc/%ld/root", strtol(text, NULL, 10));
	return file_is_at(folder, path);
}

static int make_room(int folder, const char *name, struct undo **undo, struct vmm_error *error)
{
	if (unlinkat(folder, name, 0) < 0 && errno != ENOENT)
		return error_errno(error, "cannot replace \"%s\"", name);
	return undo_note(undo, folder, name, 0, error);
}

static int create_file(int folder, const char *name, mode_t mode, struct undo **undo, struct vmm_error *error)
{
	int result = make_room(folder, name, undo, error);

	if (result < 0)
		return result;
	result = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	return result < 0 ? error_errno(error, "cannot create \"%s\"", name) : result;
}

/* Whether name is the only name of the open file. */
static bool is_only_name(int folder, const char *name, int fd)
{
	struct stat named, opened;

	return !fstatat(folder, name, &named, AT_SYMLINK_NOFOLLOW) && !fstat(fd, &opened) && named.st_nlink == 1 &&
	       file_same_inode(&named, &opened);
}

static int copy_executable(int folder, const char *name, int source, struct undo **undo, struct vmm_error *error)
{
	AUTO_CLOSE int copy = create_file(folder, name, 0555, undo, error);
	ssize_t sent = 1;
	uint64_t size;

	if (copy < 0)
		return copy;
	if (!fd_size(source, &size)) /* only for speed */
		fallocate(copy, FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
	while (sent > 0)
		sent = sendfile(copy, source, NULL, GIB);
	return sent < 0 ? error_errno(error, "cannot copy the executable") : 0;
}

/* A folder of nodes is root's, so that nothing can take a node's place between its making and its chown. */
static int make_node_folder(int parent, const char *name, struct undo **undo, struct vmm_error *error)
{
	AUTO_CLOSE int folder = undo_make_folder(undo, parent, name, error);
	int result = folder < 0 ? folder : undo_give_folder(undo, folder, 0, 0, 0755, error);

	return result < 0 ? result : fd_take(&folder);
}

/* The jail gets a device only if the host has it. */
static int copy_node(int folder, const char *host_path, const struct jail *jail, struct undo **undo,
		     struct vmm_error *error)
{
	const char *name = strrchr(host_path, '/') + 1;
	struct stat status;
	int result;

	if (stat(host_path, &status) < 0 || !S_ISCHR(status.st_mode))
		return 0;
	result = make_room(folder, name, undo, error);
	if (result < 0)
		return result;
	if (mknodat(folder, name, S_IFCHR | 0600, status.st_rdev) < 0 ||
	    fchownat(folder, name, jail->uid, jail->gid, AT_SYMLINK_NOFOLLOW) < 0)
		return error_errno(error, "cannot make its %s", host_path);
	return 0;
}

/* Linux calls a program that is run by descriptor /dev/fd/N. With TOMOYO, as on Debian, older kernels refuse to run
 * it unless something has that name. */
static int name_descriptor(int dev, int executable, struct undo **undo, struct vmm_error *error)
{
	AUTO_CLOSE int folder = make_node_folder(dev, "fd", undo, error);
	AUTO_CLOSE int file = -1;
	char name[12];

	snprintf(name, sizeof(name), "%d", executable);
	file = folder < 0 ? folder : create_file(folder, name, 0, undo, error);
	return file < 0 ? file : 0;
}

static int make_devices(int folder, const struct jail *jail, int executable, struct undo **undo,
			struct vmm_error *error)
{
	static const char *const nodes[] = { "/dev/kvm", "/dev/urandom", "/dev/userfaultfd" };
	AUTO_CLOSE int dev = make_node_folder(folder, "dev", undo, error);
	AUTO_CLOSE int net = dev < 0 ? dev : make_node_folder(dev, "net", undo, error);
	int result = net < 0 ? net : copy_node(net, "/dev/net/tun", jail, undo, error);

	for (size_t i = 0; i < ARRAY_SIZE(nodes) && !result; i++)
		result = copy_node(dev, nodes[i], jail, undo, error);
	if (!result && !jail->exec_file)
		result = name_descriptor(dev, executable, undo, error);
	return result;
}

static int furnish(struct root *root, const struct jail *jail, int executable, struct undo **undo,
		   struct vmm_error *error)
{
	char pid_name[NAME_MAX + sizeof(".pid")];
	AUTO_CLOSE int run = -1;
	int result;

	snprintf(pid_name, sizeof(pid_name), "%s.pid", jail->name);
	if (inhabited(root->folder, pid_name))
		return error_set(error, EBUSY, "a VM is running in it; give each its own --id");
	root->pid_file = create_file(root->folder, pid_name, 0644, undo, error);
	if (root->pid_file < 0)
		return root->pid_file;
	result = make_devices(root->folder, jail, executable, undo, error);
	/* If --exec-file is in its place already, replacing it would lose it should the start fail. */
	if (!result && jail->exec_file && !is_only_name(root->folder, jail->name, executable))
		result = copy_executable(root->folder, jail->name, executable, undo, error);
	if (result < 0)
		return result;
	run = undo_make_folder(undo, root->folder, "run", error);
	result = run < 0 ? run : undo_give_folder(undo, run, jail->uid, jail->gid, 0700, error);
	return result < 0 ? result : undo_give_folder(undo, root->folder, jail->uid, jail->gid, 0700, error);
}

int root_prepare(struct root *root, const struct jail *jail, int executable, struct undo **undo,
		 struct vmm_error *error)
{
	int result;

	*root = (struct root){ -1, -1, -1 };
	result = open_folders(root, jail, undo, error);
	if (!result)
		result = furnish(root, jail, executable, undo, error);
	return error_prefix(error, result, "the jail \"%s/%s/%s/root\"", jail->base, jail->name, jail->id);
}

int root_write_pid(const struct root *root, pid_t pid, struct vmm_error *error)
{
	return dprintf(root->pid_file, "%d", pid) < 0 ? error_errno(error, "cannot write the pid file") : 0;
}

/* Jails are often kept where devices do not work, as on /run. This changes only our own view of our own nodes. */
static int enable_devices(struct vmm_error *error)
{
	struct statvfs status;

	if (statvfs("/dev", &status) < 0 || !(status.f_flag & ST_NODEV))
		return 0;
	if (mount("/dev", "/dev", NULL, MS_BIND | MS_REC, NULL) < 0 ||
	    !mount_change_flags("/dev", MS_NOSUID | MS_NOEXEC, MS_NODEV))
		return error_errno(error, "cannot use devices in the jail, whose filesystem is mounted nodev");
	return 0;
}

int root_enter(const struct root *root, struct vmm_error *error)
{
	AUTO_CLOSE int tree = -1;

	/* The working folder is carried into the new namespace; a descriptor would go on naming the old one. As
	 * slaves, the mounts tell the host nothing, but still receive what a client mounts into the jail later. */
	if (fchdir(root->folder) < 0 || unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_SLAVE | MS_REC, NULL) < 0)
		return error_errno(error, "cannot make a mount namespace");
	tree = open_tree(AT_FDCWD, ".", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE);
	if (tree < 0 || move_mount(tree, "", AT_FDCWD, ".", MOVE_MOUNT_F_EMPTY_PATH) < 0 || fchdir(tree) < 0)
		return error_errno(error, "cannot mount the jail");
	if (!mount_become_root("."))
		return error_errno(error, "cannot make the jail the root");
	return enable_devices(error);
}

void root_close(struct root *root)
{
	fd_close(&root->holder);
	fd_close(&root->folder);
	fd_close(&root->pid_file);
}
