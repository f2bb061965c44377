/* How a container image wants to be run. An image file keeps them, outside its file system. */
#pragma once

#include <jansson.h>

#include "image/digest.h"

/* In the image's first bytes, which erofs leaves free. */
struct image_label {
	char magic[8];
	uint64_t config_offset, config_size; /* the image's configuration, as its author wrote it */
	char id[SHA256_HEX_SIZE];            /* the hash of that, as Docker's image ID is */
};

#define IMAGE_LABEL_MAGIC "vmm-oci"

struct image_settings {
	const char **entrypoint, **command, **environment; /* each ends with NULL */
	const char *user, *workdir;                        /* NULL if the image does not say */
	json_t *owner;
};

int image_settings_parse(json_t *config, struct image_settings *settings, struct vmm_error *error);

/* Both refuse an image that was made from a plain root file system. */
int image_label_read(int fd, struct image_label *label, struct vmm_error *error);
int image_settings_read(const char *path, struct image_settings *settings, struct vmm_error *error);

void image_settings_free(struct image_settings *settings);
#define AUTO_IMAGE_SETTINGS __attribute__((cleanup(image_settings_free)))
