/*
 * A draft goes through three states:
 *
 *	nameless	It is written and synced. If its writer dies, the kernel removes it.
 *	named		It is ".NAME.vmm-new" beside its target, since only a name can be renamed.
 *	committed	It has been renamed to its target.
 *
 * One draft at a time can have that name, so writers take turns. Meanwhile, signals that would end the process wait.
 *
 * Where a nameless file cannot be made or linked, a draft is named from the start. Its writer holds a shared flock on
 * it, so a named draft that is not locked was left by a writer that died.
 */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"

#define MAX_LINKS 40
#define MAX_NAME_KEPT 200
#define WRITER_WAIT_NS (10 * NS_PER_S)
#define WRITER_POLL_NS NS_PER_MS

static _Thread_local uint32_t signal_holders;
static _Thread_local sigset_t mask_before;

/* With SIGXFSZ held, a write past the limit fails first, and the signal comes once the draft is gone. */
static void hold_signals(struct file_draft *draft)
{
	static const int ending[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ };
	sigset_t held;

	draft->holds_signals = true;
	if (signal_holders++)
		return;
	sigemptyset(&held);
	for (size_t i = 0; i < ARRAY_SIZE(ending); i++)
		sigaddset(&held, ending[i]);
	pthread_sigmask(SIG_BLOCK, &held, &mask_before);
}

void file_draft_release_signals(struct file_draft *draft)
{
	if (draft->holds_signals && !--signal_holders)
		pthread_sigmask(SIG_SETMASK, &mask_before, NULL);
	draft->holds_signals = false;
}

/* ---- Names ---- */

