/*
 * Forks: copies of a running VM or sandbox, which share its memory until either side writes. The rules of vmm.h hold
 * here too, but it does not include this file.
 *
 *	the parent:	vmm_fork or vmm_sandbox_fork
 *	each child:	vmm_fork_load or vmm_sandbox_create_from
 *
 * A fork is one descriptor, which stands for the parent as it was at one moment. It can be sent to another process, and
 * can start any number of children, even once the parent has ended. Close it when they have started. It names files of
 * the host, as a snapshot does, so take one only from a process that you trust that far.
 */
#ifndef VMM_FORK_H
#define VMM_FORK_H

#include "vmm.h"

#ifdef __cplusplus
extern "C" {
#endif

struct vmm_fork_request {
	size_t size;
	/* An empty file that nothing else writes, for the copies of the writable drives: for a caller that can make no
	 * file. With -1, one is made where ephemeral drives are kept. */
	int scratch_fd;
	/* Optional. Gets the fork before the call returns it, so that a child in another process can start some
	 * milliseconds sooner. It runs on your thread, perhaps during the pause, and must not block or call the
	 * library. */
	void (*ready)(void *context, int fork);
	void *context;
};

/* Returns a fork, yours to close. A running VM is copied as it runs, with a few short pauses; a paused one
 * stays paused. Without /proc, each fork copies all of the memory that is in use. request may be NULL.
 *
 *	-EINVAL		the VM has not started
 *	-ESRCH		the guest has ended
 *	-EBUSY		it has a writable pmem device, or a share's open file has been deleted or moved
 *	-EFBIG		RLIMIT_FSIZE is below the size of its memory, or of its writable drives together
 *	others		the host lacks memory, descriptors or room for the drives
 */
int vmm_fork(struct vmm *vm, const struct vmm_fork_request *request, struct vmm_error *error);

/* As vmm_snapshot_load, with a fork in place of snapshot_path, backend_path and working_set_path. A writable drive
 * becomes an ephemeral copy, unless an override gives it a path. Read-only images and shares are the parent's own.
 *
 *	-EBADMSG	the descriptor is not a fork of a plain VM
 *	-EBUSY		a writable share has no override, or an override names a locked image
 */
int vmm_fork_load(struct vmm *vm, int fork, const struct vmm_load_request *request, struct vmm_error *error);

/* As vmm_fork, for vmm_sandbox_create_from. It also returns -EAGAIN before the guest is ready, and what
 * vmm_sandbox_check does. The fork keeps the read-only volumes locked until it is closed. */
int vmm_sandbox_fork(struct vmm_sandbox *sandbox, const struct vmm_fork_request *request, struct vmm_error *error);

/* Tells the parent's kind of network, for a child that is to have the same. */
int vmm_sandbox_fork_net(int fork, enum vmm_sandbox_net *net, struct vmm_error *error);

struct vmm_from {
	size_t size;
	int fork;
	bool will_follow; /* the first command's output is held until you call vmm_sandbox_follow, and not dropped */
};

/* As vmm_sandbox_create. The parent has settled the options from template_dir to root_device, and user, workdir and env
 * start as its own. With NET_USER and no allow list, the child has the parent's list and allow_private.
 *
 * Running commands go on with their input at an end; containers do not. The child has a private copy of each writable
 * volume, and the parent's read-only volumes and shares.
 *
 *	-EBADMSG	the descriptor is not a fork of a sandbox
 *	-EBUSY		the parent has a writable share, and the options have none at that guest_path
 */
int vmm_sandbox_create_from(const struct vmm_from *from, const struct vmm_sandbox_options *options,
			    struct vmm_sandbox **sandbox, struct vmm_error *error);

/* In a child that was made with will_follow, once: as vmm_sandbox_spawn, but it takes over the first command that the
 * parent was given, or the one that the parent followed. Of command it uses stdout_fd, stderr_fd, the two times and
 * started. If that command has exited, the job only gives its status; if there was none, the job fails with -ENOENT. */
int vmm_sandbox_follow(struct vmm_sandbox *sandbox, const struct vmm_command *command, struct vmm_job **job,
		       struct vmm_error *error);

#ifdef __cplusplus
}
#endif

#endif
