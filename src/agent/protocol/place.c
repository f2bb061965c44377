#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/fd.h"

static int descend(struct place *place, bool follow, bool create, struct vmm_error *error)
{
	int flags = O_PATH | O_DIRECTORY | O_CLOEXEC | (follow ? 0 : O_NOFOLLOW);
	AUTO_CLOSE int above = place->parent;

	place->parent = openat(above, place->name, flags);
	if (place->parent < 0 && errno == ENOENT && create && (!mkdirat(above, place->name, 0777) || errno == EEXIST))
		place->parent = openat(above, place->name, flags);
	if (place->parent < 0 && errno == ENOTDIR && !follow)
		return error_set(error, ENOTDIR, "\"%s\" in \"%s\" is a file or a symbolic link; name the real path",
				 place->name, place->path);
	return place->parent < 0 ? error_errno(error, "cannot %s \"%s\"", create ? "write" : "read", place->path) : 0;
}

/* So that "$PWD/dist/x" is as safe as "dist/x". */
static const char *relative_to(const char *folder, const char *path)
{
	size_t length = folder ? strlen(folder) : 0;

	if (length < 2 || *path != '/' || strncmp(path, folder, length) != 0 || path[length] != '/')
		return path;
	return path + length + strspn(path + length, "/");
}

int place_open(struct place *place, const char *path, unsigned int flags, struct vmm_error *error)
{
	char current[PATH_MAX];
	const char *walk = flags & PLACE_FOLLOW ? path : relative_to(getcwd(current, sizeof(current)), path);
	int result = 0;

	*place = (struct place){ open(*walk == '/' ? "/" : ".", O_PATH | O_CLOEXEC), ".", path, flags & PLACE_FOLLOW };
	for (const char *part = walk + strspn(walk, "/"); *part && !result; part += strspn(part, "/")) {
		size_t length = strcspn(part, "/");

		result = descend(place, place->follow || *walk == '/', flags & PLACE_CREATE, error);
		if (length >= sizeof(place->name))
			result = error_set(error, ENAMETOOLONG, "a part of \"%s\" is too long", path);
		snprintf(place->name, sizeof(place->name), "%.*s", (int)length, part);
		part += length;
	}
	if (result < 0)
		fd_close(&place->parent);
	return result;
}
