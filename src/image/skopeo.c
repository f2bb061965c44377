#include "image/skopeo.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "image/limits.h"

#define NOT_FOUND 127
#define SKOPEO "skopeo", "--override-os=linux", "--override-arch=amd64"

static void run_child(const char *const *argv, pid_t parent, int output, int errors)
{
	int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
	sigset_t none;

	sigemptyset(&none);
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent || sigprocmask(SIG_SETMASK, &none, NULL) < 0 ||
	    dup2(nothing, STDIN_FILENO) < 0 || dup2(output, STDOUT_FILENO) < 0 || dup2(errors, STDERR_FILENO) < 0)
		_exit(1);
	execvp(argv[0], (char *const *)argv);
	_exit(NOT_FOUND);
}

/* Its last line is the cause, in the form: time="..." level=fatal msg="CAUSE" */
static int explain(int errors, struct vmm_error *error)
{
	char text[4 * KIB] = "", *cause, *end;
	uint64_t size = 0, length;

	fd_size(errors, &size);
	length = min_u64(size, sizeof(text) - 1);
	if (fd_read_at(errors, text, length, size - length) < 0 || !length)
		return error_set(error, EIO, "skopeo failed, and did not say why");
	while (length && strchr("\n\" ", text[length - 1]))
		text[--length] = '\0';
	cause = strrchr(text, '\n') ?: text;
	cause = strstr(cause, "msg=\"") ? strstr(cause, "msg=\"") + strlen("msg=\"") : cause + (cause != text);
	end = cause;
	for (const char *c = cause; *c; c++)
		if (c[0] != '\\' || c[1] != '"')
			*end++ = *c;
	*end = '\0';

	/* Its messages go from the outside in, so a long one is cut at the start. */
	return error_set(error, EIO, "skopeo: %s", end - cause > 360 ? end - 360 : cause);
}

/* output is -1 if nobody is to see it. */
static int run(const char *const *argv, int output, struct vmm_error *error)
{
	AUTO_CLOSE int errors = memfd_create("skopeo", MFD_CLOEXEC);
	pid_t parent = getpid(), child;
	int status;

	signal(SIGCHLD, SIG_DFL);
	child = errors < 0 ? -1 : fork();
	if (child < 0)
		return error_errno(error, "cannot start skopeo");
	if (!child)
		run_child(argv, parent, output < 0 ? errors : output, errors);
	while (waitpid(child, &status, 0) < 0)
		if (errno != EINTR)
			return error_errno(error, "cannot wait for skopeo");
	if (WIFEXITED(status) && WEXITSTATUS(status) == NOT_FOUND)
		return error_set(error, ENOENT, "skopeo is not installed; install it, or use docker-archive:FILE");
	return status ? explain(errors, error) : 0;
}

static char *source_of(const struct reference *reference)
{
	const char *transport = reference->kind == REFERENCE_REGISTRY ? "docker://" : "";
	char *source;

	return asprintf(&source, "%s%s", transport, reference->name) < 0 ? NULL : source;
}

int skopeo_identify(const struct reference *reference, char id[SHA256_HEX_SIZE], struct vmm_error *error)
{
	AUTO_CLOSE int output = memfd_create("config", MFD_CLOEXEC);
	AUTO_FREE char *source = source_of(reference);
	AUTO_FREE char *config = malloc(IMAGE_MOST_JSON);
	const char *tls = reference_is_on_loopback(reference) ? "--tls-verify=false" : NULL;
	uint64_t size;
	int result;

	if (output < 0 || !source || !config)
		return error_no_memory(error);
	result = run((const char *[]){ SKOPEO, "inspect", "--config", "--raw", source, tls, NULL }, output, error);
	if (result < 0)
		return result;
	if (fd_size(output, &size) < 0 || size > IMAGE_MOST_JSON || fd_read_at(output, config, size, 0) < 0)
		return error_set(error, EFBIG, "its configuration is too large");
	sha256_hex(config, size, id);
	return 0;
}

int skopeo_copy(const struct reference *reference, const char *directory, bool show_progress, struct vmm_error *error)
{
	AUTO_FREE char *source = source_of(reference);
	const char *tls = reference_is_on_loopback(reference) ? "--src-tls-verify=false" : NULL;
	char target[sizeof("dir:") + PATH_MAX];

	if (!source)
		return error_no_memory(error);
	snprintf(target, sizeof(target), "dir:%s", directory);
	return run((const char *[]){ SKOPEO, "copy", source, target, tls, NULL }, show_progress ? STDERR_FILENO : -1,
		   error);
}
