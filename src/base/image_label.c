#include "base/image_label.h"

#include <string.h>

#include "base/fd.h"

int image_label_read(int fd, struct image_label *label, struct vmm_error *error)
{
	if (fd_read_at(fd, label, sizeof(*label), 0) < 0 ||
	    memcmp(label->magic, IMAGE_LABEL_MAGIC, sizeof(label->magic)) != 0)
		return error_set(error, EINVAL,
				 "it is no container image; for a root file system, use vmm image build and --root");
	if (label->settings_size > IMAGE_MOST_SETTINGS || label->id[IMAGE_ID_LENGTH] ||
	    strspn(label->id, "0123456789abcdef") != IMAGE_ID_LENGTH)
		return error_set(error, EINVAL, "its label is damaged");
	return 0;
}

int image_label_read_settings(int fd, char **settings, struct vmm_error *error)
{
	struct image_label label;
	int result = image_label_read(fd, &label, error);

	if (result < 0)
		return result;
	/* Whatever the file holds, its last string ends, and an empty one follows. */
	*settings = calloc(label.settings_size + 2, 1);
	if (!*settings)
		return error_no_memory(error);
	if (fd_read_at(fd, *settings, label.settings_size, label.settings_offset) < 0)
		return error_set(error, EINVAL, "its settings are cut off");
	return 0;
}

const char *image_label_next(const char **cursor, enum image_key key)
{
	while (**cursor) {
		const char *setting = *cursor;

		*cursor += strlen(setting) + 1;
		if (*setting == (char)key)
			return setting + 1;
	}
	return NULL;
}
