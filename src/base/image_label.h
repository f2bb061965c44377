/*
 * What marks a root image as a container's: a label in its first bytes, which erofs leaves free, and settings behind
 * its file system. The image builder writes both, and a sandbox reads them.
 *
 * The settings are strings, one after another, each with its NUL. The first byte of each is its key. A reader passes
 * over the keys that it does not know.
 */
#pragma once

#include "base/error.h"

#define IMAGE_LABEL_MAGIC "vmm-oci"
#define IMAGE_ID_LENGTH 64
#define IMAGE_MOST_SETTINGS (4 * MIB)

struct image_label {
	char magic[8];
	uint64_t settings_offset, settings_size;
	char id[IMAGE_ID_LENGTH + 1]; /* the hash of the image's configuration, as Docker's image ID is */
};

enum image_key {
	IMAGE_KEY_USER = 'U',
	IMAGE_KEY_WORKDIR = 'W',    /* absolute, and always there */
	IMAGE_KEY_ENTRYPOINT = 'E', /* one for each word */
	IMAGE_KEY_COMMAND = 'C',    /* the same */
};

/* Refuses an image that was made from a plain root file system. */
int image_label_read(int fd, struct image_label *label, struct vmm_error *error);

/* Reads the settings, with an empty string after the last. The caller frees them, even after a failure. */
int image_label_read_settings(int fd, char **settings, struct vmm_error *error);

/* Returns the next value with that key and moves *cursor past it, or returns NULL. */
const char *image_label_next(const char **cursor, enum image_key key);
