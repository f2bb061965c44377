#include "image/blocks.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "image/erofs_format.h"

#define MOVE_BYTES (256 * KIB)

struct blocks blocks_start(int fd, uint64_t limit)
{
	return (struct blocks){ .fd = fd, .end = EROFS_BLOCK, .room = limit, .limit = limit };
}

int blocks_refuse_size(uint64_t limit, struct vmm_error *error)
{
	return error_set(error, EFBIG, "it unpacks to more than %" PRIu64 " MiB; --max-size raises the limit",
			 limit / MIB);
}

int blocks_take(struct blocks *blocks, struct inode *file, struct vmm_error *error)
{
	uint64_t size = align_up(file->size, EROFS_BLOCK);

	if (file->size > blocks->room || size > blocks->room)
		return blocks_refuse_size(blocks->limit, error);
	file->offset = blocks->end;
	blocks->end += size;
	blocks->room -= size;
	return 0;
}

static int explain(int result, struct vmm_error *error)
{
	return result < 0 ? error_set(error, -result, "cannot write the image: %s", error_text(-result)) : 0;
}

int blocks_write(const struct blocks *blocks, const void *data, size_t size, uint64_t offset, struct vmm_error *error)
{
	return explain(fd_write_at(blocks->fd, data, size, offset), error);
}

int blocks_truncate(const struct blocks *blocks, struct vmm_error *error)
{
	return explain(ftruncate(blocks->fd, (off_t)blocks->end) < 0 ? -error_number() : 0, error);
}

/* Adjacent files that all move down by the same distance. */
struct run {
	uint64_t from, to, size;
};

/* A sparse file stays sparse, where the file system has holes. */
static int write_piece(int fd, const uint8_t *data, size_t size, uint64_t offset)
{
	bool zeros = !data[0] && !memcmp(data, data + 1, size - 1);

	if (zeros && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size))
		return 0;
	return fd_write_at(fd, data, size, offset);
}

static int move(int fd, struct run run, uint8_t *buffer)
{
	int result = 0;

	for (uint64_t done = 0; done < run.size && run.from != run.to && !result; done += MOVE_BYTES) {
		size_t size = min_u64(run.size - done, MOVE_BYTES);

		result = fd_read_at(fd, buffer, size, run.from + done) ?: write_piece(fd, buffer, size, run.to + done);
	}
	return result;
}

int blocks_compact(struct blocks *blocks, const struct pool *pool, struct vmm_error *error)
{
	AUTO_FREE uint8_t *buffer = malloc(MOVE_BYTES);
	struct run run = { .from = EROFS_BLOCK, .to = EROFS_BLOCK };
	int result = buffer ? blocks_truncate(blocks, error) : error_no_memory(error);

	for (struct inode *inode = pool->oldest; inode && !result; inode = inode->younger) {
		if (!inode->links || !S_ISREG(inode->metadata.mode) || !inode->size)
			continue;
		if (inode->offset != run.from + run.size) {
			result = explain(move(blocks->fd, run, buffer), error);
			run = (struct run){ .from = inode->offset, .to = run.to + run.size };
		}
		inode->offset = run.to + run.size;
		run.size += align_up(inode->size, EROFS_BLOCK);
	}
	if (result < 0)
		return result;
	blocks->end = run.to + run.size;
	return explain(move(blocks->fd, run, buffer), error) ?: blocks_truncate(blocks, error);
}
