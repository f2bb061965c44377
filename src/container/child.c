#include "container/child.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"

struct verdict {
	int result;
	struct vmm_error error;
};

/* Returns the status of waitpid, or -ETIMEDOUT. */
static int reap(pid_t pid, int timeout_ms)
{
	AUTO_CLOSE int process = pidfd_open(pid, 0);
	bool is_late = process >= 0 && poll(&(struct pollfd){ process, POLLIN, 0 }, 1, timeout_ms) == 0;
	int status = 0;

	if (is_late)
		kill(pid, SIGKILL);
	waitpid(pid, &status, 0);
	return is_late ? -ETIMEDOUT : status;
}

static int judge(struct verdict *verdict, int status, struct vmm_error *error)
{
	if (status < 0)
		return error_set(error, ETIMEDOUT, "the container's VM does not answer");
	if (status)
		return error_set(error, EIO, "a helper process has crashed");
	if (verdict->result >= 0)
		return 0;
	/* The child may have been talking to a guest. */
	return error_set(error, -verdict->result, "%.*s", (int)sizeof(error->message) - 1, verdict->error.message);
}

int child_call(int (*work)(void *context, struct vmm_error *error), void *context, int timeout_ms,
	       struct vmm_error *error)
{
	struct verdict *verdict =
		mmap(NULL, sizeof(*verdict), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t pid;
	int result;

	if (verdict == MAP_FAILED)
		return error_no_memory(error);
	pid = fork();
	if (!pid) {
		verdict->result = work(context, &verdict->error);
		_exit(0);
	}
	result = pid < 0 ? error_errno(error, "cannot start a process") : judge(verdict, reap(pid, timeout_ms), error);
	munmap(verdict, sizeof(*verdict));
	return result;
}

/* Returns 0 or a positive errno. */
static int spawn(pid_t *pid, const struct program *program, int input, int output)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none, all;
	int code;

	sigemptyset(&none);
	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
	posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
	code = posix_spawnp(pid, program->path, &actions, &attributes, (char *const *)program->argv,
			    program->env ? (char *const *)program->env : environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return code;
}

int child_run(const struct program *program, struct vmm_error *error)
{
	AUTO_CLOSE int input = memfd_create("input", MFD_CLOEXEC);
	AUTO_CLOSE int output = memfd_create("output", MFD_CLOEXEC);
	char said[256] = "";
	ssize_t length;
	int status;
	pid_t pid;

	if (input < 0 || output < 0 || fd_write_at(input, program->input, strlen(program->input), 0) < 0)
		return error_errno(error, "cannot keep the streams of %s", program->path);
	status = spawn(&pid, program, input, output);
	if (status)
		return error_set(error, status, "cannot run %s: %s", program->path, error_text(status));
	status = reap(pid, program->timeout_ms);
	if (status < 0)
		return error_set(error, ETIMEDOUT, "%s ran past its time limit of %d s", program->path,
				 program->timeout_ms / 1000);
	if (!status)
		return 0;
	length = pread(output, said, sizeof(said) - 1, 0);
	if (length > 0 && said[length - 1] == '\n')
		said[length - 1] = '\0';
	return error_set(error, EIO, "%s ended with status %d%s%s", program->path,
			 WIFEXITED(status) ? WEXITSTATUS(status) : VMM_STATUS_SIGNALLED + WTERMSIG(status),
			 *said ? ": " : "", said);
}
