/*
 * A pool is a cgroup whose children, the slots, are named 0, 1, 2 and so on and all have the same limits.
 *
 * There is no record of who has which slot, so there is none to go stale. A slot is free if no process is in it, which
 * the kernel keeps true however a VM dies. A start holds a flock on that one slot from looking at it until it has
 * joined it. Starts begin their search at different slots, and skip one that is locked, so none waits for another.
 *
 * Before Linux 6.12 KVM puts a kernel thread in the VM's cgroup, which ends a little after the VMM has been reaped. A
 * start that finds no free slot waits for such a one, and so does the removal of the pool.
 *
 * The sticky bit on the pool's folder says that it is complete. It keeps a start out of a slot that has no limits yet,
 * and keeps us from taking any other cgroup for a pool.
 */
#include "jail/pool.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

#define EMPTYING_WAIT_NS (5 * NS_PER_S)
#define EMPTYING_POLL_US 2000

struct slot_name {
	char text[12];
};

static struct slot_name name_of(unsigned index)
{
	struct slot_name name;

	snprintf(name.text, sizeof(name.text), "%u", index);
	return name;
}

/* Returns the number of slots. */
static int open_pool(struct cgroup *pool, const char *path, unsigned version, struct vmm_error *error)
{
	int result = cgroup_find(pool, path, version, error);
	struct stat status;

	if (result < 0)
		return result;
	if (!pool->count || fstat(pool->folders[0].fd, &status) < 0 || !(status.st_mode & S_ISVTX))
		return error_set(error, ENOENT, "there is no cgroup pool \"%s\"; make one with --create-pool", path);
	return (int)status.st_nlink - 2;
}

/* From the last one down, so that what is left after a failure is still a pool. */
static int remove_slots(const struct cgroup *pool, unsigned size)
{
	for (unsigned index = size; index--;) {
		for (unsigned i = 0; i < pool->count; i++) {
			if (unlinkat(pool->folders[i].fd, name_of(index).text, AT_REMOVEDIR) < 0 && errno != ENOENT)
				return -error_number();
		}
	}
	return 0;
}

static int fill(const struct cgroup *pool, unsigned size, const struct cgroup_settings *settings,
		struct vmm_error *error)
{
	int result = 0;

	for (unsigned index = 0; index < size && !result; index++) {
		AUTO_CLOSE_CGROUP struct cgroup slot = { 0 };
		struct undo *undo = NULL;

		result = cgroup_make(&slot, pool, name_of(index).text, settings, &undo, error);
		undo_finish(&undo, false); /* it holds descriptors, too many for a whole pool */
	}
	for (unsigned i = 0; i < pool->count && !result; i++) {
		if (fchmod(pool->folders[i].fd, S_ISVTX | 0755) < 0)
			result = error_errno(error, "cannot mark the pool as complete");
	}
	if (result < 0)
		remove_slots(pool, size);
	return result;
}

int pool_create(const char *path, unsigned size, const struct cgroup_settings *settings, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup pool = { 0 };
	struct undo *undo = NULL;
	int result = cgroup_find(&pool, path, 0, error);

	if (!result && pool.count)
		return error_set(error, EEXIST, "the cgroup \"%s\" exists; remove it or choose another name", path);
	if (!result)
		result = cgroup_make_parent(&pool, path, settings, &undo, error);
	if (!result)
		result = fill(&pool, size, settings, error);
	undo_finish(&undo, result < 0);
	return result;
}

/* Opens the slot if it is free, and gives -EBUSY if it is not, or -EAGAIN if it soon will be. */
static int try_slot(struct cgroup *slot, const struct cgroup *pool, unsigned index, struct vmm_error *error)
{
	int result = cgroup_open(slot, pool, name_of(index).text, error);

	if (!result) {
		enum cgroup_use use =
			flock(slot->folders[0].fd, LOCK_EX | LOCK_NB) < 0 ? CGROUP_IN_USE : cgroup_use(slot);

		if (use != CGROUP_EMPTY)
			result = use == CGROUP_EMPTYING ? -EAGAIN : -EBUSY;
	}
	if (result < 0)
		cgroup_close(slot);
	return result;
}

/* Starts that come together have neighbouring pids. Fibonacci hashing spreads them over the pool, where they would
 * otherwise fill one long run of slots that each later search has to walk. */
static unsigned first_slot(unsigned size)
{
	uint32_t fraction = (uint32_t)getpid() * UINT32_C(2654435769);

	return (unsigned)((uint64_t)fraction * size >> 32);
}

/* Sleeps a little and returns true, if that result is worth another try before the deadline. */
static bool tries_again(int result, uint64_t deadline)
{
	if (result != -EAGAIN || clock_now() >= deadline)
		return false;
	usleep(EMPTYING_POLL_US);
	return true;
}

/* Returns as try_slot does, for the best of the slots. */
static int try_slots(struct cgroup *slot, const struct cgroup *pool, unsigned size, struct vmm_error *error)
{
	int best = -EBUSY;

	for (unsigned first = first_slot(size), i = 0; i < size; i++) {
		int result = try_slot(slot, pool, (first + i) % size, error);

		if (result == -EAGAIN)
			best = result;
		else if (result != -EBUSY)
			return result;
	}
	return best;
}

int pool_claim(struct cgroup *slot, const char *path, unsigned version, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup pool = { 0 };
	uint64_t deadline = clock_now() + EMPTYING_WAIT_NS;
	int size = open_pool(&pool, path, version, error);
	int result;

	if (size < 0)
		return size;
	do
		result = try_slots(slot, &pool, (unsigned)size, error);
	while (tries_again(result, deadline));
	if (result == -EBUSY || result == -EAGAIN)
		return error_set(error, EBUSY, "all %d cgroups of the pool \"%s\" are in use", size, path);
	return result;
}

static int check_unused(const struct cgroup *pool, unsigned size, struct vmm_error *error)
{
	uint64_t deadline = clock_now() + EMPTYING_WAIT_NS;

	for (unsigned index = 0; index < size; index++) {
		AUTO_CLOSE_CGROUP struct cgroup slot = { 0 };
		int result;

		do
			result = try_slot(&slot, pool, index, NULL);
		while (tries_again(result, deadline));
		if (result == -EBUSY || result == -EAGAIN)
			return error_set(error, EBUSY, "a VM is in its cgroup %u", index);
	}
	return 0;
}

int pool_remove(const char *path, unsigned version, struct vmm_error *error)
{
	AUTO_CLOSE_CGROUP struct cgroup pool = { 0 };
	AUTO_CLOSE_CGROUP struct cgroup tops = { 0 };
	uint64_t deadline = clock_now() + EMPTYING_WAIT_NS;
	int size = open_pool(&pool, path, version, error);
	int result;

	if (size < 0)
		return size;
	result = check_unused(&pool, (unsigned)size, error);
	if (!result)
		result = cgroup_find(&tops, ".", version, error);
	if (result < 0)
		return error_prefix(error, result, "cannot remove the pool \"%s\"", path);

	/* A process leaves the list a little before it leaves the cgroup. */
	do
		result = remove_slots(&pool, (unsigned)size);
	while (result == -EBUSY && tries_again(-EAGAIN, deadline));
	for (unsigned i = 0; i < tops.count && !result; i++) {
		if (unlinkat(tops.folders[i].fd, path, AT_REMOVEDIR) < 0 && errno != ENOENT)
			result = -error_number();
	}
	return result < 0 ? error_set(error, -result, "cannot remove the pool \"%s\": %s", path, error_text(-result))
			  : 0;
}
