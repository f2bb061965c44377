/* Making a root image. A child process reads the source, and can reach nothing but that and the new image. */
#pragma once

#include "base/error.h"
#include "image/limits.h"

struct image_build {
	const char *source; /* "-" is standard input */
	const char *tag;    /* NULL, or which of several images */
	const char *name;   /* NULL, or what messages call the source */
	struct image_limits limits;
	bool show_progress; /* on standard error */
	/* Optional. Gets the last word before the image takes its name. */
	int (*confirm)(void *context, struct vmm_error *error);
	void *context;
};

/* The file at output is replaced whole, or left as it was. Call it before there are other threads. */
int image_build(const struct image_build *build, const char *output, struct vmm_error *error);
