/* Turning a container image's layers into one tree. */
#pragma once

#include "image/blocks.h"
#include "image/bundle.h"
#include "image/digest.h"
#include "image/settings.h"

struct image_progress {
	_Atomic uint64_t done, total; /* bytes of the source; total is 0 if it is not known */
};

struct flattening {
	struct pool *pool;
	struct blocks *blocks;
	struct inode *root;
	struct image_progress *progress;

	/* Results. The caller frees the configuration and the settings, even after a failure. */
	struct bundle_json config;
	struct image_settings settings;
	char id[SHA256_HEX_SIZE];
};

int flatten(struct flattening *work, const struct bundle *bundle, const char *tag, struct vmm_error *error);
