/*
 * An image is locked through a second open file, which no io_uring ever sees: what a ring holds outlives the process
 * for a moment, and the lock has to be free as soon as the process is reaped.
 */
#include <fcntl.h>
#include <sys/file.h>

#include "base/file.h"
#include "vm/vm.h"

static int take_lock(const char *path, int fd, struct vmm_error *error)
{
	/* For writing, since NFS gives an exclusive lock to no other kind. */
	AUTO_CLOSE int lock = fd_open_file(path, O_WRONLY, error);

	if (lock < 0)
		return lock;
	if (!file_same(fd, lock))
		return error_set(error, ESTALE, "\"%s\" was replaced while it was being opened", path);
	if (!flock(lock, LOCK_EX | LOCK_NB))
		return fd_take(&lock);
	if (errno != EWOULDBLOCK)
		return error_errno(error, "cannot lock \"%s\"; a drive can waive the lock with \"shared\"", path);
	return error_set(error, EBUSY,
			 "\"%s\" is locked: another VM has it open for writing. Make it read-only or \"ephemeral\", or "
			 "waive a drive's lock with \"shared\"",
			 path);
}

/* A lock belongs to the open file, so a draft shares its VM's through a duplicate. */
static int share_or_take_lock(const struct vmm *other, const char *path, int fd, struct vmm_error *error)
{
	for (size_t i = 0; other && i < ARRAY_SIZE(other->locks); i++)
		if (other->locks[i].holders && file_same(other->locks[i].fd, fd))
			return fd_duplicate(other->locks[i].fd, error);
	return take_lock(path, fd, error);
}

int vm_lock_image(struct vmm *vm, const char *path, int fd, struct vmm_error *error)
{
	struct image_lock *spare = NULL;
	int lock;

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
	lock = share_or_take_lock(vm->replaces, path, fd, error);
	if (lock >= 0)
		*spare = (struct image_lock){ lock, 1 };
	return lock;
}

void vm_unlock_image(struct vmm *vm, int *lock)
{
	for (struct image_lock *entry = vm->locks; entry < vm->locks + ARRAY_SIZE(vm->locks); entry++)
		if (entry->holders && entry->fd == *lock && !--entry->holders)
			fd_close(&entry->fd);
	*lock = -1;
}
