/* The values that options take. A message says what was expected; the parser adds the option's name. */
#pragma once

#include "api/lists.h"

/* "512M" or "4G": a whole number of mebibytes. */
int value_size(const char *text, uint64_t least, uint64_t most, uint64_t *bytes, struct vmm_error *error);

/* "90", "1.5s", "10m" or "2h". */
int value_duration(const char *text, uint64_t *ns, struct vmm_error *error);

/* "NAME=VALUE", or "NAME" for the value that it has here. */
int value_variable(const char *text, struct strings *environment, struct vmm_error *error);
int value_variable_file(const char *path, struct strings *environment, struct vmm_error *error);

/* "FROM[:TO]", appended as two strings. */
int value_copy(const char *text, struct strings *copies, struct vmm_error *error);

/* "HOST:GUEST[:OPTION,...]". What it allocates lasts as long as the process. */
int value_mount(const char *text, struct mount_list *mounts, struct vmm_error *error);

/* Cuts the slashes off a path's end, and returns its last part; "." if it has no name of its own. */
const char *path_last_part(char *path);
