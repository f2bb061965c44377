/* What sandboxes and containers need beyond a VM. Any of it may be missing, and plain VMs still run. */
#include <fcntl.h>
#include <libgen.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "api/cache_dir.h"
#include "base/fd.h"
#include "base/file.h"
#include "base/landlock.h"
#include "base/place.h"
#include "cli/doctor/internal.h"
#include "cli/program.h"
#include "container/settings.h"
#include "image/cache.h"

#define NEW_VOLUME_BYTES (16 * GIB)
#define TRIAL_HOLE_BYTES (16 * MIB)

const char *scratch_folder(void)
{
	return scratch_dir_of_user() ?: "/var/tmp";
}

static int open_sandbox(struct vmm_sandbox_options options, struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	options.size = sizeof(options);
	options.scratch_dir = scratch_folder();
	options.paused = true;
	return vmm_sandbox_create(&options, sandbox, error);
}

int open_default_sandbox(struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	int result = open_sandbox((struct vmm_sandbox_options){ 0 }, sandbox, error);

	return result < 0 && error->field ? error_prefix(error, result, "%s", error->field) : result;
}

static int check_sandboxes(struct vmm_error *error)
{
	struct vmm_sandbox *sandbox = NULL;
	int result = open_default_sandbox(&sandbox, error);

	vmm_sandbox_destroy(sandbox);
	return result;
}

static int check_bases(struct vmm_error *error)
{
	char path[PATH_MAX];
	const char *folder = cache_dir_of_user(path);
	int result = folder ? vmm_sandbox_check_cache(folder, error)
			    : error_set(error, ENOENT, "there is no place for them; set HOME or VMM_CACHE_DIR");

	return result < 0 ? error_prefix(error, result, "each run boots, and so starts more slowly") : 0;
}

static int check_shares(struct vmm_error *error)
{
	struct open_how how = { .flags = O_PATH | O_CLOEXEC };
	AUTO_CLOSE int root = (int)syscall(SYS_openat2, AT_FDCWD, "/", &how, sizeof(how));

	if (root < 0)
		return error_set(error, ENOSYS,
				 "openat2: %s, so none works; in a container, allow it in the seccomp profile",
				 error_text(error_number()));
	if (landlock_version() < LANDLOCK_WITH_RENAMES)
		return error_set(
			error, ENOTSUP,
			"they work, but the kernel does not keep the server of a writable one to its directory; "
			"use Linux 5.19 or later, with Landlock");
	return 0;
}

/* Returns what the filesystem of the file lacks, or NULL. */
static const char *try_as_volume(int folder, const char *name, int fd)
{
	char second[PLACE_PASSING_BYTES];
	struct stat status;

	place_passing_name(second);
	if (linkat(folder, name, folder, second, 0) < 0)
		return "hard links";
	unlinkat(folder, second, 0);
	if (flock(fd, LOCK_EX | LOCK_NB) < 0)
		return "locks";
	if (ftruncate(fd, TRIAL_HOLE_BYTES) < 0 || fstat(fd, &status) < 0 || status.st_blocks * 512 >= status.st_size)
		return "sparse files";
	return NULL;
}

/* A volume can be anywhere, and the current directory is the likeliest place. */
static int check_volumes(struct vmm_error *error)
{
	const char *path = access(".", W_OK) ? scratch_folder() : ".", *lack;
	AUTO_CLOSE int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	AUTO_CLOSE int fd = -1;
	char name[PLACE_PASSING_BYTES];

	if (file_size_limit() < NEW_VOLUME_BYTES)
		return error_set(error, EFBIG, "a new one is larger than a file may be; run: ulimit -f unlimited");
	place_passing_name(name);
	if (folder >= 0)
		fd = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return error_errno(error, "cannot make a file in \"%s\"", path);
	lack = try_as_volume(folder, name, fd);
	unlinkat(folder, name, 0);
	if (lack)
		return error_set(error, ENOTSUP, "the filesystem of \"%s\" has no %s; keep them on another", path,
				 lack);
	return 0;
}

static int check_images(struct vmm_error *error)
{
	char path[PATH_MAX], *folder = path;
	struct cache cache;
	int result = cache_locate(&cache, error);

	if (result < 0)
		return result;
	snprintf(path, sizeof(path), "%s", cache.folder);
	while (access(folder, F_OK) < 0 && errno == ENOENT)
		folder = dirname(folder);
	if (access(folder, W_OK | X_OK) < 0)
		return error_set(error, EACCES, "none can be pulled into \"%s\": %s; set XDG_CACHE_HOME", cache.folder,
				 error_text(error_number()));
	if (!program_find("skopeo", path))
		return error_set(error, ENOENT, "none can be pulled from a registry; install the package skopeo");
	return 0;
}

/* This starts passt, which needs a user namespace. The network is opened first, so any other failure clears it. */
int check_user_network(struct vmm_error *error)
{
	char path[PATH_MAX];
	struct vmm_sandbox_options options = { .net = VMM_SANDBOX_NET_USER, .passt = path };
	struct vmm_sandbox *sandbox = NULL;
	int result;

	if (!program_find("passt", path))
		return error_set(error, ENOENT, "--net user cannot work; install the package passt");
	result = open_sandbox(options, &sandbox, error);
	vmm_sandbox_destroy(sandbox);
	return result < 0 && error->field && !strcmp(error->field, "net") ? result : 0;
}

/* A module that is not loaded yet is in the kernel's lists. */
static int check_module(const char *name, struct vmm_error *error)
{
	static const char lists[][16] = { "modules.dep", "modules.builtin" };
	struct utsname host = { 0 };
	char path[PATH_MAX], file[32];

	snprintf(path, sizeof(path), "/sys/module/%s", name);
	if (!access(path, F_OK))
		return 0;
	uname(&host);
	snprintf(file, sizeof(file), "/%.16s.ko", name);
	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		snprintf(path, sizeof(path), "/lib/modules/%s/%.16s", host.release, lists[i]);
		if (file_holds(path, file))
			return 0;
	}
	if (access(path, R_OK) < 0)
		return error_set(error, ENOENT,
				 "a container's network needs %s in the kernel, and there is no %.200s to tell", name,
				 path);
	return error_set(error, ENOENT,
			 "a container's network needs the kernel module %s; install the kernel's extra modules", name);
}

static int check_runtime(struct vmm_error *error)
{
	static const char modules[][16] = { "sch_ingress", "cls_u32", "act_mirred", "act_gact" };
	AUTO_READER struct reader reader = { 0 };
	struct settings settings;
	int result = settings_load(&settings, &reader, NULL, error);

	for (size_t i = 0; i < ARRAY_SIZE(modules) && !result; i++)
		result = check_module(modules[i], error);
	if (result < 0)
		return result;
	if (!settings.ignore_labels &&
	    (file_holds("/sys/module/apparmor/parameters/enabled", "Y") || !access("/sys/fs/selinux/enforce", F_OK)))
		return error_set(error, ENOTSUP,
				 "engines here give containers a profile or a label, which a guest cannot apply; "
				 "put {\"ignore_labels\": true} in " SETTINGS_PATH);
	return 0;
}

void report_features(void)
{
	const struct check checks[] = {
		{ "sandboxes", check_sandboxes, false }, { "bases", check_bases, false },
		{ "shares", check_shares, false },       { "volumes", check_volumes, false },
		{ "images", check_images, false },       { "user networking", check_user_network, false },
		{ "vmm-runtime", check_runtime, false },
	};

	report_checks(checks, ARRAY_SIZE(checks));
}
