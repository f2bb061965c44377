#include "jail/landlock.h"

#include <fcntl.h>
#include <libgen.h>
#include <linux/landlock.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"

/* Every right over files that a version of Landlock knows. Version 2 added linking, and 3 truncation. */
static uint64_t known_rights(long version)
{
	return BIT(version >= 3 ? 15 : version == 2 ? 14 : 13) - 1;
}

static long landlock_version(void)
{
	return syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

int landlock_allow(int ruleset, int fd, enum landlock_rights rights)
{
	const uint64_t never = LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_MAKE_CHAR |
			       LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_MAKE_FIFO |
			       LANDLOCK_ACCESS_FS_MAKE_SOCK;
	struct landlock_path_beneath_attr rule = { LANDLOCK_ACCESS_FS_READ_FILE, fd };

	if (rights == LANDLOCK_READ)
		rule.allowed_access |= LANDLOCK_ACCESS_FS_READ_DIR;
	else if (rights == LANDLOCK_REMOVE_FILES)
		rule.allowed_access = LANDLOCK_ACCESS_FS_REMOVE_FILE;
	else if (rights == LANDLOCK_WRITE)
		rule.allowed_access = known_rights(landlock_version()) & ~never;
	return (int)syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
}

static int allow_removal(int ruleset, const char *socket_path, struct vmm_error *error)
{
	AUTO_FREE char *copy = strdup(socket_path);
	AUTO_CLOSE int folder = -1;

	if (!copy)
		return error_no_memory(error);
	folder = open(dirname(copy), O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (folder < 0 || landlock_allow(ruleset, folder, LANDLOCK_REMOVE_FILES) < 0)
		return error_errno(error, "cannot keep the right to remove \"%s\"", socket_path);
	return 0;
}

int landlock_create(struct vmm_error *error)
{
	long version = landlock_version();
	struct landlock_ruleset_attr rights = { .handled_access_fs = known_rights(version) };
	int ruleset;

	/* ENOSYS if it is not built in, EOPNOTSUPP if it is turned off, EPERM under a container's own filter. */
	if (version < 0)
		return error_set(error, ENOSYS, "this host offers no Landlock, so the VMM keeps its access to files");
	ruleset = (int)syscall(SYS_landlock_create_ruleset, &rights, sizeof(rights), 0);
	return ruleset < 0 ? error_errno(error, "cannot create a Landlock ruleset") : ruleset;
}

int landlock_enforce(int ruleset, struct vmm_error *error)
{
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
		return error_errno(error, "cannot give up the filesystem");
	return 0;
}

int landlock_confine(const char *const *sockets, struct vmm_error *error)
{
	AUTO_CLOSE int ruleset = landlock_create(error);

	if (ruleset < 0)
		return ruleset;
	for (; *sockets; sockets++) {
		int result = allow_removal(ruleset, *sockets, error);

		if (result < 0)
			return result;
	}
	return landlock_enforce(ruleset, error);
}

int landlock_confine_reader(int folder, struct vmm_error *error)
{
	AUTO_CLOSE int ruleset = landlock_create(error);

	if (ruleset < 0)
		return ruleset;
	if (landlock_allow(ruleset, folder, LANDLOCK_READ) < 0)
		return error_errno(error, "cannot keep the right to read the folder");
	return landlock_enforce(ruleset, error);
}
