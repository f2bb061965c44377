#include "sandbox/base_store.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "sandbox/sandbox.h"

#define MAX_BASES 32
#define MAX_STORE_BYTES GIB
#define SEAL_NAME "seal"
#define SEAL_BYTES (BASE_KEY_BYTES + KIB)
#define BOOT_DIGITS 8
#define HASH_DIGITS 8
#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define MAKER_WAIT_NS (2 * NS_PER_S)
#define MAKER_POLL_MS 20
#define USE_PRECISION_S 60
#define FAILED_NAME "failed"
#define RETRY_S 600

static const char parts[][16] = { TEMPLATE_STATE_NAME, TEMPLATE_MEMORY_NAME, TEMPLATE_PAGES_NAME };

/* Nobody can set the time of the last change. */
const char *file_stamp(const struct stat *status, char text[FILE_STAMP_BYTES])
{
	snprintf(text, FILE_STAMP_BYTES, "%lx:%lx, %ld bytes, changed %ld.%09ld", status->st_dev, status->st_ino,
		 status->st_size, status->st_ctim.tv_sec, status->st_ctim.tv_nsec);
	return text;
}

/* ---- Opening ---- */

static bool is_ours(int fd, mode_t forbidden)
{
	struct stat status;

	return !fstat(fd, &status) && status.st_uid == geteuid() && !(status.st_mode & forbidden);
}

/* Under sudo, HOME may still be the user's, who could not remove what root made there. */
static bool may_make_in(int parent)
{
	struct stat status;

	return !fstat(parent, &status) && (status.st_uid == geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)));
}

static int make_store(const char *path)
{
	AUTO_FREE char *copy = strdup(path);
	int fd = copy ? open(*path == '/' ? "/" : ".", O_PATH | O_CLOEXEC) : -1;
	char *rest;

	for (const char *part = fd < 0 ? NULL : strtok_r(copy, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
		AUTO_CLOSE int parent = fd;

		if (may_make_in(parent))
			mkdirat(parent, part, 0700);
		fd = openat(parent, part, O_PATH | O_CLOEXEC);
	}
	fd_close(&fd);
	return open(path, FOLDER_FLAGS);
}

static void open_folder(struct base_entry *entry)
{
	fd_close(&entry->folder);
	entry->folder = openat(entry->store, entry->name, FOLDER_FLAGS | O_NOFOLLOW);
	if (entry->folder >= 0 && !is_ours(entry->folder, S_IRWXG | S_IRWXO))
		fd_close(&entry->folder);
	snprintf(entry->path, sizeof(entry->path), "/proc/self/fd/%d", entry->folder);
}

static int open_store(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = open(path, FOLDER_FLAGS);

	if (fd < 0 && errno == ENOENT)
		fd = make_store(path);
	if (fd < 0)
		return error_errno(error, "cannot open or make \"%s\"", path);
	if (!is_ours(fd, S_IWGRP | S_IWOTH))
		return error_set(error, EPERM, "\"%s\" is another user's, or others can write to it", path);
	/* There, another host could remove the memory of a clone that runs here. */
	if (file_is_remote(fd))
		return error_set(error, EREMOTE, "\"%s\" is not on a local filesystem", path);
	return fd_take(&fd);
}

bool base_entry_open(struct base_entry *entry, const char *store, const char *key)
{
	AUTO_CLOSE int boot = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);

	if (boot < 0 || read(boot, entry->name, BOOT_DIGITS) != BOOT_DIGITS)
		return false;
	snprintf(entry->name + BOOT_DIGITS, sizeof(entry->name) - BOOT_DIGITS, "-%08x", crc32c(0, key, strlen(key)));
	entry->key = key;
	entry->store = open_store(store, NULL);
	if (entry->store >= 0)
		open_folder(entry);
	return entry->store >= 0;
}

void base_entry_close(struct base_entry *entry)
{
	fd_close(&entry->folder);
	fd_close(&entry->store);
}

/* ---- The seal ---- */

