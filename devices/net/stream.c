/* Frames on a stream socket, each after its length as 32 big-endian bits: what passt and QEMU speak. There are no
 * offloads. Both directions are buffered, so that a batch of frames costs one system call. */
#include <arpa/inet.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "devices/net/backend.h"

#define PREFIX_BYTES sizeof(uint32_t)
#define MAX_RECORD (PREFIX_BYTES + NET_MAX_FRAME)

/* A Unix socket delivers this much in one piece. A larger frame goes alone, so a reader never finds a length cut in
 * two, which older releases of passt do not survive. */
#define BATCH_BYTES (32 * KIB)
#define REPLIES_BYTES (64 * KIB)

struct stream {
	struct net_backend backend;
	bool (*filter)(void *context, const uint8_t *frame, size_t length);
	bool (*inspect)(void *context, struct vmm_frame *frame);
	void *filter_context;
	size_t in_start, in_end;
	size_t out_start, out_end;
	size_t replies_start, replies_end;
	uint8_t in[2 * MAX_RECORD];
	uint8_t out[MAX_RECORD];
	uint8_t replies[REPLIES_BYTES]; /* records from inspect that wait for the guest */
};

static int stream_fill(struct stream *stream)
{
	ssize_t got;

	stream->in_end -= stream->in_start;
	memmove(stream->in, stream->in + stream->in_start, stream->in_end);
	stream->in_start = 0;
	got = read(stream->backend.fd, stream->in + stream->in_end, sizeof(stream->in) - stream->in_end);
	if (got <= 0)
		return got < 0 && errno == EAGAIN ? -EAGAIN : -EPIPE;
	stream->in_end += (size_t)got;
	return 0;
}

/* Reads until the buffer starts with a whole record, and returns the length of its frame. */
static ssize_t stream_next(struct stream *stream)
{
	for (;;) {
		size_t buffered = stream->in_end - stream->in_start;
		uint32_t prefix;
		int result;

		if (buffered >= PREFIX_BYTES) {
			memcpy(&prefix, stream->in + stream->in_start, PREFIX_BYTES);
			if (ntohl(prefix) > NET_MAX_FRAME)
				return -EPIPE; /* the stream is out of step, and nothing can bring it back */
			if (ntohl(prefix) <= buffered - PREFIX_BYTES)
				return ntohl(prefix);
		}
		result = stream_fill(stream);
		if (result < 0)
			return result;
	}
}

static ssize_t fill_room(const struct iov *room, const uint8_t *frame, size_t length)
{
	static const struct virtio_net_hdr_v1 plain;
	struct iovec storage[NET_MAX_SEGMENTS];
	struct iov cursor = iov_clone(room, storage);

	if (!iov_write(&cursor, &plain, sizeof(plain)) || !iov_write(&cursor, frame, length))
		return -EMSGSIZE;
	return (ssize_t)(sizeof(plain) + length);
}

static ssize_t receive_reply(struct stream *stream, const struct iov *room)
{
	const uint8_t *record = stream->replies + stream->replies_start;
	uint32_t length;

	memcpy(&length, record, PREFIX_BYTES);
	stream->replies_start += PREFIX_BYTES + length;
	if (stream->replies_start == stream->replies_end)
		stream->replies_start = stream->replies_end = 0;
	return fill_room(room, record + PREFIX_BYTES, length);
}

static ssize_t stream_receive(struct net_backend *backend, const struct iov *room)
{
	struct stream *stream = CONTAINER_OF(backend, struct stream, backend);
	struct vmm_frame frame;
	ssize_t length;

	if (stream->replies_end)
		return receive_reply(stream, room);
	length = stream_next(stream);
	if (length < 0)
		return length;
	frame = (struct vmm_frame){ .bytes = stream->in + stream->in_start + PREFIX_BYTES, .length = (size_t)length };
	stream->in_start += PREFIX_BYTES + (size_t)length;
	if (stream->inspect && !stream->inspect(stream->filter_context, &frame))
		return -EPERM;
	return fill_room(room, frame.bytes, (size_t)length);
}

/* A reply is lost if the guest has left too many of them waiting. */
static bool passes_inspection(struct stream *stream, struct vmm_frame frame)
{
	uint8_t reply[VMM_MAX_REPLY];
	uint32_t length;

	frame.from_guest = true;
	frame.reply = reply;
	if (stream->inspect(stream->filter_context, &frame))
		return true;
	length = (uint32_t)min_u64(frame.reply_length, sizeof(reply));
	if (length && range_fits(stream->replies_end, PREFIX_BYTES + length, sizeof(stream->replies))) {
		memcpy(mempcpy(stream->replies + stream->replies_end, &length, PREFIX_BYTES), reply, length);
		stream->replies_end += PREFIX_BYTES + length;
	}
	return false;
}

static int stream_flush(struct net_backend *backend)
{
	struct stream *stream = CONTAINER_OF(backend, struct stream, backend);

	while (stream->out_start < stream->out_end) {
		ssize_t sent = write(backend->fd, stream->out + stream->out_start, stream->out_end - stream->out_start);

		if (sent < 0)
			return errno == EAGAIN ? -EAGAIN : -EPIPE;
		stream->out_start += (size_t)sent;
	}
	stream->out_start = 0;
	stream->out_end = 0;
	return 0;
}

static int stream_send(struct net_backend *backend, struct iov *packet)
{
	struct stream *stream = CONTAINER_OF(backend, struct stream, backend);
	size_t length = packet->length - NET_HEADER_BYTES;
	uint32_t prefix = htonl((uint32_t)length);
	uint8_t *record;

	if (stream->out_end + PREFIX_BYTES + length > BATCH_BYTES) {
		int result = stream_flush(backend);

		if (result < 0)
			return result;
	}
	record = stream->out + stream->out_end;
	if (length > NET_MAX_FRAME || !iov_skip(packet, NET_HEADER_BYTES) ||
	    !iov_read(packet, record + PREFIX_BYTES, length))
		return -EMSGSIZE;
	if (stream->filter && !stream->filter(stream->filter_context, record + PREFIX_BYTES, length))
		return -EPERM;
	if (stream->inspect &&
	    !passes_inspection(stream, (struct vmm_frame){ .bytes = record + PREFIX_BYTES, .length = length }))
		return -EPERM;
	memcpy(record, &prefix, PREFIX_BYTES);
	stream->out_end += PREFIX_BYTES + length;
	return 0;
}

static const struct net_backend_ops stream_ops = {
	.receive = stream_receive,
	.send = stream_send,
	.flush = stream_flush,
};

struct net_backend *net_stream_create(const struct vmm_net *config)
{
	struct stream *stream = calloc(1, sizeof(*stream));

	if (!stream)
		return NULL;
	stream->backend = (struct net_backend){ .ops = &stream_ops, .fd = config->fd };
	stream->filter = config->filter;
	stream->inspect = config->inspect;
	stream->filter_context = config->filter_context;
	return &stream->backend;
}

int net_stream_adopt(int fd, struct vmm_error *error)
{
	int type = 0;
	socklen_t size = sizeof(type);

	if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) < 0 || type != SOCK_STREAM)
		return error_set(error, EINVAL, "descriptor %d is not a stream socket", fd);
	return net_backend_adopt(fd, error);
}
