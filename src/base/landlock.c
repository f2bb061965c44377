#include "base/landlock.h"

#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

#define NEVER (LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_MAKE_CHAR | LANDLOCK_ACCESS_FS_MAKE_BLOCK)
#define FIFOS_AND_SOCKETS (LANDLOCK_ACCESS_FS_MAKE_FIFO | LANDLOCK_ACCESS_FS_MAKE_SOCK)

/* Every right over files that a version of Landlock knows. Version 2 added linking, and 3 truncation. */
static uint64_t known_rights(int version)
{
	return BIT(version >= 3 ? 15 : version == 2 ? 14 : 13) - 1;
}

/* It may be left out of the kernel, turned off, or forbidden by a container's own filter. */
int landlock_version(void)
{
	long version = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);

	return version < 0 ? 0 : (int)version;
}

int landlock_create(struct vmm_error *error)
{
	int version = landlock_version();
	struct landlock_ruleset_attr rights = { .handled_access_fs = known_rights(version) };
	int ruleset;

	if (!version)
		return error_set(error, ENOSYS, "this host offers no Landlock, so the VMM keeps its access to files");
	ruleset = (int)syscall(SYS_landlock_create_ruleset, &rights, sizeof(rights), 0);
	return ruleset < 0 ? error_errno(error, "cannot create a Landlock ruleset") : ruleset;
}

int landlock_allow(int ruleset, int fd, enum landlock_rights rights)
{
	struct landlock_path_beneath_attr rule = { LANDLOCK_ACCESS_FS_READ_FILE, fd };

	if (rights == LANDLOCK_READ)
		rule.allowed_access |= LANDLOCK_ACCESS_FS_READ_DIR;
	else if (rights == LANDLOCK_REMOVE_FILES)
		rule.allowed_access = LANDLOCK_ACCESS_FS_REMOVE_FILE;
	else if (rights == LANDLOCK_WRITE)
		rule.allowed_access = known_rights(landlock_version()) & ~(NEVER | FIFOS_AND_SOCKETS);
	else if (rights == LANDLOCK_SHARE)
		rule.allowed_access = known_rights(landlock_version()) & ~NEVER;
	return (int)syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
}

int landlock_enforce(int ruleset, struct vmm_error *error)
{
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
		return error_errno(error, "cannot give up the filesystem");
	return 0;
}