static size_t compose_seal(const struct base_entry *entry, char seal[SEAL_BYTES])
{
	char *end = stpcpy(seal, entry->key);

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		char stamp[FILE_STAMP_BYTES] = "none";
		struct stat status;

		if (!fstatat(entry->folder, parts[i], &status, AT_SYMLINK_NOFOLLOW))
			file_stamp(&status, stamp);
		end += snprintf(end, (size_t)(seal + SEAL_BYTES - end), "%s: %s\n", parts[i], stamp);
	}
	return (size_t)(end - seal);
}

static int64_t age_s(const struct stat *status)
{
	return llabs((int64_t)(clock_read(CLOCK_REALTIME) / NS_PER_S) - status->st_mtime);
}

/* The directory's time is that of the last use. */
static void note_use(int folder)
{
	struct stat status;

	if (!fstat(folder, &status) && age_s(&status) > USE_PRECISION_S)
		futimens(folder, NULL);
}

bool base_entry_is_sealed(const struct base_entry *entry)
{
	AUTO_CLOSE int fd = openat(entry->folder, SEAL_NAME, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	AUTO_FREE char *then = malloc(SEAL_BYTES);
	AUTO_FREE char *now = malloc(SEAL_BYTES);
	ssize_t length = fd >= 0 && then && now ? read(fd, then, SEAL_BYTES) : -1;

	if (length < 0 || (size_t)length != compose_seal(entry, now) || memcmp(then, now, (size_t)length) != 0)
		return false;
	note_use(entry->folder);
	return true;
}

static bool write_seal(const struct base_entry *entry)
{
	AUTO_CLOSE int fd = openat(entry->folder, SEAL_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	char seal[SEAL_BYTES];

	return fd >= 0 && !fd_write_all(fd, seal, compose_seal(entry, seal));
}

/* ---- Removing ---- */

static DIR *list(int folder)
{
	AUTO_CLOSE int fd = openat(folder, ".", FOLDER_FLAGS);
	DIR *listing = fd < 0 ? NULL : fdopendir(fd);

	if (listing)
		fd_take(&fd);
	return listing;
}

static void empty(int folder)
{
	DIR *listing = list(folder);

	unlinkat(folder, SEAL_NAME, 0);
	for (const struct dirent *file; listing && (file = readdir(listing));)
		unlinkat(folder, file->d_name, 0);
	if (listing)
		closedir(listing);
}

static void remove_unless_locked(int store, const char *name)
{
	AUTO_CLOSE int folder = openat(store, name, FOLDER_FLAGS | O_NOFOLLOW);

	if (folder < 0 || flock(folder, LOCK_EX | LOCK_NB) < 0)
		return;
	empty(folder);
	unlinkat(store, name, AT_REMOVEDIR);
}

void base_entry_remove(const struct base_entry *entry)
{
	remove_unless_locked(entry->store, entry->name);
}

/* Whatever else is in the store is the user's. */
static bool is_base_name(const char *name)
{
	static const char digits[] = "0123456789abcdef";

	return strspn(name, digits) == BOOT_DIGITS && name[BOOT_DIGITS] == '-' &&
	       strspn(name + BOOT_DIGITS + 1, digits) == HASH_DIGITS && !name[BOOT_DIGITS + 1 + HASH_DIGITS];
}

struct usage {
	char name[BOOT_DIGITS + 1 + HASH_DIGITS + 1];
	time_t used;
	uint64_t bytes;
};

static bool measure(int store, const char *name, struct usage *usage)
{
	AUTO_CLOSE int folder = openat(store, name, FOLDER_FLAGS | O_NOFOLLOW);
	struct stat status;

	if (folder < 0 || fstat(folder, &status) < 0)
		return false;
	*usage = (struct usage){ .used = status.st_mtime };
	memcpy(usage->name, name, sizeof(usage->name));
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		if (!fstatat(folder, parts[i], &status, AT_SYMLINK_NOFOLLOW))
			usage->bytes += (uint64_t)status.st_blocks * S_BLKSIZE;
	return true;
}

static int newest_first(const void *a, const void *b)
{
	time_t first = ((const struct usage *)a)->used, second = ((const struct usage *)b)->used;

	return (first < second) - (first > second);
}

/* Keeps the entry, and of the others from this boot as many as fit. */
static void trim(const struct base_entry *entry)
{
	struct usage usages[2 * MAX_BASES], own = { 0 };
	DIR *listing = list(entry->store);
	size_t count = 0;

	for (const struct dirent *other; listing && (other = readdir(listing));) {
		if (!is_base_name(other->d_name) || !strcmp(other->d_name, entry->name))
			continue;
		if (strncmp(other->d_name, entry->name, BOOT_DIGITS) != 0 || count == ARRAY_SIZE(usages))
			remove_unless_locked(entry->store, other->d_name);
		else
			count += measure(entry->store, other->d_name, &usages[count]);
	}
	if (listing)
		closedir(listing);
	qsort(usages, count, sizeof(*usages), newest_first);
	measure(entry->store, entry->name, &own);
	for (uint64_t i = 0, bytes = own.bytes; i < count; i++) {
		bytes += usages[i].bytes;
		if (i + 1 >= MAX_BASES || bytes > MAX_STORE_BYTES)
			remove_unless_locked(entry->store, usages[i].name);
	}
}

/* ---- Making ---- */

/* A guest that has just booted holds its kernel, and 64 bytes for each page. A base must not be what fills the disk,
 * nor pass the limit on a file's size, which ends the process. */
static bool has_room(int store, uint64_t memory_mib)
{
	uint64_t bytes = 48 * MIB + memory_mib * MIB / 64;
	struct statfs filesystem;

	if (file_size_limit() != UINT64_MAX || bytes > MAX_STORE_BYTES / 3)
		return false;
	return !fstatfs(store, &filesystem) && filesystem.f_bavail * (uint64_t)filesystem.f_bsize >= 2 * bytes;
}

int vmm_sandbox_check_cache(const char *cache_dir, struct vmm_error *error)
{
	AUTO_CLOSE int store = open_store(cache_dir, error);

	if (store < 0)
		return store;
	if (faccessat(store, ".", W_OK, AT_EACCESS) < 0)
		return error_errno(error, "cannot write to \"%s\"", cache_dir);
	if (!has_room(store, 0))
		return error_set(error, ENOSPC, "\"%s\" is nearly full, or the size of files is limited", cache_dir);
	return 0;
}

/* A maker that was stopped must not hold up every run. */
static void await_maker(int folder)
{
	uint64_t end = clock_now() + MAKER_WAIT_NS;

	while (flock(folder, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK && clock_now() < end)
		poll(NULL, 0, MAKER_POLL_MS);
	flock(folder, LOCK_UN);
}

bool base_entry_begin(struct base_entry *entry, uint64_t memory_mib)
{
	struct stat failed;

	if (!fstatat(entry->folder, FAILED_NAME, &failed, 0) && age_s(&failed) < RETRY_S)
		return false;
	/* Bases from before the host's boot may be what fills the disk. */
	if (!has_room(entry->store, memory_mib))
		trim(entry);
	if (!has_room(entry->store, memory_mib))
		return false;
	mkdirat(entry->store, entry->name, 0700);
	open_folder(entry);
	if (flock(entry->folder, LOCK_EX | LOCK_NB) < 0) {
		await_maker(entry->folder);
		return false;
	}
	/* Setting the time tells whether the filesystem can be written. */
	if (base_entry_is_sealed(entry) || futimens(entry->folder, NULL) < 0) {
		flock(entry->folder, LOCK_UN);
		return false;
	}
	empty(entry->folder);
	return true;
}

void base_entry_fail(struct base_entry *entry)
{
	empty(entry->folder);
	close(openat(entry->folder, FAILED_NAME, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
	flock(entry->folder, LOCK_UN);
	trim(entry);
}

void base_entry_end(struct base_entry *entry, bool is_made)
{
	if (!is_made || !write_seal(entry)) {
		empty(entry->folder);
		unlinkat(entry->store, entry->name, AT_REMOVEDIR);
	}
	flock(entry->folder, LOCK_UN);
	trim(entry);
}
