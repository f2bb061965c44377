/* Fetching is left to skopeo, which brings TLS, logins, mirrors and signatures. */
#pragma once

#include "image/digest.h"
#include "image/reference.h"

/* Asks for the image's ID, without fetching its layers. */
int skopeo_identify(const struct reference *reference, char id[SHA256_HEX_SIZE], struct vmm_error *error);

/* Copies the image into a new directory, unchanged. Progress goes to standard error. */
int skopeo_copy(const struct reference *reference, const char *directory, bool show_progress, struct vmm_error *error);
