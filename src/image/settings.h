/* How a container image wants to be run, as its configuration says. */
#pragma once

#include <jansson.h>

#include "base/error.h"

struct image_settings {
	const char **entrypoint, **command, **environment; /* each ends with NULL */
	const char *user, *workdir;                        /* NULL if the image does not say */
	json_t *volumes;                                   /* NULL, or an object whose keys are paths */
};

/* A member of a configuration, in any letter case: engines read it with Go's decoder, which allows that. */
json_t *image_config_get(const json_t *object, const char *key);

/* The strings and the volumes stay the configuration's. */
int image_settings_parse(const json_t *config, struct image_settings *settings, struct vmm_error *error);

/* In the form of base/image_label.h. The caller frees the text, even after a failure. */
int image_settings_encode(const struct image_settings *settings, char **text, size_t *size, struct vmm_error *error);

void image_settings_free(struct image_settings *settings);
