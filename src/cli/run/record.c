#include "cli/run/record.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/fd.h"

#define CAUSE_OFFSET KIB
#define CELLS_OFFSET (8 * KIB)
#define CELLS 8192
#define BATCH_CELLS 64 /* that one write adds, and so may be overwriting */

/* A cell is written once for each turn of the ring. Its number tells a reader whether it is the one that was meant. */
struct cell {
	uint32_t number;
	uint8_t stream;
	uint8_t length;
	char bytes[122];
};

static const struct flock whole_file = { .l_type = F_WRLCK };

static uint64_t cell_offset(uint64_t number)
{
	return CELLS_OFFSET + number % CELLS * sizeof(struct cell);
}

/* A batch does not wrap around. */
static uint64_t batch_limit(uint64_t first)
{
	return min_u64(BATCH_CELLS, CELLS - first % CELLS);
}

int record_create(struct record *record, const char *path, struct vmm_error *error)
{
	/* Whoever still reads an earlier VM's record keeps that one. */
	unlink(path);
	record->fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (record->fd < 0 || fcntl(record->fd, F_OFD_SETLK, &whole_file) < 0 ||
	    fd_write_at(record->fd, &record->header, sizeof(record->header), 0) < 0)
		return error_errno(error, "cannot write \"%s\"", path);
	return 0;
}

void record_update(const struct record *record)
{
	(void)!fd_write_at(record->fd, &record->header, sizeof(record->header), 0);
}

void record_append(struct record *record, uint8_t stream, const char *bytes, size_t length)
{
	while (length) {
		uint64_t first = record->header.cell_count, count = 0;
		struct cell cells[BATCH_CELLS];

		for (; length && count < batch_limit(first); count++) {
			struct cell *cell = &cells[count];

			*cell = (struct cell){ (uint32_t)(first + count), stream,
					       (uint8_t)min_u64(length, sizeof(cell->bytes)), "" };
			memcpy(cell->bytes, bytes, cell->length);
			bytes += cell->length;
			length -= cell->length;
		}
		(void)!fd_write_at(record->fd, cells, count * sizeof(*cells), cell_offset(first));
		record->header.cell_count += count;
		record_update(record);
	}
}

void record_set_cause(const struct record *record, const struct record_cause *cause)
{
	(void)!fd_write_at(record->fd, cause, sizeof(*cause), CAUSE_OFFSET);
}

bool record_refresh(struct record *record)
{
	struct flock lock = whole_file;
	bool is_alive = !fcntl(record->fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;

	if (fd_read_at(record->fd, &record->header, sizeof(record->header), 0) < 0)
		record->header = (struct record_header){ .status = -1 };
	return is_alive;
}

void record_get_cause(const struct record *record, struct record_cause *cause)
{
	if (fd_read_at(record->fd, cause, sizeof(*cause), CAUSE_OFFSET) < 0)
		*cause = (struct record_cause){ 0 };
	cause->message[sizeof(cause->message) - 1] = '\0';
	cause->console[sizeof(cause->console) - 1] = '\0';
}

static uint64_t oldest_cell(const struct record *record)
{
	return record->header.cell_count - min_u64(record->header.cell_count, CELLS - BATCH_CELLS);
}

int record_replay(struct record *record, uint64_t *next, struct vmm_error *error)
{
	struct record later = *record;
	bool is_missing = false;

	while (*next < record->header.cell_count) {
		uint64_t first = max_u64(*next, oldest_cell(record));
		uint64_t count = min_u64(batch_limit(first), record->header.cell_count - first);
		struct cell cells[BATCH_CELLS] = { 0 };

		(void)!pread(record->fd, cells, count * sizeof(*cells), (off_t)cell_offset(first));
		record_refresh(&later);
		is_missing |= first != *next;
		for (uint64_t i = 0; i < count; i++) {
			const struct cell *cell = &cells[i];
			int fd = cell->stream == STDERR_FILENO ? STDERR_FILENO : STDOUT_FILENO;

			if (first + i < oldest_cell(&later) || cell->number != (uint32_t)(first + i) || !cell->stream) {
				is_missing = true;
				continue;
			}
			if (is_missing)
				logger_report("some output is left out here: the log keeps only its last megabyte");
			is_missing = false;
			if (fd_write_all(fd, cell->bytes, min_u64(cell->length, sizeof(cell->bytes))) < 0)
				return error_errno(error, "cannot write the output");
		}
		*next = first + count;
	}
	if (is_missing)
		logger_report("some output is left out here: it was overwritten, or there was no room to keep it");
	return 0;
}
