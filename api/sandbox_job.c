/* Following a job of the library's from an exchange. */
#include <sys/socket.h>

#include "api/sandbox.h"

int open_stream(int *ours, int *theirs, struct vmm_error *error)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
		return error_errno(error, "cannot make a stream to the sandbox");
	*ours = ends[0];
	*theirs = ends[1];
	return 0;
}

bool job_has_ended(struct followed_job *followed)
{
	if (followed->ended)
		return true;
	followed->outcome.size = sizeof(followed->outcome);
	followed->result = vmm_sandbox_wait(followed->job, 0, &followed->outcome, &followed->error);
	followed->ended = followed->result != -ETIMEDOUT && followed->result != -EINTR;
	return followed->ended;
}

struct pollfd job_end_event(const struct followed_job *followed)
{
	return (struct pollfd){ .fd = vmm_sandbox_job_fd(followed->job), .events = POLLIN };
}
