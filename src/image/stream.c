/*
 * Three stages, each of which returns a number of bytes, 0 at the end, or a negative errno:
 *
 *   read_packed  ->  read_gunzipped  ->  read_unpacked
 *   the file         zlib                libarchive's filters for zstd, xz and bzip2
 *
 * gzip is left to zlib because libarchive's filter does not check the CRC, which is all that guards a plain tarball.
 */
#include "image/stream.h"

#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "image/blocks.h"

#define BUFFER_BYTES (256 * KIB)
#define TAR_RECORD 512
#define GZIP_ONLY 16

struct stream {
	struct stream_source source;
	struct stream_totals *totals;
	struct vmm_error *error;
	int result; /* the first failure */
	struct digest packed, unpacked;
	uint64_t size; /* unpacked, so far */

	bool started, is_gzip, in_member, ended;
	z_stream gzip;
	struct archive *filters;
	uint8_t input[BUFFER_BYTES], output[BUFFER_BYTES];
};

#define fail(stream, ...) ((stream)->result ?: ((stream)->result = error_set((stream)->error, __VA_ARGS__)))

static ssize_t fill_input(struct stream *stream)
{
	struct file_range *range = &stream->source.range;
	size_t size = 0;

	if (range->length != STREAM_TO_END) {
		size = min_u64(range->length, BUFFER_BYTES);
		range->length -= size;
		range->offset += size;
		return fd_read_at(range->fd, stream->input, size, range->offset - size) ?: (ssize_t)size;
	}
	while (size < BUFFER_BYTES) {
		ssize_t more = read(range->fd, stream->input + size, BUFFER_BYTES - size);

		if (more < 0)
			return -error_number();
		if (!more)
			break;
		size += (size_t)more;
	}
	return (ssize_t)size;
}

static ssize_t read_packed(struct stream *stream)
{
	ssize_t size = fill_input(stream);

	if (size == -ENODATA)
		return fail(stream, ENODATA, "it is cut short");
	if (size < 0)
		return fail(stream, (int)-size, "cannot read it: %s", error_text((int)-size));
	digest_add(&stream->packed, stream->input, (size_t)size);
	*stream->totals->progress += (uint64_t)size;
	stream->gzip.next_in = stream->input;
	stream->gzip.avail_in = (uInt)size;
	return size;
}

/* A gzip file is any number of members, and zeros may follow the last. */
static ssize_t inflate_some(struct stream *stream)
{
	z_stream *gzip = &stream->gzip;

	gzip->next_out = stream->output;
	gzip->avail_out = BUFFER_BYTES;
	while (gzip->avail_out == BUFFER_BYTES) {
		ssize_t size = gzip->avail_in ?: read_packed(stream);
		int status;

		if (size < 0 || (!stream->in_member && (!size || !*gzip->next_in)))
			return size < 0 ? size : 0;
		status = inflate(gzip, Z_NO_FLUSH);
		if (status == Z_BUF_ERROR)
			return fail(stream, ENODATA, "it is cut short");
		if (status != Z_OK && status != Z_STREAM_END)
			return fail(stream, EINVAL, "its gzip data is damaged: %s", gzip->msg ?: zError(status));
		stream->in_member = status == Z_OK;
		if (!stream->in_member)
			inflateReset(gzip);
	}
	return (ssize_t)(BUFFER_BYTES - gzip->avail_out);
}

static la_ssize_t read_gunzipped(UNUSED struct archive *archive, void *context, const void **data)
{
	static const uint8_t magic[] = { 0x1f, 0x8b, Z_DEFLATED };
	struct stream *stream = context;

	if (!stream->is_gzip) {
		ssize_t size = read_packed(stream);

		stream->is_gzip = !stream->started && size > 3 && !memcmp(stream->input, magic, sizeof(magic));
		stream->started = true;
		*data = stream->input;
		if (!stream->is_gzip)
			return size;
	}
	*data = stream->output;
	return inflate_some(stream);
}

