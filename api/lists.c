#include "api/lists.h"

#include <stdarg.h>
#include <stdio.h>

int strings_add(struct strings *list, struct vmm_error *error, const char *format, ...)
{
	char **items = reallocarray((void *)list->items, list->count + 2, sizeof(char *));
	va_list arguments;
	int length;

	if (!items)
		return error_no_memory(error);
	list->items = items;
	va_start(arguments, format);
	length = vasprintf(&items[list->count], format, arguments);
	va_end(arguments);
	if (length < 0)
		return error_no_memory(error);
	items[++list->count] = NULL;
	return 0;
}

void strings_free(struct strings *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->items[i]);
	free((void *)list->items);
}

int mount_list_add(struct mount_list *mounts, const struct vmm_mount *mount, struct vmm_error *error)
{
	if (mounts->count == ARRAY_SIZE(mounts->items))
		return error_set(error, EINVAL, "a sandbox has at most %d shares and volumes together",
				 VMM_SANDBOX_MAX_MOUNTS);
	mounts->items[mounts->count] = *mount;
	mounts->list[mounts->count] = &mounts->items[mounts->count];
	mounts->count++;
	mounts->has_writable |= !mount->read_only;
	return 0;
}
