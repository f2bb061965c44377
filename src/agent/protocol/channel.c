#include <string.h>
#include <sys/socket.h>

#include "agent/protocol.h"

#define SMALL_FRAMES_BYTES (4 * KIB)

char *queue_reserve(struct byte_queue *queue, size_t length)
{
	if (!range_fits(queue->end, length, sizeof(queue->bytes))) {
		memmove(queue->bytes, queue->bytes + queue->start, queue_length(queue));
		queue->end -= queue->start;
		queue->start = 0;
	}
	return queue->bytes + queue->end;
}

void queue_consume(struct byte_queue *queue, size_t length)
{
	queue->start += length;
	if (queue->start == queue->end)
		queue->start = queue->end = 0;
}

static size_t queue_room(const struct byte_queue *queue)
{
	return sizeof(queue->bytes) - queue_length(queue);
}

static int socket_error(void)
{
	return errno == EAGAIN || errno == EINTR ? 0 : -ECONNRESET;
}

static int read_some(struct channel *channel)
{
	size_t room = min_u64(queue_room(&channel->in), FRAME_MAX_BYTES);
	ssize_t count = recv(channel->fd, queue_reserve(&channel->in, room), room, MSG_DONTWAIT);

	if (count <= 0)
		return count ? socket_error() : -ECONNRESET;
	channel->in.end += (size_t)count;
	return 0;
}

static void write_some(struct channel *channel)
{
	struct byte_queue *out = &channel->out;
	ssize_t count = send(channel->fd, out->bytes + out->start, queue_length(out), MSG_DONTWAIT | MSG_NOSIGNAL);

	/* What a peer said before it left is still to be read, and the read then reports its end. */
	if (count < 0 && socket_error())
		count = (ssize_t)queue_length(out);
	if (count > 0)
		queue_consume(out, (size_t)count);
}

int channel_transfer(struct channel *channel, short events)
{
	if (events & POLLOUT)
		write_some(channel);
	return events & ~POLLOUT ? read_some(channel) : 0;
}

int channel_wait(struct channel *channel, struct pollfd *fds, size_t count)
{
	if (channel->wait)
		return channel->wait(channel->context, fds, count);
	return poll(fds, count, -1) < 0 && errno != EINTR ? -error_number() : 0;
}

static int await(struct channel *channel, short event)
{
	struct pollfd socket = { .fd = channel->fd, .events = event };
	int result = channel_wait(channel, &socket, 1);

	return result < 0 || !socket.revents ? result : channel_transfer(channel, event);
}

bool channel_has_room(const struct channel *channel)
{
	return queue_room(&channel->out) >= FRAME_MAX_BYTES + SMALL_FRAMES_BYTES;
}

int channel_send(struct channel *channel, enum frame_type type, uint16_t value, const void *payload, size_t length)
{
	struct frame_header header = { .type = (uint16_t)type, .value = value, .length = (uint32_t)length };
	size_t size = sizeof(header) + length;
	char *room;

	if (length > FRAME_MAX_BYTES)
		return -E2BIG;
	while (queue_room(&channel->out) < size) {
		int result = await(channel, POLLOUT);

		if (result < 0)
			return result;
	}
	room = mempcpy(queue_reserve(&channel->out, size), &header, sizeof(header));
	if (length)
		memcpy(room, payload, length);
	channel->out.end += size;
	return 0;
}

int channel_send_string(struct channel *channel, enum frame_type type, uint16_t value, const char *string)
{
	return channel_send(channel, type, value, string, strlen(string) + 1);
}

static int flush(struct channel *channel)
{
	int result = 0;

	while (!result && queue_length(&channel->out))
		result = await(channel, POLLOUT);
	return result;
}

int channel_next(struct channel *channel, struct frame *frame)
{
	const char *start = channel->in.bytes + channel->in.start;
	struct frame_header header;

	if (queue_length(&channel->in) < sizeof(header))
		return 0;
	memcpy(&header, start, sizeof(header));
	if (header.length > FRAME_MAX_BYTES || header.type < FRAME_HELLO || header.type >= FRAME_TYPE_LIMIT)
		return -EPROTO;
	if (queue_length(&channel->in) < sizeof(header) + header.length)
		return 0;
	*frame = (struct frame){ header.type, header.value, header.length, start + sizeof(header) };
	queue_consume(&channel->in, sizeof(header) + header.length);
	return 1;
}

int channel_receive(struct channel *channel, struct frame *frame)
{
	int result = flush(channel);

	while (!result && !(result = channel_next(channel, frame)))
		result = await(channel, POLLIN);
	return result < 0 ? result : 0;
}

int channel_greet(struct channel *channel)
{
	const uint64_t features = FEATURES_KNOWN;
	struct frame frame;
	int result = channel_send(channel, FRAME_HELLO, AGENT_VERSION, &features, sizeof(features));

	if (!result)
		result = channel_receive(channel, &frame);
	if (result)
		return result;
	if (frame.type != FRAME_HELLO)
		return -EPROTO;
	if (!frame_copy(&frame, &channel->features, sizeof(channel->features)))
		channel->features = 0;
	return frame.value == AGENT_VERSION ? 0 : -EPROTONOSUPPORT;
}

void channel_clear(struct channel *channel)
{
	channel->in.start = channel->in.end = 0;
	channel->out.start = channel->out.end = 0;
}

const char *frame_string(const struct frame *frame)
{
	return strnlen(frame->payload, frame->length) + 1 == frame->length ? frame->payload : NULL;
}

bool frame_copy(const struct frame *frame, void *object, size_t size)
{
	if (frame->length != size)
		return false;
	memcpy(object, frame->payload, size);
	return true;
}