static const char *name_of(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

/* Unlike realpath, this also follows a link to a file that does not exist yet. */
static int follow_links(char path[PATH_MAX])
{
	char link[PATH_MAX];

	for (int count = 0; count < MAX_LINKS; count++) {
		ssize_t length = readlink(path, link, sizeof(link));
		size_t folder;

		if (length < 0)
			return errno == EINVAL || errno == ENOENT ? 0 : -error_number();
		folder = link[0] == '/' ? 0 : (size_t)(name_of(path) - path);
		if (folder + (size_t)length >= PATH_MAX)
			return -ENAMETOOLONG;
		*(char *)mempcpy(path + folder, link, (size_t)length) = '\0';
	}
	return -ELOOP;
}

int file_draft_locate(struct file_draft *draft, const char *path)
{
	const char *name;
	char digest[16] = "";
	int result;

	if (snprintf(draft->target, sizeof(draft->target), "%s", path) >= PATH_MAX)
		return -ENAMETOOLONG;
	result = follow_links(draft->target);
	name = name_of(draft->target);
	if (strlen(name) > MAX_NAME_KEPT)
		snprintf(digest, sizeof(digest), ".%08x", crc32c(0, name, strlen(name)));
	snprintf(draft->temporary, sizeof(draft->temporary), "%.*s.%.*s%s" FILE_DRAFT_SUFFIX,
		 (int)(name - draft->target), draft->target, MAX_NAME_KEPT, name, digest);
	return result;
}

static bool is_draft_name(const char *name)
{
	return name[0] == '.' && !strcmp(strrchr(name, '.'), FILE_DRAFT_SUFFIX);
}

int file_draft_examine(struct file_draft *draft, const char *path, struct vmm_error *error)
{
	struct statx old;
	int result;

	if (!path || !*path)
		return error_set(error, EINVAL, "a path is needed");
	result = file_draft_locate(draft, path);
	if (result < 0)
		return error_set(error, -result, "cannot create \"%s\": %s", path, error_text(-result));
	if (is_draft_name(name_of(draft->target)))
		return error_set(error, EINVAL, "\"%s\" is a name that vmm gives to its unfinished files", path);

	result = fd_open_file(path, O_RDONLY, error);
	if (result < 0)
		return result == -ENOENT ? 0 : result;
	draft->old_fd = result;
	if (statx(draft->old_fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &old) < 0)
		return error_errno(error, "cannot examine \"%s\"", path);
	if (!S_ISREG(old.stx_mode))
		return error_set(error, EINVAL, "\"%s\" is not a regular file", path);
	if (!old.stx_nlink && strcmp(path, draft->target) != 0) /* such as a memfd, through /proc */
		return error_set(error, EINVAL, "\"%s\" leads to a file that has no name", path);
	draft->in_place = (old.stx_attributes & STATX_ATTR_MOUNT_ROOT) || (old.stx_nlink > 1 && !old.stx_size);
	return 0;
}

bool file_drafts_collide(const struct file_draft *a, const struct file_draft *b)
{
	AUTO_CLOSE int a_folder = -1;
	AUTO_CLOSE int b_folder = -1;

	if (a->in_place || b->in_place)
		return file_same(a->old_fd, b->old_fd);
	if (strcmp(name_of(a->target), name_of(b->target)) != 0)
		return false;
	a_folder = file_open_folder(a->target, O_PATH);
	b_folder = file_open_folder(b->target, O_PATH);
	return file_same(a_folder, b_folder);
}

/* ---- Taking the temporary name ---- */

/* A folder that may be written but not read cannot be synced, nor can one on some network filesystems. */
static int sync_folder(const char *path)
{
	AUTO_CLOSE int folder = file_open_folder(path, O_RDONLY | O_DIRECTORY);

	if (folder < 0)
		return errno == EACCES ? 0 : -error_number();
	return fsync(folder) < 0 && errno != EINVAL ? -error_number() : 0;
}

/* On a filesystem without locks every writer looks dead, so two at once can make each other fail. */
static int try_lock(int fd, int kind)
{
	return flock(fd, kind | LOCK_NB) < 0 && errno != ENOLCK ? -error_number() : 0;
}

int file_draft_settle(const struct file_draft *draft)
{
	const int flags = O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
	AUTO_CLOSE int left = open(draft->temporary, O_RDWR | flags); /* as NFS wants it for the lock */
	int result;

	if (left < 0 && errno == EACCES)
		left = open(draft->temporary, O_RDONLY | flags);
	if (left < 0)
		return errno == ENOENT ? 0 : -error_number();
	result = try_lock(left, LOCK_EX);
	if (result < 0)
		return result;
	if (!file_is_at(left, draft->temporary))
		return -EAGAIN;

	result = draft->judge ? draft->judge(draft, left) : FILE_DISCARD;
	if (result == FILE_DISCARD)
		return unlink(draft->temporary) < 0 ? -error_number() : 0;
	if (result != FILE_COMMIT)
		return result < 0 ? result : 0;
	if (fsync(left) < 0 || rename(draft->temporary, draft->target) < 0)
		return -error_number();
	fd_close(&left);
	return sync_folder(draft->target);
}

/* Before Linux 6.10, the first way needs a capability. The second needs /proc, which a jail lacks. */
static int link_nameless(int fd, const char *path)
{
	char through_proc[32];

	if (!linkat(fd, "", AT_FDCWD, path, AT_EMPTY_PATH))
		return 0;
	if (errno != ENOENT)
		return -error_number();
	snprintf(through_proc, sizeof(through_proc), "/proc/self/fd/%d", fd);
	return linkat(AT_FDCWD, through_proc, AT_FDCWD, path, AT_SYMLINK_FOLLOW) < 0 ? -error_number() : 0;
}

static mode_t first_mode(const struct file_draft *draft)
{
	return draft->old_fd < 0 ? 0666 : 0600;
}

static int create_named(struct file_draft *draft)
{
	AUTO_CLOSE int fd = open(draft->temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, first_mode(draft));
	int result;

	if (fd < 0)
		return -error_number();
	/* Until it is locked, another process can take it for a dead writer's. */
	result = try_lock(fd, LOCK_SH);
	if (result == -EAGAIN || !file_is_at(fd, draft->temporary))
		return -EEXIST;
	draft->named = true;
	draft->fd = fd_take(&fd);
	return result;
}

static int take_name(struct file_draft *draft, struct vmm_error *error)
{
	uint64_t deadline = clock_now() + WRITER_WAIT_NS;
	int result;

	hold_signals(draft);
	while ((result = draft->fd < 0 ? create_named(draft) : link_nameless(draft->fd, draft->temporary)) == -EEXIST) {
		if (clock_now() > deadline)
			return error_set(error, EBUSY, "another process is writing \"%s\"", draft->target);
		result = file_draft_settle(draft);
		if (result == -EAGAIN)
			ppoll(NULL, 0, &(struct timespec){ .tv_nsec = WRITER_POLL_NS }, NULL);
		else if (result < 0)
			return error_set(error, -result, "cannot clear away \"%s\", which an earlier writer left: %s",
					 draft->temporary, error_text(-result));
	}
	if (result < 0)
		return error_set(error, -result, "cannot create \"%s\": %s", draft->target, error_text(-result));
	draft->named = true;
	return 0;
}

/* ---- A draft's life ---- */

/* Returns -1 unless the file can get a name later. Linking it to a name that exists finds that out. */
static int create_nameless(const struct file_draft *draft)
{
	char folder[PATH_MAX + 1];
	AUTO_CLOSE int fd = -1;

	snprintf(folder, sizeof(folder), "%.*s.", (int)(name_of(draft->target) - draft->target), draft->target);
	fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, first_mode(draft));
	if (fd < 0 || link_nameless(fd, folder) != -EEXIST || try_lock(fd, LOCK_SH) < 0)
		return -1;
	return fd_take(&fd);
}

