/* Laying one tree over another, as the OCI image specification's "Applying Changesets" says. */
#pragma once

#include "image/tree.h"

/* Moves the layer's entries into root, and carries out its whiteouts. The layer is used up. */
int layer_apply(struct pool *pool, struct inode *root, struct inode *layer, struct vmm_error *error);
