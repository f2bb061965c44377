#pragma once

#include "devices/fs/server.h"

/* Uses Landlock to keep the calling thread from opening, making or removing anything outside the share, and anything
 * but reading in a read-only one. Does nothing on a host that cannot. Returns 0 or a negative errno. */
int fs_confine(const struct fs_server *server);
