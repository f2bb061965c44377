#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "agent/tree.h"

void tree_path_init(struct tree_path *path, const char *top)
{
	snprintf(path->text, PATH_MAX, "%s", top);
	path->top_length = path->length = strlen(path->text);
}

void tree_path_set(struct tree_path *path, size_t length, const char *name)
{
	path->text[length] = '\0';
	if (name)
		snprintf(path->text + length, sizeof(path->text) - length, "/%s", name);
	path->length = length + strlen(path->text + length);
}

/* Patterns are typed as in .gitignore and .dockerignore too: with "./" or "/" before them, or a slash after. */
static bool matches(const char *given, const char *relative)
{
	char pattern[PATH_MAX];
	size_t length = strnlen(given, sizeof(pattern) - 1);
	const char *start = pattern;
	bool at_any_depth;

	while (length && given[length - 1] == '/')
		length--;
	*(char *)mempcpy(pattern, given, length) = '\0';
	at_any_depth = !strchr(pattern, '/');
	if (!strncmp(start, "**/", strlen("**/"))) {
		start += strlen("**/");
		at_any_depth = true;
	}
	start += strncmp(start, "./", strlen("./")) ? 0 : 1;
	start += strspn(start, "/");

	while (fnmatch(start, relative, FNM_PATHNAME) != 0) {
		relative = at_any_depth ? strchr(relative, '/') : NULL;
		if (!relative)
			return false;
		relative++;
	}
	return true;
}

bool tree_excludes(const struct tree_filter *filter, const struct tree_path *path)
{
	if (place_is_passing_name(strrchr(path->text, '/') + 1))
		return true;
	for (const char *const *pattern = filter->patterns; pattern && *pattern; pattern++)
		if (matches(*pattern, path->text + path->top_length + 1))
			return true;
	return false;
}

bool tree_spares(const struct tree_filter *filter, const struct tree_path *path, int parent, const char *name,
		 const struct stat *status)
{
	return filter->spares && filter->spares(filter->context, path->text, parent, name, status);
}
