/* Two ways for a thread of the executable to give up the filesystem. base/landlock.h has the steps for others. */
#pragma once

#include <vmm.h>

/* From now on the calling thread can open, make and remove no file; it can only remove those in the folders that hold
 * the given sockets. Open descriptors work as before. The list ends with NULL. Call it before the thread's last
 * seccomp_confine. Returns 0, -ENOSYS if the kernel has no Landlock, or another negative errno. */
int landlock_confine(const char *const *sockets, struct vmm_error *error);

/* The same, except that all it can still do is read what lies beneath the open folder. */
int landlock_confine_reader(int folder, struct vmm_error *error);
