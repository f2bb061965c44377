#include "image/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/cache_dir.h"
#include "base/file.h"

#define HASH_LENGTH (SHA256_HEX_SIZE - 1)
#define SHORTEST_ID 4

int cache_locate(struct cache *cache, struct vmm_error *error)
{
	return cache_path_of_user("images", cache->folder, sizeof(cache->folder), error);
}

void cache_image_path(const struct cache *cache, const char *id, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/%.64s.img", cache->folder, id);
}

static void path_of_name(const struct cache *cache, const char *name, const char *suffix, char *path, size_t size)
{
	char key[SHA256_HEX_SIZE];

	sha256_hex(name, strlen(name), key);
	snprintf(path, size, "%s/%s.%.4s", cache->folder, key, suffix);
}

/* The file holds the ID, the stamp and the name, with a space between each two. */
static bool read_name(const char *path, struct cache_name *record)
{
	FILE *file = fopen(path, "re");
	bool valid;

	if (!file)
		return false;
	*record = (struct cache_name){ 0 };
	valid = fscanf(file, "%64[0-9a-f] %127s ", record->id, record->stamp) == 2 &&
		fread(record->name, 1, sizeof(record->name) - 1, file);
	fclose(file);
	return valid;
}

bool cache_find(const struct cache *cache, const char *name, struct cache_name *found)
{
	char path[PATH_MAX];
	struct stat status;

	path_of_name(cache, name, "name", path, sizeof(path));
	if (!read_name(path, found))
		return false;
	cache_image_path(cache, found->id, path);
	return !stat(path, &status);
}

static bool has_suffix(const struct dirent *entry, const char *suffix)
{
	return strlen(entry->d_name) > HASH_LENGTH && !strcmp(entry->d_name + HASH_LENGTH, suffix);
}

/* ---- Pulls ---- */

/* Private, since an image may have taken a login to fetch. */
static int make_folders(const char *folder, struct vmm_error *error)
{
	char path[PATH_MAX];

	for (size_t length = 1; folder[length - 1]; length++) {
		if (folder[length] && folder[length] != '/')
			continue;
		snprintf(path, sizeof(path), "%.*s", (int)length, folder);
		if (mkdir(path, 0700) < 0 && errno != EEXIST)
			return error_errno(error, "cannot create \"%s\"", path);
	}
	return 0;
}

static int remove_one(const char *path, UNUSED const struct stat *status, UNUSED int type, UNUSED struct FTW *place)
{
	return remove(path);
}

