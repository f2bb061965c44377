#include "devices/fs/confine.h"

#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFER BIT(13)    /* from version 2 */
#define TRUNCATE BIT(14) /* from version 3 */

#define READING (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define NEVER (LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_MAKE_CHAR | LANDLOCK_ACCESS_FS_MAKE_BLOCK)

int fs_confine(const struct fs_server *server)
{
	long version = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
	struct landlock_ruleset_attr rights = { .handled_access_fs = REFER - 1 };
	struct landlock_path_beneath_attr rule = { .parent_fd = server->fd };
	AUTO_CLOSE int ruleset = -1;

	/* Version 1 forbids every rename from one directory to another. */
	if (version < 1 || (version == 1 && !server->read_only && !server->single_file))
		return 0;
	rights.handled_access_fs |= (version >= 2 ? REFER : 0) | (version >= 3 ? TRUNCATE : 0);
	rule.allowed_access = server->read_only ? READING : rights.handled_access_fs & ~NEVER;

	ruleset = (int)syscall(SYS_landlock_create_ruleset, &rights, sizeof(rights), 0);
	if (ruleset < 0)
		return -error_number();
	/* A single file is open already, so its threads need no right at all. */
	if (!server->single_file && syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) < 0)
		return -error_number();
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
		return -error_number();
	return 0;
}
