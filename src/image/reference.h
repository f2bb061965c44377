/* What a user may write for an image: a name as Docker takes it, or one of skopeo's transports. */
#pragma once

#include <limits.h>

#include "base/error.h"

#define REFERENCE_SIZE (PATH_MAX + 512)

enum reference_kind {
	REFERENCE_REGISTRY,
	REFERENCE_FILE,   /* an archive or a directory, which we read ourselves */
	REFERENCE_ENGINE, /* in the store of Docker or Podman, which skopeo reads */
};

struct reference {
	enum reference_kind kind;
	char name[REFERENCE_SIZE]; /* in full, such as docker.io/library/debian:latest or oci:/srv/layout:v1 */
	char path[PATH_MAX];       /* of a file, absolute */
	char tag[NAME_MAX + 1];    /* in a file; may be empty */
};

int reference_parse(const char *text, struct reference *reference, struct vmm_error *error);

/* Whether the registry is on this machine, where Docker does without TLS. */
bool reference_is_on_loopback(const struct reference *reference);

/* Whether two names mean one image, as debian and docker.io/library/debian:latest do. */
bool reference_same(const char *a, const char *b);