/* Only root can give a file away, and nobody else has to: they could replace the old one. */
static int keep_rights(const struct file_draft *draft, struct vmm_error *error)
{
	struct stat old, own;

	if (fstat(draft->old_fd, &old) < 0 || fstat(draft->fd, &own) < 0 || fchmod(draft->fd, old.st_mode & 0777) < 0)
		return error_errno(error, "cannot keep the mode of \"%s\"", draft->target);
	if (old.st_uid == own.st_uid && old.st_gid == own.st_gid)
		return 0;
	if (fchown(draft->fd, old.st_uid, old.st_gid) < 0 && errno != EPERM && errno != EINVAL)
		return error_errno(error, "cannot keep the owner of \"%s\"", draft->target);
	return 0;
}

int file_draft_create(struct file_draft *draft, struct vmm_error *error)
{
	int result = draft->old_fd < 0 ? 0 : file_check_unlocked(draft->old_fd, draft->target, error);

	if (result < 0)
		return result;
	if (draft->in_place) {
		draft->fd = fd_open_file(draft->target, O_RDWR, error);
		return draft->fd < 0 ? fd_take(&draft->fd) : 0;
	}
	draft->fd = create_nameless(draft);
	result = draft->fd < 0 ? take_name(draft, error) : 0;
	return result < 0 || draft->old_fd < 0 ? result : keep_rights(draft, error);
}

int file_draft_open(struct file_draft *draft, const char *path, struct vmm_error *error)
{
	int result = file_draft_examine(draft, path, error);

	return result < 0 ? result : file_draft_create(draft, error);
}

int file_draft_check(const struct file_draft *draft, int result, struct vmm_error *error)
{
	if (result < 0)
		return error_set(error, -result, "cannot write \"%s\": %s", draft->target, error_text(-result));
	return 0;
}

int file_draft_sync(struct file_draft *draft, struct vmm_error *error)
{
	return file_draft_check(draft, fsync(draft->fd) < 0 ? -error_number() : 0, error);
}

int file_draft_name(struct file_draft *draft, struct vmm_error *error)
{
	return draft->in_place || draft->named ? 0 : take_name(draft, error);
}

int file_draft_sync_folder(const struct file_draft *draft, struct vmm_error *error)
{
	int result = draft->in_place ? 0 : sync_folder(draft->target);

	if (result < 0)
		return error_set(error, -result, "cannot sync the folder of \"%s\": %s", draft->target,
				 error_text(-result));
	return 0;
}

int file_draft_commit(struct file_draft *draft, struct vmm_error *error)
{
	int result = file_draft_name(draft, error);

	if (result < 0)
		return result;
	if (!draft->in_place && rename(draft->temporary, draft->target) < 0)
		return error_errno(error, "cannot replace \"%s\"", draft->target);
	draft->named = false;
	draft->committed = true;
	return file_draft_sync_folder(draft, error);
}

void file_draft_close(struct file_draft *draft)
{
	if (draft->named && !draft->kept)
		unlink(draft->temporary);
	draft->named = false;
	fd_close(&draft->fd);
	fd_close(&draft->old_fd);
	file_draft_release_signals(draft);
}
