/* The bytes of a tarball: read, decompressed, counted and checked against their digests in one pass. */
#pragma once

#include <archive.h>

#include "base/file.h"
#include "image/digest.h"

/* As a range's length: read from where the descriptor stands to its end, as a pipe needs. */
#define STREAM_TO_END UINT64_MAX

/* Shared by the streams of one image. */
struct stream_totals {
	uint64_t limit, unpacked;
	_Atomic uint64_t *progress; /* counts bytes before they are decompressed */
	struct sha256_ctx *hash;    /* NULL, or takes every unpacked byte */
};

struct stream_source {
	struct file_range range;
	const char *digest, *unpacked_digest; /* valid, or NULL */

	/* Some builders end a layer right after the last file's data, and container engines accept that. */
	bool may_lack_padding;
};

struct stream;

/* Returns NULL if memory is short. Failures of the stream go to error, which must outlive it. */
struct stream *stream_open(const struct stream_source *source, struct stream_totals *totals, struct vmm_error *error);

/* libarchive's read callback, with the stream as its context. */
la_ssize_t stream_read(struct archive *archive, void *context, const void **data);

/* Takes the result of parsing the stream. Reads the rest, checks the digests and frees the stream. Returns the first
 * cause of a failure: a wrong digest comes before what the parser made of the damage. */
int stream_finish(struct stream *stream, int result, const struct vmm_error *parser_error);
