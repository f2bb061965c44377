#include "devices/fs/confine.h"

#include "base/landlock.h"

int fs_confine(const struct fs_server *server)
{
	bool renames = !server->read_only && !server->single_file;
	AUTO_CLOSE int ruleset = -1;

	if (landlock_version() < (renames ? LANDLOCK_WITH_RENAMES : 1))
		return 0;
	ruleset = landlock_create(NULL);
	if (ruleset < 0)
		return ruleset;
	/* A single file is open already, so its threads need no right at all. */
	if (!server->single_file &&
	    landlock_allow(ruleset, server->fd, server->read_only ? LANDLOCK_READ : LANDLOCK_SHARE) < 0)
		return -error_number();
	return landlock_enforce(ruleset, NULL);
}
