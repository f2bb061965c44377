#include "vm/snapshot_pair.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* How often a load starts over because the snapshot was replaced under it. */
#define MAX_ATTEMPTS 100

static const struct state_field memory_fields[] = {
	{ .name = "path", .type = STATE_TYPE_STRING, .size = sizeof(const char *) },
	{ 0 },
};
static const struct state_table memory_table = { memory_fields, NULL };

void snapshot_pair_save(const struct snapshot_pair *pair, struct state_writer *writer)
{
	state_save(writer, "memory", &memory_table, &(const char *){ pair->memory.target });
}

/* ---- What a dead writer left. The questions return 1, 0 or a negative errno. ---- */

static int has_id(int memory_fd, struct snapshot_id id)
{
	struct snapshot_mark mark;
	int result = snapshot_mark_read(memory_fd, &mark, NULL);

	return result < 0 ? result : !snapshot_mark_check(&mark, id, NULL);
}

static int path_has_id(const char *memory_path, struct snapshot_id id)
{
	AUTO_CLOSE int fd = fd_open_file(memory_path, O_RDONLY, NULL);

	if (fd == -ENOENT || fd == -ENOTDIR || fd == -EACCES || fd == -EINVAL)
		return 0;
	return fd < 0 ? fd : has_id(fd, id);
}

/* The writer may have seen other paths than we do, as in a jail, so the file of that name beside the state comes first.
 */
static int own_memory_is_there(const struct snapshot_file *file, const char *state_path)
{
	int folder_length = (int)(basename(state_path) - state_path);
	char beside[2 * PATH_MAX];
	const char *path;
	int result;

	if (state_load(file->records, "memory", &memory_table, (void *)&path, NULL) < 0 || !path)
		return 0;
	snprintf(beside, sizeof(beside), "%.*s%s", folder_length, state_path, basename(path));
	result = path_has_id(beside, file->summary.id);
	return result ? result : path_has_id(path, file->summary.id);
}

/* Whether the memory that goes with a state's draft has taken its place. memory_path may be NULL. */
static int draft_stands(const struct file_draft *state, int left_fd, const char *memory_path, struct snapshot_id *id)
{
	struct snapshot_file file = { .fd = left_fd };
	int result = snapshot_file_read(&file, NULL);

	if (!result) {
		*id = file.summary.id;
		result = memory_path ? path_has_id(memory_path, *id) : 0;
		if (!result)
			result = own_memory_is_there(&file, state->target);
	}
	free(file.buffer);
	return result == -EBADMSG ? 0 : result;
}

static int judge_for_writer(const struct file_draft *state, int left_fd)
{
	const struct file_draft *memory = state->context;
	struct snapshot_id id;
	int result = draft_stands(state, left_fd, memory->target, &id);

	if (result < 0)
		return result;
	return result ? FILE_COMMIT : FILE_DISCARD;
}

/* A load may have been given the wrong memory, so it removes a draft only if it sees that the writer got no further. */
static int judge_for_reader(const struct file_draft *state, int left_fd)
{
	const struct file_draft *memory = state->context;
	struct snapshot_id id = { 0 };
	struct stat status;
	int result = draft_stands(state, left_fd, memory ? memory->target : NULL, &id);

	if (result)
		return result < 0 ? result : FILE_COMMIT;
	if (snapshot_id_is_none(id) || (memory && !stat(memory->temporary, &status)))
		return FILE_DISCARD;
	return FILE_LEAVE;
}

/* ---- Writing ---- */

/* Every writer takes the memory's name before the state's. */
int snapshot_pair_create(struct snapshot_pair *pair, struct vmm_error *error)
{
	int result;

	if (file_drafts_collide(&pair->state, &pair->memory))
		return error_field(error, "mem_file_path", EINVAL, "the state and the memory need different files");
	pair->state.judge = judge_for_writer;
	pair->state.context = &pair->memory;
	result = file_draft_create(&pair->memory, error);
	if (result < 0)
		return error_blame(error, result, "mem_file_path");
	return error_blame(error, file_draft_create(&pair->state, error), "snapshot_path");
}

int snapshot_pair_commit(struct snapshot_pair *pair, struct vmm_error *error)
{
	int result = file_draft_name(&pair->memory, error);

	if (!result)
		result = file_draft_name(&pair->state, error);
	if (!result)
		result = file_draft_sync_folder(&pair->state, error);
	if (!result)
		result = file_draft_commit(&pair->memory, error);
	if (!pair->memory.committed)
		return result;
	pair->state.kept = true;
	if (!result)
		result = file_draft_commit(&pair->state, error);
	return error_prefix(error, result, "the new snapshot has replaced the old one, but may not be on the disk");
}

void snapshot_pair_close(struct snapshot_pair *pair)
{
	file_draft_close(&pair->state);
	file_draft_close(&pair->memory);
}

/* ---- Reading ---- */

/* The load needs none of this to succeed, and may well lack the right. memory is NULL if its file is not known. */
static void tidy(struct file_draft *state, const struct file_draft *memory)
{
	state->judge = judge_for_reader;
	state->context = memory;
	if (!file_draft_settle(state) && memory)
		file_draft_settle(memory);
}

static bool open_standing_draft(struct snapshot_file *file, const struct file_draft *state, int memory_fd)
{
	int stands = 0;

	if (!snapshot_file_open(file, state->temporary, NULL))
		stands = memory_fd < 0 ? own_memory_is_there(file, state->target) : has_id(memory_fd, file->summary.id);
	if (stands <= 0)
		snapshot_file_close(file);
	return stands > 0;
}

int snapshot_pair_open(struct snapshot_file *file, const char *state_path, const char *memory_path, int *memory_fd,
		       struct vmm_error *error)
{
	struct file_draft state, memory;
	bool located = state_path && !file_draft_locate(&state, state_path);

	memory.judge = NULL;
	if (located)
		tidy(&state, memory_path && !file_draft_locate(&memory, memory_path) ? &memory : NULL);

	/* In this order, the two can only fail to match if the memory is replaced meanwhile. */
	for (uint32_t attempt = 1;; attempt++) {
		int result = memory_path ? fd_open_file(memory_path, O_RDONLY, NULL) : -1;

		*memory_fd = result < 0 ? -1 : result;
		if (located && open_standing_draft(file, &state, *memory_fd))
			return 0;
		result = snapshot_file_open(file, state_path, error);
		if (result < 0 || *memory_fd < 0 || attempt == MAX_ATTEMPTS || file_is_at(*memory_fd, memory_path))
			return result;
		snapshot_file_close(file);
		fd_close(memory_fd);
	}
}
