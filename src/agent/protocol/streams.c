#include <string.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/fd.h"

#define WINDOW_BYTES CHANNEL_BYTES /* what a sink's queue holds */
#define READ_BYTES (64 * KIB)
#define PIPE_MAX_BYTES MIB /* the most that a pipe can be made to hold without privilege */

void stream_init(struct stream *stream, int fd, bool is_sink)
{
	memset(stream, 0, offsetof(struct stream, queue.bytes));
	stream->fd = fd;
	stream->is_sink = is_sink;
	stream->drops = is_sink && fd < 0;
}

void stream_close(struct stream *stream)
{
	if (stream->fd >= 0 && close(fd_take(&stream->fd)) < 0 && errno != EINTR)
		stream->error = errno;
}

void stream_drain(struct stream *stream)
{
	stream->ending = true;
	stream->leftover = PIPE_MAX_BYTES;
}

static bool can_move(const struct stream *stream, const struct channel *channel)
{
	if (stream->fd < 0 || !channel_has_room(channel))
		return false;
	if (stream->is_sink)
		return queue_length(&stream->queue) || stream->ending;
	return stream->owed + READ_BYTES <= WINDOW_BYTES;
}

/* Whether the stream has something to do for which its descriptor need not be ready. */
static bool is_due(const struct stream *stream)
{
	return stream->ending && !queue_length(&stream->queue);
}

static int read_source(struct stream *stream, uint16_t number, struct channel *channel)
{
	ssize_t count = read(stream->fd, stream->queue.bytes, READ_BYTES);

	if (count < 0 && (errno == EINTR || (errno == EAGAIN && !stream->ending)))
		return 0;
	if (count > 0) {
		int result = channel_send(channel, FRAME_DATA, number, stream->queue.bytes, (size_t)count);

		stream->owed += (size_t)count;
		stream->leftover -= min_u64(stream->leftover, (size_t)count);
		if (result < 0 || !stream->ending || stream->leftover)
			return result;
	}
	stream->error = count < 0 ? errno : 0;
	fd_close(&stream->fd);
	return channel_send(channel, FRAME_END_OF_DATA, number, NULL, 0);
}

static int write_sink(struct stream *stream, uint16_t number, struct channel *channel)
{
	struct byte_queue *queue = &stream->queue;
	ssize_t count = queue_length(queue) ? write(stream->fd, queue->bytes + queue->start, queue_length(queue)) : 0;
	uint32_t credit;

	if (count < 0 && (errno == EINTR || errno == EAGAIN))
		return 0;
	if (count < 0) {
		stream->error = errno;
		queue_consume(queue, queue_length(queue));
		fd_close(&stream->fd);
		return channel_send(channel, FRAME_NO_READER, number, NULL, 0);
	}
	queue_consume(queue, (size_t)count);
	if (is_due(stream))
		stream_close(stream);

	credit = (uint32_t)(stream->owed - queue_length(queue));
	if (credit < READ_BYTES)
		return 0;
	stream->owed -= credit;
	return channel_send(channel, FRAME_CREDIT, number, &credit, sizeof(credit));
}

int streams_serve(struct stream *streams, struct channel *channel, struct pollfd *extra)
{
	struct pollfd fds[STREAM_COUNT + 2] = { [STREAM_COUNT] = { .fd = channel->fd, .events = POLLIN } };
	struct pollfd *socket = &fds[STREAM_COUNT];
	bool due = false;
	int result = 0;

	for (size_t i = 0; i < STREAM_COUNT; i++) {
		bool movable = can_move(&streams[i], channel);

		fds[i].fd = movable ? streams[i].fd : -1;
		fds[i].events = streams[i].is_sink ? POLLOUT : POLLIN;
		due |= movable && is_due(&streams[i]);
	}
	if (due || queue_length(&channel->out))
		socket->events |= POLLOUT;
	if (extra)
		socket[1] = *extra;
	result = channel_wait(channel, fds, STREAM_COUNT + (extra ? 2 : 1));
	if (extra)
		*extra = socket[1];

	for (uint16_t i = 0; i < STREAM_COUNT && !result; i++)
		if (can_move(&streams[i], channel) && (fds[i].revents || is_due(&streams[i])))
			result = (streams[i].is_sink ? write_sink : read_source)(&streams[i], i, channel);
	if (queue_length(&channel->out))
		socket->revents |= POLLOUT;
	else
		socket->revents &= ~POLLOUT;
	return result ?: channel_transfer(channel, socket->revents);
}

static bool sink_accept(struct stream *stream, const struct frame *frame)
{
	if (stream->ending)
		return false;
	if (frame->type == FRAME_END_OF_DATA) {
		stream->ending = true;
		return true;
	}
	if (frame->type != FRAME_DATA || !range_fits(stream->owed, frame->length, WINDOW_BYTES))
		return false;
	stream->owed += stream->drops ? 0 : frame->length;
	if (stream->fd >= 0) {
		memcpy(queue_reserve(&stream->queue, frame->length), frame->payload, frame->length);
		stream->queue.end += frame->length;
	}
	return true;
}

static bool source_accept(struct stream *stream, const struct frame *frame)
{
	uint32_t credit;

	if (frame->type == FRAME_NO_READER) {
		fd_close(&stream->fd);
		return true;
	}
	if (frame->type != FRAME_CREDIT || !frame_copy(frame, &credit, sizeof(credit)) || credit > stream->owed)
		return false;
	stream->owed -= credit;
	return true;
}

int streams_next(struct stream *streams, struct channel *channel, struct frame *frame)
{
	int result;

	while ((result = channel_next(channel, frame)) > 0) {
		if (frame->type < FRAME_DATA || frame->type > FRAME_NO_READER)
			break;
		if (frame->value >= STREAM_COUNT)
			return -EPROTO;
		if (!(streams[frame->value].is_sink ? sink_accept : source_accept)(&streams[frame->value], frame))
			return -EPROTO;
		if (frame->type != FRAME_DATA || !streams[frame->value].drops)
			continue;
		result = channel_send(channel, FRAME_CREDIT, frame->value, &frame->length, sizeof(frame->length));
		if (result < 0)
			break;
	}
	return result;
}
