/* Deleting what a mirrored tree lacks. Like the receiver, it names one component at a time and follows no link. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "agent/tree.h"
#include "base/fd.h"

#define CLAIMED DT_WHT /* in place of an entry's type */

static int is_entry(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
	return strcmp((*a)->d_name, (*b)->d_name);
}

bool tree_list(int folder, struct tree_listing *listing)
{
	int count = scandirat(folder, ".", &listing->entries, is_entry, by_name);

	listing->count = count < 0 ? 0 : (size_t)count;
	return count >= 0;
}

void tree_listing_free(struct tree_listing *listing)
{
	for (size_t i = 0; i < listing->count; i++)
		free(listing->entries[i]);
	free((void *)listing->entries);
	*listing = (struct tree_listing){ 0 };
}

static int has_name(const void *name, const void *entry)
{
	return strcmp(name, (*(struct dirent *const *)entry)->d_name);
}

void tree_claim(struct tree_listing *listing, const char *name)
{
	struct dirent **found = NULL;

	if (listing->count)
		found = bsearch(name, (void *)listing->entries, listing->count, sizeof(struct dirent *), has_name);
	if (found)
		(*found)->d_type = CLAIMED;
}

const char *tree_unclaimed(const struct tree_listing *listing, size_t index)
{
	return listing->entries[index]->d_type == CLAIMED ? NULL : listing->entries[index]->d_name;
}

static bool remove_below(const struct tree_filter *filter, struct tree_path *path, int parent, const char *name,
			 size_t depth);

static bool remove_folder(const struct tree_filter *filter, struct tree_path *path, int parent, const char *name,
			  size_t depth)
{
	mode_t closed_mode = place_open_up(parent, name);
	AUTO_CLOSE int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	__attribute__((cleanup(tree_listing_free))) struct tree_listing listing = { 0 };
	size_t length = path->length;

	if (fd < 0 || !tree_list(fd, &listing))
		return false;
	for (size_t i = 0; i < listing.count; i++) {
		tree_path_set(path, length, listing.entries[i]->d_name);
		if (!remove_below(filter, path, fd, listing.entries[i]->d_name, depth + 1))
			return false;
	}
	tree_path_set(path, length, NULL);
	if (!unlinkat(parent, name, AT_REMOVEDIR))
		return true;
	/* It holds something that is kept. */
	return errno == ENOTEMPTY && (!closed_mode || !fchmod(fd, closed_mode & ALLPERMS));
}

bool tree_is_mount_point(int parent, const char *name)
{
	struct statx status;

	return !statx(parent, name, AT_SYMLINK_NOFOLLOW, 0, &status) && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

static bool remove_below(const struct tree_filter *filter, struct tree_path *path, int parent, const char *name,
			 size_t depth)
{
	struct stat status;

	if (tree_excludes(filter, path))
		return true;
	if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
		return errno == ENOENT;
	if (tree_spares(filter, path, parent, name, &status) || tree_is_mount_point(parent, name))
		return true;
	if (S_ISREG(status.st_mode) || S_ISLNK(status.st_mode))
		return !unlinkat(parent, name, 0) || errno == ENOENT;
	/* No copy carries a special file, so its absence from the tree means nothing. */
	if (!S_ISDIR(status.st_mode))
		return true;
	errno = ELOOP;
	return depth < TREE_MAX_DEPTH && remove_folder(filter, path, parent, name, depth);
}

bool tree_remove(const struct tree_filter *filter, struct tree_path *path, int parent, const char *name)
{
	return remove_below(filter, path, parent, name, 0);
}