/* Takes libarchive's status. */
static int check_filters(struct stream *stream, int status)
{
	stream->ended = status != ARCHIVE_OK;
	if (status == ARCHIVE_OK || status == ARCHIVE_EOF)
		return stream->result;
	return fail(stream, EINVAL, "cannot unpack it: %s", archive_error_string(stream->filters) ?: "it is cut short");
}

static ssize_t read_unpacked(struct stream *stream, const void **data)
{
	la_int64_t offset;
	size_t size = 0;

	if (!stream->ended && !stream->result)
		check_filters(stream, archive_read_data_block(stream->filters, data, &size, &offset));
	if (stream->ended || stream->result)
		return stream->result;
	stream->size += size;
	stream->totals->unpacked += size;
	if (stream->totals->unpacked > stream->totals->limit)
		return stream->result = blocks_refuse_size(stream->totals->limit, stream->error);
	digest_add(&stream->unpacked, *data, size);
	if (stream->totals->hash && size)
		sha256_update(stream->totals->hash, size, *data);
	return (ssize_t)size;
}

la_ssize_t stream_read(UNUSED struct archive *archive, void *context, const void **data)
{
	struct stream *stream = context;
	ssize_t size = read_unpacked(stream, data);

	if (size || !stream->source.may_lack_padding)
		return size < 0 ? ARCHIVE_FATAL : size;
	size = (ssize_t)(align_up(stream->size, TAR_RECORD) - stream->size);
	stream->size += (size_t)size;
	*data = memset(stream->output, 0, (size_t)size);
	return size;
}

static void stream_free(struct stream *stream)
{
	archive_read_free(stream->filters);
	inflateEnd(&stream->gzip);
	free(stream);
}

static int start_filters(struct stream *stream)
{
	struct archive_entry *whole;

	archive_read_support_filter_zstd(stream->filters);
	archive_read_support_filter_xz(stream->filters);
	archive_read_support_filter_lzma(stream->filters);
	archive_read_support_filter_lzip(stream->filters);
	archive_read_support_filter_bzip2(stream->filters);
	archive_read_support_format_empty(stream->filters);
	archive_read_support_format_raw(stream->filters);
	if (archive_read_open(stream->filters, stream, NULL, read_gunzipped, NULL) != ARCHIVE_OK)
		return ARCHIVE_FATAL;
	return archive_read_next_header(stream->filters, &whole);
}

struct stream *stream_open(const struct stream_source *source, struct stream_totals *totals, struct vmm_error *error)
{
	struct stream *stream = calloc(1, sizeof(*stream));
	bool same = source->digest && source->unpacked_digest && !strcmp(source->digest, source->unpacked_digest);

	if (!stream)
		return NULL;
	stream->source = *source;
	stream->totals = totals;
	stream->error = error;
	digest_start(&stream->packed, source->digest);
	digest_start(&stream->unpacked, source->unpacked_digest);
	stream->filters = archive_read_new();
	if (!stream->filters || inflateInit2(&stream->gzip, MAX_WBITS + GZIP_ONLY) != Z_OK) {
		stream_free(stream);
		return NULL;
	}
	check_filters(stream, start_filters(stream));

	/* A layer that is not compressed need not be hashed twice. */
	if (same && !stream->is_gzip && archive_filter_count(stream->filters) == 1)
		digest_start(&stream->unpacked, NULL);
	return stream;
}

int stream_finish(struct stream *stream, int result, const struct vmm_error *parser_error)
{
	const void *data;
	ssize_t size = 0;

	if (result < 0 && !stream->result) {
		stream->result = result;
		*stream->error = *parser_error;
	}
	while (read_unpacked(stream, &data) > 0)
		continue;

	/* Only a failure that the data's form caused may be due to damage. */
	if (stream->packed.expected && (!stream->result || stream->result == -EINVAL)) {
		while ((size = read_packed(stream)) > 0)
			continue;
		if (!size)
			stream->result = digest_check(&stream->packed, stream->error) ?: stream->result;
	}
	result = stream->result ?: digest_check(&stream->unpacked, stream->error);
	stream_free(stream);
	return result;
}
