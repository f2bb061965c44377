/* What becomes of each of a container's sources: a tree, a device or filesystem of the guest's own, or a refusal. */
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>

#include <linux/magic.h>

#include "container/trees.h"

struct plan {
	struct trees *trees;
	struct spec *spec;
	struct reader *reader;
	const char *bundle;
	struct vmm_container_mount *mounts; /* the guest's */
	size_t mount_count;
};

struct source {
	const char *path;
	struct stat status;
	struct statfs filesystem;
};

static int examine(struct plan *plan, const char *path, struct source *source)
{
	source->path = *path == '/' ? path : reader_format(plan->reader, "%s/%s", plan->bundle, path);
	if (stat(source->path, &source->status) < 0 || statfs(source->path, &source->filesystem) < 0)
		return error_errno(plan->reader->error, "cannot open \"%s\"", source->path);
	return 0;
}

/* Returns the guest's path. */
static const char *add_tree(struct plan *plan, const struct source *source, uint64_t flags, bool is_all_read_only)
{
	struct tree *tree = plan->trees->items, *end = tree + plan->trees->count;
	char name[sizeof(tree->name)];

	snprintf(name, sizeof(name), "%lx-%lx%s%s%s", source->status.st_dev, source->status.st_ino,
		 flags & MS_REC ? "" : "-top", is_all_read_only ? "-ro" : "", flags & MS_SLAVE ? "-slave" : "");
	while (tree < end && strcmp(tree->name, name) != 0)
		tree++;
	if (tree == end) {
		*tree = (struct tree){ .source = source->path,
				       .is_directory = S_ISDIR(source->status.st_mode),
				       .is_recursive = flags & MS_REC,
				       .is_all_read_only = is_all_read_only,
				       .is_slave = flags & MS_SLAVE };
		memcpy(tree->name, name, sizeof(name));
		plan->trees->count++;
	}
	tree->is_writable |= !(flags & MS_RDONLY);
	return reader_format(plan->reader, TREES_IN_GUEST "/%s", name);
}

/* An engine makes a tmpfs named shm for the containers that share IPC. The guest has one of its own for them.
 * A pod's volume may have that name too. */
static bool is_engines_shm(const struct vmm_container_mount *mount, const struct source *source)
{
	return !strcmp(mount->target, "/dev/shm") && strcmp(source->path, "/dev/shm") != 0 &&
	       !strcmp(strrchr(source->path, '/'), "/shm") && !strstr(source->path, "/kubernetes.io~") &&
	       source->filesystem.f_type == TMPFS_MAGIC;
}

static void add_shm(struct plan *plan, struct vmm_container_mount mount, const struct statfs *filesystem)
{
	mount.source = "/dev/shm";
	plan->mounts[plan->mount_count++] = mount;
	if (mount.flags & MS_RDONLY)
		return;
	mount.flags = MS_REMOUNT | (mount.flags & (MS_NOSUID | MS_NODEV | MS_NOEXEC));
	mount.data = reader_format(plan->reader, "size=%lu", filesystem->f_blocks * (uint64_t)filesystem->f_bsize);
	plan->mounts[plan->mount_count++] = mount;
}

static bool shows_the_host(const struct source *source)
{
	static const uint32_t types[] = { PROC_SUPER_MAGIC,    SYSFS_MAGIC,        CGROUP_SUPER_MAGIC,
					  CGROUP2_SUPER_MAGIC, DEVPTS_SUPER_MAGIC, NSFS_MAGIC };

	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		if (source->filesystem.f_type == types[i])
			return true;
	return !strcmp(source->path, "/dev");
}

static int add_bind(struct plan *plan, size_t index)
{
	struct vmm_container_mount mount = plan->spec->mounts[index];
	struct vmm_error *error = plan->reader->error;
	struct source source;
	int result = examine(plan, mount.source, &source);
	const struct stat *status = &source.status;

	if (result < 0)
		return result;
	mount.source =
		S_ISCHR(status->st_mode) ? spec_virtual_device(major(status->st_rdev), minor(status->st_rdev)) : NULL;
	if (mount.source) {
		plan->mounts[plan->mount_count++] = mount;
		return 0;
	}
	if (S_ISCHR(status->st_mode) || S_ISBLK(status->st_mode))
		return error_set(error, EINVAL, "a VM cannot use the host's device \"%s\"", source.path);
	if (!S_ISDIR(status->st_mode) && !S_ISREG(status->st_mode))
		return error_set(error, EINVAL, "a VM cannot use the host's socket or FIFO \"%s\"", source.path);
	if (shows_the_host(&source))
		return error_set(error, EINVAL, "a VM cannot use \"%s\", which is a part of the host's kernel",
				 source.path);
	if (is_engines_shm(&mount, &source)) {
		add_shm(plan, mount, &source.filesystem);
		return 0;
	}
	mount.source = add_tree(plan, &source, mount.flags, plan->spec->is_all_read_only[index]);
	plan->mounts[plan->mount_count++] = mount;
	return 0;
}

/* A read-only root needs an upper layer too: the targets of its mounts may have to be made. */
static int add_root(struct plan *plan, const struct settings *settings)
{
	struct vmm_container *container = &plan->spec->container;
	struct source source;
	int result = examine(plan, container->root, &source);

	if (!result && !S_ISDIR(source.status.st_mode))
		result = error_set(plan->reader->error, ENOTDIR, "\"%s\" is not a directory", source.path);
	if (result < 0)
		return error_prefix(plan->reader->error, result, "root.path");
	container->root_is_lower = settings->scratch_root || container->root_is_read_only;
	container->root = add_tree(plan, &source, MS_REC | (container->root_is_lower ? MS_RDONLY : 0), false);
	return 0;
}

int trees_plan(struct trees *trees, struct spec *spec, struct reader *reader, const char *bundle,
	       const struct settings *settings)
{
	size_t count = spec->container.mount_count;
	struct plan plan = { trees, spec, reader, bundle, reader_allocate(reader, 2 * count, sizeof(*plan.mounts)), 0 };
	int result;

	*trees = (struct trees){ .items = reader_allocate(reader, count + 1, sizeof(*trees->items)) };
	result = reader->result ?: add_root(&plan, settings);
	for (size_t i = 0; i < count && !result; i++) {
		if (spec->mounts[i].flags & MS_BIND)
			result = add_bind(&plan, i);
		else
			plan.mounts[plan.mount_count++] = spec->mounts[i];
		if (result < 0)
			error_prefix(reader->error, result, "mounts[%zu]", i);
	}
	spec->container.mounts = plan.mounts;
	spec->container.mount_count = plan.mount_count;
	return result ?: reader->result;
}
