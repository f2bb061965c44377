/* The lists in the bodies of the sandbox's routes. Each function takes the value of a key, or NULL if it is absent. */
#pragma once

#include "api/lists.h"
#include "api/schema.h"

int decode_strings(const char *key, json_t *list, struct strings *strings, struct vmm_error *error);

/* "env" is an object, or a list of "NAME=VALUE". */
int decode_environment(json_t *env, struct strings *strings, struct vmm_error *error);

/* The paths belong to the document. */
int decode_mounts(const char *key, json_t *list, struct mount_list *mounts, struct vmm_error *error);