void cache_end_work(struct cache_work *work)
{
	if (work->lock >= 0)
		nftw(work->folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
	fd_close(&work->lock);
}

/* Fails with ENOENT if the directory is not there, or its holder removed it while we waited. */
static bool lock_work(struct cache_work *work, int flags)
{
	AUTO_CLOSE int fd = open(work->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	AUTO_CLOSE int again = -1;

	if (fd < 0 || flock(fd, LOCK_EX | flags) < 0)
		return false;
	again = open(work->folder, O_PATH | O_CLOEXEC);
	if (file_same(fd, again))
		work->lock = fd_take(&fd);
	errno = ENOENT;
	return work->lock >= 0;
}

/* Removes what killed pulls have left. */
static void sweep(const struct cache *cache)
{
	DIR *folder = opendir(cache->folder);

	for (const struct dirent *entry; folder && (entry = readdir(folder));) {
		struct cache_work work = { .lock = -1 };

		snprintf(work.folder, sizeof(work.folder), "%s/%.69s", cache->folder, entry->d_name);
		if (has_suffix(entry, ".work") && lock_work(&work, LOCK_NB))
			cache_end_work(&work);
	}
	if (folder)
		closedir(folder);
}

int cache_begin_work(const struct cache *cache, const char *name, struct cache_work *work, struct vmm_error *error)
{
	int result = make_folders(cache->folder, error);

	if (result < 0)
		return result;
	sweep(cache);
	path_of_name(cache, name, "work", work->folder, sizeof(work->folder));
	for (;;) {
		if (mkdir(work->folder, 0700) < 0 && errno != EEXIST)
			return error_errno(error, "cannot write to \"%s\"", cache->folder);
		if (lock_work(work, 0))
			return 0;
		if (errno != ENOENT && errno != EINTR)
			return error_errno(error, "cannot lock \"%s\"", work->folder);
	}
}

int cache_add(const struct cache *cache, const struct cache_work *work, const char *path, const struct cache_name *name,
	      struct vmm_error *error)
{
	char target[PATH_MAX], draft[PATH_MAX];
	AUTO_CLOSE int fd = -1;

	/* A template knows its image by the file, so one that is there must stay. */
	cache_image_path(cache, name->id, target);
	if (link(path, target) < 0 && errno != EEXIST)
		return error_errno(error, "cannot create \"%s\"", target);
	snprintf(draft, sizeof(draft), "%s/name", work->folder);
	path_of_name(cache, name->name, "name", target, sizeof(target));
	fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
	if (fd < 0 || dprintf(fd, "%s %s %s", name->id, name->stamp, name->name) < 0 || fsync(fd) < 0 ||
	    rename(draft, target) < 0)
		return error_errno(error, "cannot write \"%s\"", target);
	return 0;
}

/* ---- Listing and removing ---- */

void cache_rows_free(struct cache_row *rows, int count)
{
	for (int i = 0; i < count; i++)
		free(rows[i].name);
	free(rows);
}

static bool fill_row(const struct cache *cache, const char *id, const char *name, struct cache_row *row)
{
	char path[PATH_MAX];
	struct stat status;

	cache_image_path(cache, id, path);
	if (stat(path, &status) < 0)
		return false;
	*row = (struct cache_row){ .name = name ? strdup(name) : NULL,
				   .size = (uint64_t)status.st_size,
				   .made = status.st_mtime };
	memcpy(row->id, id, HASH_LENGTH);
	return true;
}

static int count_rows(const struct cache_row *rows, int count, const char *id)
{
	int found = 0;

	for (int i = 0; i < count; i++)
		found += !strncmp(rows[i].id, id, HASH_LENGTH);
	return found;
}

static int compare_rows(const void *a, const void *b)
{
	const struct cache_row *first = a, *second = b;

	return !first->name - !second->name ?: strcmp(first->name ?: first->id, second->name ?: second->id);
}

int cache_list(const struct cache *cache, struct cache_row **rows, struct vmm_error *error)
{
	AUTO_FREE struct dirent **entries = NULL;
	int entry_count = scandir(cache->folder, &entries, NULL, NULL), count = 0;

	*rows = NULL;
	if (entry_count < 0)
		return errno == ENOENT ? 0 : error_errno(error, "cannot read \"%s\"", cache->folder);
	*rows = calloc((size_t)entry_count + 1, sizeof(**rows));
	for (int i = 0; i < entry_count && *rows; i++) {
		struct cache_name record;
		char path[PATH_MAX];

		snprintf(path, sizeof(path), "%s/%.69s", cache->folder, entries[i]->d_name);
		if (has_suffix(entries[i], ".name") && read_name(path, &record))
			count += fill_row(cache, record.id, record.name, *rows + count);
	}
	for (int i = 0; i < entry_count; i++) {
		if (*rows && has_suffix(entries[i], ".img") && !count_rows(*rows, count, entries[i]->d_name))
			count += fill_row(cache, entries[i]->d_name, NULL, *rows + count);
		free(entries[i]);
	}
	if (!*rows)
		return error_no_memory(error);
	qsort(*rows, (size_t)count, sizeof(**rows), compare_rows);
	return count;
}

static int remove_file(const char *path, struct vmm_error *error)
{
	return unlink(path) < 0 && errno != ENOENT ? error_errno(error, "cannot remove \"%s\"", path) : 0;
}

static int remove_row(const struct cache *cache, const struct cache_row *row, bool with_image, struct vmm_error *error)
{
	char path[PATH_MAX];
	int result = 0;

	if (row->name) {
		path_of_name(cache, row->name, "name", path, sizeof(path));
		result = remove_file(path, error);
	}
	cache_image_path(cache, row->id, path);
	return result < 0 || !with_image ? result : remove_file(path, error);
}

static int remove_by_id(const struct cache *cache, const struct cache_row *rows, int count, const char *text,
			struct vmm_error *error)
{
	const char *start = strncmp(text, "sha256:", strlen("sha256:")) ? text : text + strlen("sha256:");
	const char *id = NULL;
	int result = 0;

	for (int i = 0; i < count && strlen(start) >= SHORTEST_ID; i++) {
		if (strncmp(rows[i].id, start, strlen(start)))
			continue;
		if (id && strcmp(id, rows[i].id))
			return error_set(error, EINVAL, "the IDs of several images start with %s", start);
		id = rows[i].id;
	}
	if (!id)
		return error_set(error, ENOENT, "there is no image \"%s\"; see vmm image list", text);
	for (int i = 0; i < count && !result; i++)
		if (!strcmp(rows[i].id, id))
			result = remove_row(cache, &rows[i], true, error);
	return result;
}

int cache_remove(const struct cache *cache, const char *text, struct vmm_error *error)
{
	struct reference reference;
	const char *name = reference_parse(text, &reference, NULL) < 0 ? text : reference.name;
	const struct cache_row *named = NULL;
	struct cache_row *rows;
	int count = cache_list(cache, &rows, error), result;

	if (count < 0)
		return count;
	sweep(cache);
	for (int i = 0; i < count; i++)
		if (rows[i].name && !strcmp(rows[i].name, name))
			named = &rows[i];
	if (named)
		result = remove_row(cache, named, count_rows(rows, count, named->id) == 1, error);
	else
		result = remove_by_id(cache, rows, count, text, error);
	cache_rows_free(rows, count);
	return result;
}
