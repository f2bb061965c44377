/* Finding the image for this machine in a bundle, which is laid out in one of three ways:
 *
 *   docker save     manifest.json is a list of images, which name their files
 *   OCI layout      index.json leads, through any further indexes, to a manifest; files are in blobs/
 *   skopeo's dir:   manifest.json is a manifest; files are named by their digests
 */
#pragma once

#include "image/bundle.h"
#include "image/digest.h"

struct blob {
	char name[NAME_MAX + 1];       /* in the bundle */
	char digest[DIGEST_TEXT_SIZE]; /* empty if the bundle does not say */
};

struct manifest {
	struct blob config;
	struct blob *layers; /* from the bottom up */
	size_t layer_count;
};

/* tag chooses among several images, and may be NULL. The caller frees manifest->layers, even after a failure. */
int manifest_find(const struct bundle *bundle, const char *tag, struct manifest *manifest, struct vmm_error *error);

/* Takes an image's configuration, and refuses one for another machine. */
int manifest_check_platform(const json_t *config, struct vmm_error *error);

static inline const char *blob_digest(const struct blob *blob)
{
	return *blob->digest ? blob->digest : NULL;
}
