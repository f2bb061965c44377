/* A cursor that treats scattered buffers as one stream of bytes. It consumes its iovecs in place, so that at any time
 * (segments, count) describes exactly the bytes that are left and can go straight to readv or writev. */
#pragma once

#include <sys/uio.h>

#include "base/util.h"

struct iov {
	struct iovec *segments; /* none is empty */
	uint32_t count;
	size_t length;
};

/* Each moves past exactly length bytes. If fewer are left it does nothing and returns false. */
MUST_USE bool iov_read(struct iov *iov, void *buffer, size_t length);
MUST_USE bool iov_write(struct iov *iov, const void *buffer, size_t length);
bool iov_skip(struct iov *iov, size_t length);

/* Drops all but the first length bytes. */
void iov_truncate(struct iov *iov, size_t length);

/* A second cursor over the same bytes, which moves on its own. storage has room for iov->count segments. */
struct iov iov_clone(const struct iov *iov, struct iovec *storage);

/* Moves the last byte out of a stream that is not empty, into a cursor of its own. */
struct iov iov_split_last(struct iov *iov, struct iovec *storage);
