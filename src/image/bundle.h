/* The files that make up a container image, in a directory or a tarball. */
#pragma once

#include <jansson.h>

#include "base/file.h"
#include "image/tree.h"

struct bundle {
	int fd;             /* the directory, or the file that holds the tarball's data */
	const char *folder; /* the directory's real path, or NULL */
	struct inode *root; /* the tarball's tree, or NULL */
};

/* Whether these are an image's files rather than a root file system. */
bool bundle_is_image(const struct bundle *bundle);
bool bundle_has(const struct bundle *bundle, const char *name);

/* Links are followed inside the bundle only. The caller closes range->fd. */
int bundle_open(const struct bundle *bundle, const char *name, struct file_range *range, struct vmm_error *error);

struct bundle_json {
	char *text;
	size_t size;
	json_t *json;
};

/* Reads a JSON file. digest is valid or NULL. */
int bundle_load(const struct bundle *bundle, const char *name, const char *digest, struct bundle_json *document,
		struct vmm_error *error);
void bundle_json_free(struct bundle_json *document);
#define AUTO_BUNDLE_JSON __attribute__((cleanup(bundle_json_free)))
