#include "cli/run/mounts.h"

#include <string.h>

#include "cli/run/values.h"

#define SIZE_KEY "size="

static int take_options(char *options, struct vmm_mount *mount, struct vmm_error *error)
{
	uint64_t bytes = 0;
	int result = 0;

	for (const char *word; !result && (word = strsep(&options, ","));) {
		if (!strcmp(word, "ro"))
			mount->read_only = true;
		else if (!strcmp(word, "nodirsync"))
			mount->no_dirsync = true;
		else if (!strncmp(word, SIZE_KEY, strlen(SIZE_KEY)))
			result = value_size(word + strlen(SIZE_KEY), 16 * MIB, 4096 * GIB, &bytes, error);
		else if (strcmp(word, "rw") != 0)
			result = error_set(
				error, EINVAL,
				"\"%s\" is neither an absolute path nor an option: ro, rw, size=SIZE or nodirsync",
				word);
	}
	mount->size_mib = bytes / MIB;
	return result;
}

/* It is read from its end, so the host's path may hold colons. */
static int split(char *copy, const char *text, struct vmm_mount *mount, struct vmm_error *error)
{
	char *colon = strrchr(copy, ':');
	int result = 0;

	if (colon && colon[1] != '/') {
		*colon = '\0';
		result = take_options(colon + 1, mount, error);
		colon = strrchr(copy, ':');
	}
	if (result < 0)
		return result;
	if (!colon || colon == copy)
		return error_set(error, EINVAL, "\"%s\" is not HOST:GUEST or HOST:GUEST:ro", text);
	*colon = '\0';
	mount->guest_path = colon + 1;
	return 0;
}

int mount_list_add(struct mount_list *mounts, const char *text, struct vmm_error *error)
{
	struct vmm_mount *mount = &mounts->items[mounts->count];
	char *copy;
	int result;

	if (mounts->count == ARRAY_SIZE(mounts->items))
		return error_set(error, EINVAL, "a sandbox has at most %d shares and volumes together",
				 VMM_SANDBOX_MAX_MOUNTS);
	copy = strdup(text);
	*mount = (struct vmm_mount){ .size = sizeof(*mount), .host_path = copy };
	result = copy ? split(copy, text, mount, error) : error_no_memory(error);
	if (result < 0)
		return result;
	mounts->has_writable |= !mount->read_only;
	mounts->list[mounts->count++] = mount;
	return 0;
}
