#include "jail/undo.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"

struct undo {
	struct undo *earlier;
	int folder;
	int flags;
	struct stat before; /* of the folder */
	char name[];        /* empty if it is the folder's owner and mode that have changed */
};

int undo_note(struct undo **undo, int folder, const char *name, int flags, struct vmm_error *error)
{
	AUTO_CLOSE int copy = fd_duplicate(folder, error);
	size_t size = strlen(name) + 1;
	struct undo *entry;

	if (copy < 0)
		return copy;
	entry = malloc(sizeof(*entry) + size);
	if (!entry)
		return error_no_memory(error);
	*entry = (struct undo){ .earlier = *undo, .folder = fd_take(&copy), .flags = flags };
	memcpy(entry->name, name, size);
	*undo = entry;
	return 0;
}

int undo_make_folder(struct undo **undo, int parent, const char *name, struct vmm_error *error)
{
	const int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
	int folder = openat(parent, name, flags);

	if (folder < 0 && errno == ENOENT) {
		int result = 0;

		if (mkdirat(parent, name, 0755) == 0)
			result = undo_note(undo, parent, name, AT_REMOVEDIR, error);
		else if (errno != EEXIST)
			return error_errno(error, "cannot make the folder \"%s\"", name);
		if (result < 0) {
			unlinkat(parent, name, AT_REMOVEDIR);
			return result;
		}
		folder = openat(parent, name, flags);
	}
	if (folder < 0 && errno == ENOTDIR)
		return error_set(error, ENOTDIR, "\"%s\" is a symbolic link or a file, where a folder belongs", name);
	return folder < 0 ? error_errno(error, "cannot open the folder \"%s\"", name) : folder;
}

int undo_give_folder(struct undo **undo, int folder, uid_t uid, gid_t gid, mode_t mode, struct vmm_error *error)
{
	struct stat before;
	int result = fstat(folder, &before) < 0 ? error_errno(error, "cannot examine a folder")
						: undo_note(undo, folder, "", 0, error);

	if (result < 0)
		return result;
	(*undo)->before = before;
	if (fchown(folder, uid, gid) < 0 || fchmod(folder, mode) < 0)
		return error_errno(error, "cannot give a folder to user %u", uid);
	return 0;
}

static void take_back(const struct undo *entry)
{
	if (entry->name[0])
		unlinkat(entry->folder, entry->name, entry->flags);
	else if (fchown(entry->folder, entry->before.st_uid, entry->before.st_gid) == 0)
		fchmod(entry->folder, entry->before.st_mode & ALLPERMS);
}

void undo_finish(struct undo **undo, bool failed)
{
	while (*undo) {
		struct undo *entry = *undo;

		if (failed)
			take_back(entry);
		close(entry->folder);
		*undo = entry->earlier;
		free(entry);
	}
}
