#include "jail/landlock.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/landlock.h"

static int allow_removal(int ruleset, const char *socket_path, struct vmm_error *error)
{
	AUTO_CLOSE int folder = file_open_folder(socket_path, O_PATH | O_DIRECTORY);

	if (folder < 0 || landlock_allow(ruleset, folder, LANDLOCK_REMOVE_FILES) < 0)
		return error_errno(error, "cannot keep the right to remove \"%s\"", socket_path);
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
