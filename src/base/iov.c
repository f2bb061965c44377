#include "base/iov.h"

#include <string.h>

/* Takes up to limit bytes off the front, from one segment. */
static struct iovec take(struct iov *iov, size_t limit)
{
	struct iovec *first = iov->segments;
	struct iovec piece = { first->iov_base, min_u64(first->iov_len, limit) };

	first->iov_base = (char *)first->iov_base + piece.iov_len;
	first->iov_len -= piece.iov_len;
	iov->length -= piece.iov_len;
	if (!first->iov_len) {
		iov->segments++;
		iov->count--;
	}
	return piece;
}

bool iov_read(struct iov *iov, void *buffer, size_t length)
{
	if (length > iov->length)
		return false;
	for (size_t done = 0; done < length;) {
		struct iovec piece = take(iov, length - done);

		memcpy((char *)buffer + done, piece.iov_base, piece.iov_len);
		done += piece.iov_len;
	}
	return true;
}

bool iov_write(struct iov *iov, const void *buffer, size_t length)
{
	if (length > iov->length)
		return false;
	for (size_t done = 0; done < length;) {
		struct iovec piece = take(iov, length - done);

		memcpy(piece.iov_base, (const char *)buffer + done, piece.iov_len);
		done += piece.iov_len;
	}
	return true;
}

bool iov_skip(struct iov *iov, size_t length)
{
	if (length > iov->length)
		return false;
	while (length)
		length -= take(iov, length).iov_len;
	return true;
}

void iov_truncate(struct iov *iov, size_t length)
{
	while (iov->length > length) {
		struct iovec *last = &iov->segments[iov->count - 1];
		size_t cut = min_u64(last->iov_len, iov->length - length);

		last->iov_len -= cut;
		iov->length -= cut;
		if (!last->iov_len)
			iov->count--;
	}
}

struct iov iov_clone(const struct iov *iov, struct iovec *storage)
{
	memcpy(storage, iov->segments, iov->count * sizeof(*storage));
	return (struct iov){ storage, iov->count, iov->length };
}

struct iov iov_split_last(struct iov *iov, struct iovec *storage)
{
	const struct iovec *last = &iov->segments[iov->count - 1];

	*storage = (struct iovec){ (char *)last->iov_base + last->iov_len - 1, 1 };
	iov_truncate(iov, iov->length - 1);
	return (struct iov){ storage, 1, 1 };
}
