#include "api/cache_dir.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"

int cache_path_of_user(const char *name, char *path, size_t size, struct vmm_error *error)
{
	const char *top = getenv("XDG_CACHE_HOME"), *below = "";

	if (!top || *top != '/') {
		top = getenv("HOME");
		below = "/.cache";
	}
	if (!top || *top != '/')
		return error_set(error, ENOENT, "there is no place for %s; set HOME or XDG_CACHE_HOME", name);
	if ((size_t)snprintf(path, size, "%s%s/vmm/%s", top, below, name) >= size)
		return error_set(error, ENAMETOOLONG, "the path of the cache is too long");
	return 0;
}

const char *cache_dir_of_user(char path[PATH_MAX])
{
	const char *named = getenv("VMM_CACHE_DIR");

	if (named && *named)
		return named;
	return cache_path_of_user("bases", path, PATH_MAX, NULL) < 0 ? NULL : path;
}

const char *scratch_dir_of_user(void)
{
	const char *named = getenv("TMPDIR");

	return named && *named ? named : NULL;
}

/* Whether path is that directory or lies below it, or would if it were made. */
static bool is_within(const char *path, const char *top)
{
	char copy[PATH_MAX], *part = copy;
	AUTO_CLOSE int fd = -1;

	snprintf(copy, sizeof(copy), "%s", path);
	while ((fd = open(part, O_PATH | O_CLOEXEC)) < 0 && strlen(part) > 1)
		part = dirname(part);
	while (!file_is_at(fd, top)) {
		AUTO_CLOSE int below = fd;

		fd = openat(below, "..", O_PATH | O_CLOEXEC);
		if (fd < 0 || file_same(fd, below))
			return false;
	}
	return true;
}

/* A guest that can write to the bases controls their clones. One that is given the whole home has all of that anyway.
 */
static int check_shares(const struct vmm_mount *const *shares, const char *cache_dir, struct vmm_error *error)
{
	const char *home = getenv("HOME");

	for (; cache_dir && shares && *shares; shares++) {
		const char *top = (*shares)->host_path;

		if (top && !(*shares)->read_only && is_within(cache_dir, top) &&
		    !(home && *home && is_within(home, top)))
			return error_field(error, "shares", EPERM,
					   "\"%s\" holds \"%s\", from which other sandboxes start; share less or "
					   "read-only, or move that with VMM_CACHE_DIR",
					   top, cache_dir);
	}
	return 0;
}

int cache_dir_choose(struct vmm_sandbox_options *options, bool no_cache, char path[PATH_MAX], struct vmm_error *error)
{
	const char *usual = cache_dir_of_user(path);
	int result =
		check_shares(options->shares, usual, error) ?: check_shares(options->shares, options->cache_dir, error);

	if (result < 0)
		return result;
	if (no_cache && options->cache_dir)
		return error_field(error, "cache_dir", EINVAL,
				   "the cache is also turned off; leave one of the two out");
	/* A base boots before the main thread is confined. So another kernel gets one only if its user says so. */
	if (!no_cache && !options->cache_dir && !options->kernel && !options->kernel_args)
		options->cache_dir = usual;
	return 0;
}
