/*
 * An image is locked through a second open file, which no io_uring ever sees: what a ring holds outlives the process
 * for a moment, and the lock has to be free as soon as the process is reaped.
 *
 * A VM that is restored paused writes nothing yet, and its drives can still be pointed at other images. So a lock that
 * it cannot get is owed until it resumes.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>

#include "base/file.h"
#include "vm/vm.h"

static int take_lock(int lock, const char *path, struct vmm_error *error)
{
	if (!flock(lock, LOCK_EX | LOCK_NB))
		return 0;
	if (errno != EWOULDBLOCK)
		return error_errno(error, "cannot lock \"%s\"; a drive can waive the lock with \"shared\"", path);
	return error_set(error, EBUSY,
			 "\"%s\" is locked: another VM has it open for writing. Make it read-only or \"ephemeral\", or "
			 "waive a drive's lock with \"shared\"",
			 path);
}

/* A lock belongs to the open file, so a draft shares its VM's through a duplicate. */
static int open_lock(const struct vmm *other, const char *path, int fd, struct vmm_error *error)
{
	AUTO_CLOSE int lock = -1;

	for (size_t i = 0; other && i < ARRAY_SIZE(other->locks); i++)
		if (other->locks[i].holders && file_same(other->locks[i].fd, fd))
			return fd_duplicate(other->locks[i].fd, error);
	/* For writing, since NFS gives an exclusive lock to no other kind. */
	lock = fd_open_file(path, O_WRONLY, error);
	if (lock >= 0 && !file_same(fd, lock))
		return error_set(error, ESTALE, "\"%s\" was replaced while it was being opened", path);
	return fd_take(&lock);
}

static int add_lock(struct vmm *vm, struct image_lock *entry, const char *path, int fd, struct vmm_error *error)
{
	AUTO_CLOSE int lock = open_lock(vm->replaces, path, fd, error);
	int result = lock < 0 ? lock : take_lock(lock, path, error);
	char *owed_path = NULL;

	if (result == -EBUSY && vm->locks_can_wait) {
		owed_path = strdup(path);
		result = owed_path ? 0 : error_no_memory(error);
	}
	if (result < 0)
		return result;
	*entry = (struct image_lock){ fd_take(&lock), 1, owed_path };
	return entry->fd;
}

int vm_lock_image(struct vmm *vm, const char *path, int fd, struct vmm_error *error)
{
	struct image_lock *spare = NULL;

	for (struct image_lock *entry = vm->locks; entry < vm->locks + ARRAY_SIZE(vm->locks); entry++) {
		if (!entry->holders) {
			spare = entry;
		} else if (file_same(entry->fd, fd)) {
			entry->holders++;
			return entry->fd;
		}
	}
	if (!spare)
		return error_set(error, EMFILE, "too many images are locked");
	return add_lock(vm, spare, path, fd, error);
}

static void settle(struct image_lock *entry)
{
	free(entry->owed_path);
	entry->owed_path = NULL;
}

int vm_take_owed_locks(struct vmm *vm, struct vmm_error *error)
{
	for (struct image_lock *entry = vm->locks; entry < vm->locks + ARRAY_SIZE(vm->locks); entry++) {
		int result = entry->owed_path ? take_lock(entry->fd, entry->owed_path, error) : 0;

		if (result == -EBUSY)
			return error_set(
				error, EBUSY,
				"\"%s\" is locked: another VM has it open for writing. End that VM, or give this "
				"one's drive another image, before you resume it",
				entry->owed_path);
		if (result < 0)
			return result;
		settle(entry);
	}
	return 0;
}

void vm_unlock_image(struct vmm *vm, int *lock)
{
	for (struct image_lock *entry = vm->locks; entry < vm->locks + ARRAY_SIZE(vm->locks); entry++) {
		if (entry->holders && entry->fd == *lock && !--entry->holders) {
			fd_close(&entry->fd);
			settle(entry);
		}
	}
	*lock = -1;
}
