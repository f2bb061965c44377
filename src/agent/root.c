#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/clock.h"
#include "base/fd.h"

#define DEVICE_WAIT_NS (60 * NS_PER_S)
#define LOOK_AGAIN_US 500
#define PLAIN (MS_NOSUID | MS_NODEV | MS_NOEXEC)

static int mount_at(const char *source, const char *target, const char *type, unsigned long flags, const char *options,
		    struct vmm_error *error)
{
	mkdir(target, 0755);
	if (!mount(source, target, type, flags, options))
		return 0;
	if (errno == ENODEV)
		return error_set(error, ENODEV, "the guest's kernel lacks the file system %s", type);
	return error_errno(error, "the guest cannot mount %s as %s", source, type);
}

int root_prepare(struct vmm_error *error)
{
	int result;

	umask(0);
	result = mount_at("devtmpfs", "/dev", "devtmpfs", MS_NOSUID, NULL, error);
	if (!result)
		result = mount_at(SCRATCH_DEVICE, "/scratch", "ext4", MS_NOATIME,
				  "noinit_itable,no_prefetch_block_bitmaps", error);
	if (!result && (mkdir("/scratch/upper", 0755) < 0 || mkdir("/scratch/work", 0700) < 0))
		return error_errno(error, "the guest cannot write to its scratch disk");
	return result;
}

static bool can_open(const char *path)
{
	AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

	return fd >= 0;
}

/* The kernel finds pmem devices in the background, and names one before it can be opened. */
static int await_device(const char *path, struct vmm_error *error)
{
	uint64_t end = clock_now() + DEVICE_WAIT_NS;

	while (!can_open(path)) {
		if (clock_now() > end)
			return error_set(error, ENOENT, "the guest's kernel has not found %s; try --root-device block",
					 path);
		usleep(LOOK_AGAIN_US);
	}
	return 0;
}

static int find_image(const struct agent_root *root, struct vmm_error *error)
{
	if (root->is_added) {
		int result = mount_at("sysfs", "/sys", "sysfs", PLAIN, NULL, error);

		if (result < 0)
			return result;
		devices_probe();
	}
	/* A root that is a directory has a share's tag in place of a device. */
	return *root->source == '/' ? await_device(root->source, error) : 0;
}

static int mount_layers(const char *image, const char *type, struct vmm_error *error)
{
	bool is_pmem = !strncmp(image, "/dev/pmem", strlen("/dev/pmem"));
	int result = 0;

	/* Not every image can be mapped: ext4 with small blocks or inline data cannot. */
	if (!is_pmem || mount_at(image, "/image", type, MS_RDONLY, "dax=always", error) < 0)
		result = mount_at(image, "/image", type, MS_RDONLY, NULL, error);
	if (result < 0)
		return result;
	/* With xino all files have one device number, which `du -x` and `find -xdev` rely on. */
	return mount_at("overlay", "/root", "overlay", MS_NOATIME,
			"lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,xino=on", error);
}

int root_link_streams(struct vmm_error *error)
{
	static const char *const links[][2] = {
		{ "/dev/fd", "/proc/self/fd" },
		{ "/dev/stdin", "/proc/self/fd/0" },
		{ "/dev/stdout", "/proc/self/fd/1" },
		{ "/dev/stderr", "/proc/self/fd/2" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(links); i++)
		if (symlink(links[i][1], links[i][0]) < 0 && errno != EEXIST)
			return error_errno(error, "the guest cannot make %s", links[i][0]);
	return 0;
}

static int mount_system(struct vmm_error *error)
{
	static const struct {
		const char *target, *type;
		unsigned long flags;
		const char *options;
		bool optional;
	} mounts[] = {
		{ "/dev", "devtmpfs", MS_NOSUID, NULL, false },
		{ "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666", false },
		{ "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, NULL, false },
		{ "/dev/mqueue", "mqueue", PLAIN, NULL, true },
		{ "/proc", "proc", PLAIN, NULL, false },
		{ "/sys", "sysfs", PLAIN, NULL, false },
		{ CGROUP_TOP, "cgroup2", PLAIN, NULL, true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(mounts); i++) {
		int result = mount_at(mounts[i].type, mounts[i].target, mounts[i].type, mounts[i].flags,
				      mounts[i].options, error);

		if (result < 0 && !mounts[i].optional)
			return result;
	}
	/* As udev leaves them on a host. */
	chmod("/dev/fuse", 0666);
	chmod("/dev/net/tun", 0666);
	mkdir("/tmp", 01777);
	/* It is no tmpfs, which would hide the directories that an image has made there for its services. */
	mkdir("/run", 0755);
	mkdir("/run/lock", 01777);
	return root_link_streams(error);
}

int root_assemble(const struct agent_root *root, struct vmm_error *error)
{
	struct timespec now = clock_timespec(root->time_ns);
	int result;

	/* For the files that are made here. */
	clock_settime(CLOCK_REALTIME, &now);
	result = find_image(root, error) ?: mount_layers(root->source, root->type, error);
	if (result < 0)
		return result;
	/* The initial file system cannot be unmounted, only covered. */
	if (chdir("/root") < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0)
		return error_errno(error, "the guest cannot enter its root");
	return mount_system(error);
}
