#include "sandbox/stream_copy.h"

#include <unistd.h>

#include "base/clock.h"

#define PIECE_BYTES (64 * KIB)

static bool must_retry(ssize_t count)
{
	return count < 0 && (errno == EINTR || errno == EAGAIN);
}

/* Returns 1 if the descriptor is ready. */
static int await(struct vmm_job *job, int fd, short event)
{
	struct pollfd wanted = { .fd = fd, .events = event };

	return job_wait(job, &wanted, 1) ?: wanted.revents != 0;
}

int stream_copy_send(struct vmm_job *job, int fd, uint32_t mode)
{
	struct timespec now = clock_timespec(clock_read(CLOCK_REALTIME));
	struct __attribute__((packed)) {
		struct tree_entry entry;
		char name[4];
	} top = { { now.tv_sec, (uint64_t)now.tv_nsec }, "top" };
	int result = channel_send(&job->channel, FRAME_FILE, mode & ACCESSPERMS, &top, sizeof(top));
	char piece[PIECE_BYTES];

	while (result >= 0) {
		ssize_t count;

		result = await(job, fd, POLLIN);
		if (result <= 0)
			continue;
		count = read(fd, piece, sizeof(piece));
		if (must_retry(count))
			continue;
		if (count < 0)
			return error_errno(&job->error, "cannot read the file's contents");
		if (!count)
			return channel_send(&job->channel, FRAME_END, 0, NULL, 0);
		result = channel_send(&job->channel, FRAME_CONTENTS, 0, piece, (size_t)count);
	}
	return result;
}

/* bytes is NULL for zeros. */
static int write_out(struct vmm_job *job, int fd, const char *bytes, uint64_t length, uint64_t *budget)
{
	static const char zeros[PAGE_BYTES];

	if (length > *budget)
		return -EMSGSIZE;
	*budget -= length;
	for (uint64_t done = 0; done < length;) {
		int result = await(job, fd, POLLOUT);
		ssize_t count = 0;

		if (result < 0)
			return result;
		if (result && bytes)
			count = write(fd, bytes + done, length - done);
		else if (result)
			count = write(fd, zeros, min_u64(length - done, sizeof(zeros)));
		if (count < 0 && !must_retry(count))
			return error_errno(&job->error, "cannot write the file's contents");
		done += count > 0 ? (uint64_t)count : 0;
	}
	return 0;
}

static int next_frame(struct vmm_job *job, struct frame *frame)
{
	int result = channel_receive(&job->channel, frame);

	return !result && frame->type == FRAME_FAILURE ? job_take_end(job, frame) : result;
}

int stream_copy_receive(struct vmm_job *job, int fd, const char *path, uint64_t *budget)
{
	struct frame frame;
	uint64_t hole;
	int result = next_frame(job, &frame);

	if (result < 0)
		return result;
	job->outcome.refused = frame.type == FRAME_DIRECTORY;
	if (frame.type == FRAME_DIRECTORY)
		return error_set(&job->error, EISDIR, "\"%s\" is a directory", path);
	if (frame.type != FRAME_FILE)
		return -EPROTO;
	while (!(result = next_frame(job, &frame)) && frame.type != FRAME_END) {
		if (frame.type == FRAME_HOLE && frame_copy(&frame, &hole, sizeof(hole)))
			result = write_out(job, fd, NULL, hole, budget);
		else if (frame.type == FRAME_CONTENTS)
			result = write_out(job, fd, frame.payload, frame.length, budget);
		else
			result = -EPROTO;
		if (result < 0)
			break;
	}
	return result;
}
