/* One conversion, from an open source to an open and empty file. It is what the confined process runs. */
#pragma once

#include "image/directory.h"
#include "image/flatten.h"

struct conversion {
	struct directory_source source; /* its fd is any kind of source */
	const char *folder;             /* the source's real path if it is a directory, or else NULL */
	const char *tag;                /* NULL, or which of several images */
	int output;
	struct image_limits limits;
	struct image_progress *progress;
};

int image_convert(const struct conversion *conversion, struct vmm_error *error);
