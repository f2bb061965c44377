/* From an image's name to a file that a VM can boot from. */
#pragma once

#include <limits.h>

#include "image/digest.h"
#include "image/limits.h"

/* When to ask the registry. Files and container engines are always looked at. */
enum image_pull_when { IMAGE_PULL_MISSING, IMAGE_PULL_ALWAYS, IMAGE_PULL_NEVER };

struct image_pull {
	const char *reference;
	enum image_pull_when when;
	struct image_limits limits;
	bool show_progress; /* on standard error */
	bool only_cached;   /* start no process, and fail with -EPERM where one is needed */
};

struct image_file {
	char path[PATH_MAX];
	char id[SHA256_HEX_SIZE];
};

/* It may start processes, so call it before there are other threads or a seccomp filter. */
int image_pull(const struct image_pull *pull, struct image_file *file, struct vmm_error *error);
