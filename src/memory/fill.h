/* Reading a kernel or an initrd into fresh memory, which is most of a start's time. */
#pragma once

#include "base/util.h"

/* As fd_read_at. A second thread takes a share of a large read, and has ended when this returns. */
MUST_USE int fill_from_file(uint8_t *to, uint64_t length, int fd, uint64_t offset);
